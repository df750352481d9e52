// A packed matrix that one block keeps on chip from step to step.
//
// A *strip* is kTiles tiles, which a warp multiplies together, a chunk at a time. Strips are dealt to the warps in
// turn. A warp holds its first kHeld chunks in registers, reads its last `streamed` from L2 at every step, and keeps
// the others in shared memory. On an H100, nothing is streamed of 600 x 200 in 16 bits.
#pragma once

#include "product.cuh"

namespace aelfast {

constexpr int kScanWarps = 16;  // At most.
constexpr int kScanThreads = kScanWarps * kLanes;

template <class V>
AELFAST_DEVICE V* shared_at(int offset) {
  return reinterpret_cast<V*>(shared_memory() + offset);
}

// How a block keeps a matrix. The host works it out, so that it takes none of the registers.
struct Residence {
  int tiles, chunks, strips;
  int input_stride, output_stride;  // The elements from one vector to the next.
  int cache[kScanWarps + 1];        // The byte in shared memory where each warp's chunks start, and the last's end.
};

// A thread has 2,048 / kWarps registers, and holds 8 * kTiles * kHeld of the matrix.
template <class T, int kWarps, int kTiles, int kHeld>
class Resident {
 public:
  static constexpr int kThreads = kWarps * kLanes;

  // With nothing in shared memory yet. The vectors and the products are padded to what the unrolled code touches.
  static Residence describe(Shape<T> shape) {
    const int strips = ceil_div(shape.tiles, kTiles);
    const Shape<T> padded(strips * kTiles * kTileRows, most(shape.chunks, kHeld) * shape.kChunk);
    return {shape.tiles, shape.chunks, strips, padded.input_stride(), padded.output_stride(), {}};
  }

  // Shares out the bytes from `start` to `end` so that the warp that streams most streams as little as it can.
  // Returns the end of what it used.
  static int fill(Residence& where, int start, int end) {
    for (int streamed = 0;; ++streamed) {
      where.cache[0] = start;
      for (int index = 0; index < kWarps; ++index) {
        const int chunks = ceil_div(where.strips - index, kWarps) * where.chunks;
        where.cache[index + 1] = where.cache[index] + most(chunks - least(kHeld, where.chunks) - streamed, 0) * kBytes;
      }
      if (where.cache[kWarps] <= end) return where.cache[kWarps];
    }
  }

  // The caller calls `await_copies` before it multiplies.
  AELFAST_DEVICE Resident(const uint4* packed, const Residence& where) : packed_(packed), where_(where) {
    int strip = warp(), chunk = least(kHeld, where.chunks);
#pragma unroll 1
    for (int byte = where.cache[warp()]; byte < where.cache[warp() + 1]; byte += kBytes, ++chunk) {
      if (chunk == where.chunks) strip += kWarps, chunk = 0;
#pragma unroll
      for (int quad = 0; quad < kTiles * 2; ++quad) {
        start_copy(shared_at<uint4>(byte) + quad * kLanes + lane(),
                   packed + index(strip, quad / 2, chunk) * kFragmentQuads + quad % 2 * kLanes + lane());
      }
    }
#pragma unroll
    for (int i = 0; i < kHeld * kTiles; ++i) {
      const bool inside = warp() < where.strips && i / kTiles < where.chunks;
      held_[i] = inside ? load_fragment(packed, index(warp(), i % kTiles, i / kTiles)) : Fragment{};
    }
  }

  // output[v] = matrix * input[v], both in shared memory. The caller synchronises before and after.
  AELFAST_DEVICE void multiply(const T* input, float* output, int vectors) const {
    if (warp() >= where_.strips) return;
    const uint4* vector = lane_vector(input, where_.input_stride, vectors);
    TileSums<T, kTogether> sums[kTiles];
    const auto add = [&](int chunk, auto fragment) {
      // Shared memory's bandwidth bounds a step, and lanes without a vector would take some.
      const uint4 words = lane() / 4 < vectors ? vector[chunk * 4] : uint4{};
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) sums[tile].add(fragment(tile), words);
    };
    const auto add_held = [&] {
#pragma unroll
      for (int chunk = 0; chunk < kHeld; ++chunk) add(chunk, [&](int tile) { return held_[chunk * kTiles + tile]; });
    };
    // Warps w and w + 4 share a tensor core. One uses it while the other reads shared memory.
    const bool held_first = kWarps == kScanWarps || warp() < 4;
    if (held_first) add_held();

    int byte = where_.cache[warp()], chunk = kHeld;
#pragma unroll 1
    for (int strip = warp(); strip < where_.strips; strip += kWarps, chunk = 0) {
      const int cached = least(where_.chunks, chunk + unsigned(where_.cache[warp() + 1] - byte) / kBytes);
#pragma unroll kTogether
      for (; chunk < cached; ++chunk, byte += kBytes) {
        add(chunk, [&](int tile) { return load_fragment(shared_at<uint4>(byte), tile); });
      }
#pragma unroll kTogether
      for (; chunk < where_.chunks; ++chunk) {
        add(chunk, [&](int tile) { return load_fragment(packed_, index(strip, tile, chunk)); });
      }
      if (!held_first && strip == warp()) add_held();
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        sums[tile].flush(output + (strip * kTiles + tile) * kTileRows, where_.output_stride, vectors);
      }
    }
  }

 private:
  static constexpr int kBytes = kTiles * kFragmentBytes;  // Of a strip's chunk.
  static constexpr int kTogether = kTiles <= 2 ? 2 : 1;   // Narrow strips need more loads and sums in flight.

  // A strip that passes the matrix's end repeats its last tile.
  AELFAST_DEVICE int index(int strip, int tile, int chunk) const {
    return least(strip * kTiles + tile, where_.tiles - 1) * where_.chunks + chunk;
  }

  Fragment held_[kHeld * kTiles];
  const uint4* packed_;
  const Residence& where_;
};

}  // namespace aelfast
