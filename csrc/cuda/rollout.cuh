// What a soft rollout's two directions share. A step is three kernels: a product with the cell's weights,
// a sweep (Triton's, or Hopper's) over the running rows, and a merge of the records that the sweep's blocks left.
#pragma once

#include "hopper/sweep.h"
#include "product.cuh"

namespace aelfast {

// The head of the arguments. aelfast/kernels/gpu/rollout.py reads it as 64-bit slots, in this order.
template <class T>
struct Sweep {
  int64_t batch, words, scale_bits;
  const T *weight, *embedding;
  const float* biases;
  int* running;  // The number of rows that run this step, then their indices.
  float* records;
  T* noisy;
  float* expected;
  int64_t* top;
  float* lse;
  T* grad_outputs;
  const int64_t* seeds;  // The last of Triton's slots.
  int64_t weight_stride, embedding_stride;
  int steps, hidden, width;
  int blocks, block_rows, tiles, record_size;

  explicit Sweep(const Arguments& a)
      : batch(a.size("batch")),
        words(a.size("words")),
        scale_bits(a["scale_bits"]),
        weight(a.address("weight")),
        embedding(a.address("embedding")),
        biases(a.address("biases")),
        running(a.address("running")),
        records(a.address("records")),
        noisy(a.address("noisy")),
        expected(a.address("expected")),
        top(a.address("top")),
        lse(a.address("lse")),
        grad_outputs(a.address("grad_outputs")),
        seeds(a.address("seeds")),
        weight_stride(a["weight_stride"]),
        embedding_stride(a["embedding_stride"]),
        steps(a.size("steps")),
        hidden(a.size("hidden")),
        width(a.size("width")),
        blocks(a.size("sweep_blocks")),
        block_rows(a.size("sweep_rows")),
        tiles(a.size("sweep_tiles")),
        record_size(a.size("record_size")) {}

  // The ways that the vocabulary is split while `count` rows run.
  AELFAST_INLINE int splits(int count) const { return least(blocks / ceil_div(count, block_rows), tiles); }
};

// As `with_element`. In float32 a sweep does not stay on chip.
template <class Function>
void with_narrow_element(const Arguments& arguments, Function function) {
  with_element(arguments, [&](auto element) {
    if constexpr (sizeof element == 2)
      function(element);
    else
      throw std::invalid_argument("a rollout takes 16-bit elements");
  });
}

// A direction's block of arguments on the device.
template <class Own>
struct Block {
  Own own;
  hopper::Sweep on_hopper{};

  // Triton's kernel if `a` names one.
  Node sweep_node(const Queue& queue, const Arguments& a) {
    static_assert(sizeof(Block) <= kMaxArgumentBytes);
    if (a["sweep"])
      return {a.address("sweep"), a.size("sweep_blocks"), 1, a.size("sweep_threads"), a.size("sweep_shared")};
    Node node = hopper::prepare(queue, a, on_hopper);
    node.offset = reinterpret_cast<char*>(&on_hopper) - reinterpret_cast<char*>(this);
    return node;
  }
};

inline void append_step(std::vector<Node>& nodes, std::initializer_list<Node> kernels, int step) {
  for (const Node& kernel : kernels) nodes.emplace_back(kernel).step = step;
}

// A product kernel's block takes one tile of outputs for kVectors rows. Its warps divide the columns.
constexpr int kProductWarps = 12;
constexpr int kProductThreads = kProductWarps * kLanes;
constexpr int kPartStride = kTileRows + 4;
constexpr int kPartFloats = kVectors * kPartStride;  // One warp's products in shared memory.
constexpr int kPartsBytes = kProductWarps * kPartFloats * sizeof(float);

// One warp lists the rows that run `step`, in order.
AELFAST_DEVICE void list_running(const int64_t* lengths, int batch, int step, int* running) {
  int count = 0;
  for (int first = 0; first < batch; first += kLanes) {
    const int row = first + lane();
    const bool runs = row < batch && lengths[row] > step;
    const unsigned votes = __ballot_sync(kAllLanes, runs);
    if (runs) running[1 + count + __popc(votes & ((1u << lane()) - 1))] = row;
    count += __popc(votes);
  }
  if (lane() == 0) running[0] = count;
}

// A bit for each of this block's rows that runs `step`.
AELFAST_DEVICE unsigned running_rows(const int64_t* lengths, int batch, int step) {
  const int row = blockIdx.x * kVectors + lane();
  return __ballot_sync(kAllLanes, lane() < kVectors && row < batch && lengths[row] > step);
}

// Copies the rows that have a bit in `rows` to shared memory. The others, and the padding, are zero.
template <class T>
AELFAST_DEVICE void stage_vectors(T* vectors, int stride, const T* source, int columns, unsigned rows) {
  for (int column = threadIdx.x; column < stride; column += kProductThreads) {
    T values[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      values[v] = rows >> v & 1 && column < columns ? source[v * columns + column] : T(0.0f);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) vectors[v * stride + column] = values[v];
  }
}

// A warp's share of one tile's product: chunks `part`, `part + parts` and so on. The sweep has pushed the
// weights out of L2, so they are asked for at once, and arrive while the vectors are staged.
template <class T, int kAhead>
struct Share {
  Fragment ahead[kAhead];
  const uint4* fragments;
  int chunks, part, parts;

