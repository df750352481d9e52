// The sweeps' kernel, warp-specialised as FlashAttention-3 is. A producer fills a ring of tiles. Two
// consumer warpgroups hold 64 rows each: a consumer turns one tile's scores into factors while the tensor cores
// add the last tile's to its sums. What the factors are, and what is stored, is up to a pass in passes.cuh.
#pragma once

#include "tiles.cuh"

namespace aelfast::hopper {

constexpr int kConsumers = 2;
constexpr int kBlockRows = kConsumers * kGroupRows;
constexpr int kBlockThreads = (kConsumers + 1) * kGroupThreads;
constexpr int kSharedBytes = 227 * 1024;

// A block of held rows and a split of the streamed side, as many as `share` in aelfast/kernels/gpu/tiles.py makes.
// With two ways, a split takes even rows alone or odd rows alone: see Matrix::shift.
template <class Pass>
struct Share {
  int count, first_row, split, first_tile, tiles;
  bool descending;

  AELFAST_DEVICE Share(const Sweep& sweep, int step, int index)
      : count(sweep.running ? sweep.running[0] : sweep.held_count), descending((sweep.descending + step) % 2) {
    const int blocks = most(ceil_div(count, kBlockRows), 1);
    const int splits = least(sweep.shares / blocks, ceil_div(sweep.streamed_count, Pass::kTile));
    first_row = index % blocks * kBlockRows, split = index / blocks;
    const int all = ceil_div(sweep.streamed_count, Pass::kWays * Pass::kTile), place = split / Pass::kWays;
    const int alike = ceil_div(splits - way(), Pass::kWays), each = all / alike, extra = all % alike;
    first_tile = place * each + least(place, extra);
    tiles = split < splits && count > 0 ? each + (place < extra) : 0;
  }
  AELFAST_DEVICE void make_uniform() {
    count = uniform(count), first_row = uniform(first_row), split = uniform(split);
    first_tile = uniform(first_tile), tiles = uniform(tiles), descending = uniform(descending);
  }
  AELFAST_DEVICE int way() const { return split % Pass::kWays; }
  // The first row of a turn's tile, counted within its way.
  AELFAST_DEVICE int start(int turn) const {
    return (first_tile + (descending ? tiles - 1 - turn : turn)) * Pass::kTile;
  }
};

// A place in the ring, whose stages each have a tile of both streamed matrices, their vectors and two mbarriers.
template <class Pass>
struct Ring {
  using First = Held<Pass::kWidths[0], Pass::kInRegisters>;
  using Second = Held<Pass::kPulls ? Pass::kWidths[1] : 0, false>;
  static constexpr int kHeldBytes = First::kBytes + Second::kBytes;
  static constexpr int kFirstBytes = tile_bytes(Pass::kTile, Pass::kWidths[0]);
  static constexpr int kTileBytes = kFirstBytes + tile_bytes(Pass::kTile, Pass::kWidths[1]);
  static constexpr int kVectorBytes = Pass::kVectors * Pass::kWays * Pass::kTile * sizeof(float);
  static constexpr int kStages = least(8, (kSharedBytes - kConsumers * kHeldBytes) / (kTileBytes + kVectorBytes + 16));
  static constexpr int kVectorsAt = kConsumers * kHeldBytes + kStages * kTileBytes;
  static constexpr int kBarriersAt = kVectorsAt + kStages * kVectorBytes;
  static constexpr int kBytes = kBarriersAt + kStages * 16;
  static_assert(kStages >= 3);

  int stage = 0, parity = 0;