  AELFAST_DEVICE Share(const uint4* packed, int tile, int chunks, int part, int parts)
      : fragments(packed + tile * chunks * kFragmentQuads), chunks(chunks), part(part), parts(parts) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ahead[i] = load_fragment(fragments, least(part + i * parts, chunks - 1));
  }

  AELFAST_DEVICE void multiply(const T* vectors, int stride, float* products) const {
    const uint4* vector = lane_vector(vectors, stride, kVectors);
    TileSums<T> sums;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (part + i * parts < chunks) sums.add(ahead[i], vector, part + i * parts);
    }
#pragma unroll 2
    for (int chunk = part + kAhead * parts; chunk < chunks; chunk += parts) {
      sums.add(load_fragment(fragments, chunk), vector, chunk);
    }
    sums.flush(products + warp() * kPartFloats, kPartStride, kVectors);
  }
};

// A merge kernel's block takes one running row and kMergeColumns columns. Its warps divide the splits.
constexpr int kMergeWarps = 8;
constexpr int kMergeThreads = kMergeWarps * kLanes;
constexpr int kMergeColumns = 4 * kLanes;
constexpr int kMergeBytes = kMergeWarps * kMergeColumns * sizeof(float);
constexpr int kStatistics = 8;  // The floats that end a record.

// The most splits that today's cards make of one block of rows, and of two. A merge of fewer needs fewer registers.
constexpr int kManySplits = 160, kFewSplits = 72;
AELFAST_INLINE constexpr int merges_at_once(int splits) { return splits > kFewSplits ? 2 : 3; }

// This block's row's records, laid out as `share` in aelfast/kernels/gpu/tiles.py has it. A merge waits on
// memory, so it asks for the first kAhead splits all at once.
template <int kAhead>
struct Records {
  static constexpr int kLaneSplits = ceil_div(kAhead, kLanes);
  const float* first;
  int stride, splits, columns;
  float4 sums_ahead[kAhead / kMergeWarps], statistics_ahead[kLaneSplits];

  template <class T>
  AELFAST_DEVICE Records(const Sweep<T>& sweep, int count)
      : first(sweep.records + int64_t{blockIdx.x} * sweep.record_size),
        stride(count * sweep.record_size),
        splits(sweep.splits(count)),
        columns(sweep.record_size - kStatistics) {
#pragma unroll
    for (int i = 0; i < kLaneSplits; ++i) statistics_ahead[i] = load(lane() + i * kLanes, columns);
#pragma unroll
    for (int i = 0; i < kAhead / kMergeWarps; ++i) sums_ahead[i] = load(warp() + i * kMergeWarps, column());
  }

  // Past the last split or column it repeats the last, so that no load waits on a branch.
  AELFAST_DEVICE float4 load(int split, int column) const {
    return *reinterpret_cast<const float4*>(first + least(split, splits - 1) * stride + column);
  }
  AELFAST_DEVICE int column() const { return least(blockIdx.y * kMergeColumns + 4 * lane(), columns - 4); }

  // Calls visit(statistics) on this lane's share of the splits.
  template <class Visit>
  AELFAST_DEVICE void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kLaneSplits; ++i) {
      if (lane() + i * kLanes < splits) visit(statistics_ahead[i]);
    }
#pragma unroll 1
    for (int split = kLaneSplits * kLanes + lane(); split < splits; split += kLanes) visit(load(split, columns));
  }

  // Gives each of the first kMergeColumns threads its column's sum over the splits, each times
  // factor(its first statistic).
  template <class Factor>
  AELFAST_DEVICE float sum(Factor factor) const {
    float4 sums{};
    const auto add = [&](int split, const float4& part) {
      const float f = factor(load(split, columns).x);  // `each` has brought it into L1.
      if (split < splits) sums.x += f * part.x, sums.y += f * part.y, sums.z += f * part.z, sums.w += f * part.w;
    };
#pragma unroll
    for (int i = 0; i < kAhead / kMergeWarps; ++i) add(warp() + i * kMergeWarps, sums_ahead[i]);
#pragma unroll 4
    for (int split = kAhead + warp(); split < splits; split += kMergeWarps) add(split, load(split, column()));
    reinterpret_cast<float4*>(shared_memory())[threadIdx.x] = sums;
    __syncthreads();
    const float* parts = reinterpret_cast<const float*>(shared_memory()) + threadIdx.x % kMergeColumns;
    float total = 0.0f;
#pragma unroll
    for (int w = 0; w < kMergeWarps; ++w) total += parts[w * kMergeColumns];
    return total;
  }
};

}  // namespace aelfast