  static AELFAST_DEVICE unsigned base() { return shared_address(aligned_shared_memory()); }
  AELFAST_DEVICE unsigned tile(int matrix) const {
    return base() + kConsumers * kHeldBytes + stage * kTileBytes + matrix * kFirstBytes;
  }
  AELFAST_DEVICE float* vectors() const {
    return reinterpret_cast<float*>(aligned_shared_memory() + kVectorsAt + stage * kVectorBytes);
  }
  AELFAST_DEVICE unsigned full() const { return base() + kBarriersAt + stage * 16; }
  AELFAST_DEVICE unsigned empty() const { return full() + 8; }
  AELFAST_DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
  AELFAST_DEVICE void release() const {
    __syncwarp();
    if (lane() == 0) mbarrier_arrive(empty());
  }
};

// The work of one thread.
template <class Pass>
AELFAST_DEVICE void produce(const Sweep& sweep, int step, bool in_global_memory) {
  constexpr int kTile = Pass::kTile, kEntries = Pass::kWays * kTile;
  Ring<Pass> ring;
  for (int index = blockIdx.x; index < sweep.shares; index += gridDim.x) {
    const Share<Pass> share(sweep, step, index);
    const CUtensorMap* maps = sweep.maps[share.way()];
    if (in_global_memory) acquire_map(maps), acquire_map(maps + 1);
    for (int turn = 0; turn < share.tiles; ++turn, ring.advance()) {
      const int first = share.start(turn);
      mbarrier_wait(ring.empty(), ring.parity ^ 1);
      mbarrier_arrive_expecting(ring.full(), ring.kTileBytes + ring.kVectorBytes);
      copy_tile<kTile, Pass::kWidths[0]>(ring.tile(0), maps, first, ring.full());
      if constexpr (Pass::kWidths[1] > 0)
        copy_tile<kTile, Pass::kWidths[1]>(ring.tile(1), maps + 1, first, ring.full());
      AELFAST_UNROLLED(i, Pass::kVectors) {
        bulk_copy(shared_address(ring.vectors() + i * kEntries), Pass::vector(sweep, i) + Pass::kWays * first,
                  kEntries * sizeof(float), ring.full());
      }
    }
  }
}

template <class Pass>
AELFAST_DEVICE void consume(const Sweep& sweep, int step, int group, const Share<Pass>& share, Ring<Pass>& ring) {
  constexpr int kTile = Pass::kTile, kSummed = Pass::kWidths[Pass::kSummed];
  const int first = share.first_row + group * kGroupRows;
  const auto source = [&](int row) {
    if (row >= share.count - first) return -1;
    return step * sweep.held_count + (sweep.running ? sweep.running[1 + first + row] : first + row);
  };
  using R = Ring<Pass>;
  const unsigned own = ring.base() + group * R::kHeldBytes;
  if constexpr (R::kHeldBytes > 0) named_barrier(1 + group, kGroupThreads);  // The last share's products are over.
  const int shift = sweep.streamed[1].shift(share.way());
  const typename R::Second second(own + R::First::kBytes, Matrix(sweep.held[1]), shift, source);
  const typename R::First held(own, Matrix(sweep.held[0]), 0, source);
  const int64_t ids[2] = {source(own_row(0)), source(own_row(1))};
  Pass pass(sweep, ids);
  if constexpr (R::kHeldBytes > 0) {
    wait_for_copies();
    async_proxy_fence();
    named_barrier(1 + group, kGroupThreads);
  }

  const int own_place = Pass::kWays * own_column() + share.way();
  float sums[kSummed / 2] = {}, scores[kTile / 2], pulls[Pass::kPulls ? kTile / 2 : 1];
  unsigned factors[kTile / 4];
  const auto start_tile = [&] {
    mbarrier_wait(ring.full(), ring.parity);
    wgmma_fence();
    start_scores<kTile>(scores, held, ring.tile(0));
    if constexpr (Pass::kPulls) start_scores<kTile>(pulls, second, ring.tile(1));
    wgmma_commit();
  };
  const auto weigh_tile = [&](int turn) {
    pin_all(scores);
    if constexpr (Pass::kPulls) pin_all(pulls);
    pass.weigh(scores, pulls, ring.vectors() + own_place, Pass::kWays * share.start(turn) + own_place);
    pin_all(scores);
  };
  const auto round_factors = [&] {
    AELFAST_UNROLLED(i, kTile / 4) factors[i] = to_bfloat16_pair(scores[2 * i], scores[2 * i + 1]);
    pin_all(factors);
    pin_all(sums);
  };
  const auto start_adding = [&](const R& stage) {
    wgmma_fence();
    start_sums<kTile, kSummed>(sums, factors, stage.tile(Pass::kSummed));
    wgmma_commit();
  };
  const auto finish_adding = [&](const R& stage) {
    wgmma_wait<0>();
    pin_all(sums);
    stage.release();
  };

  start_tile();
  wgmma_wait<0>();
  weigh_tile(0);
  round_factors();
#pragma unroll 1
  for (int turn = 1; turn < share.tiles; ++turn) {
    const R last = ring;
    ring.advance();
    start_tile();
    start_adding(last);
    wgmma_wait<1>();
    weigh_tile(turn);
    finish_adding(last);
    pass.rescale(sums);
    round_factors();
  }
  start_adding(ring);
  finish_adding(ring);
  ring.advance();
  AELFAST_UNROLLED(half, 2) {
    const int row = first + own_row(half);
    pass.store(sweep, sums, half, row < share.count ? int64_t{share.split} * share.count + row : -1, shift);
  }
}

// A rollout's graph passes the address of its sweep. A single call passes null, and its sweep by value.
template <class Pass>
__global__ void __launch_bounds__(kBlockThreads, 1)
    sweep_kernel(const Sweep* __restrict__ in_memory, int step, const __grid_constant__ Sweep by_value) {
  const Sweep& sweep = Pass::kInRollouts && in_memory ? *in_memory : by_value;
  Ring<Pass> ring;
  if (threadIdx.x < ring.kStages) {
    const Ring<Pass> own{static_cast<int>(threadIdx.x)};
    mbarrier_init(own.full(), 1);
    mbarrier_init(own.empty(), kConsumers * kGroupThreads / kLanes);
    async_proxy_fence();
  }
  __syncthreads();
  const int group = uniform(threadIdx.x / kGroupThreads) - 1;
  if (group < 0) {
    release_registers<40>();
    if (threadIdx.x == 0) produce<Pass>(sweep, step, in_memory != nullptr);
  } else {
    claim_registers<232>();
    for (int index = blockIdx.x; index < uniform(sweep.shares); index += gridDim.x) {
      Share<Pass> share(sweep, step, index);
      share.make_uniform();
      if (share.tiles > 0 && share.first_row + group * kGroupRows < share.count) {
        consume(sweep, step, group, share, ring);
        continue;
      }
      for (int turn = 0; turn < share.tiles; ++turn, ring.advance()) {
        mbarrier_wait(ring.full(), ring.parity);
        ring.release();
      }
    }
  }
}

}  // namespace aelfast::hopper
