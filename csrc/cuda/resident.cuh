// A packed matrix that one block keeps on chip from step to step.
//
// Each warp owns a run of tiles. It holds their first fragments in registers and the next `cap` in shared
// memory, and reads what is left from L2 at every step. On an H100, nothing is left of 600 x 200 in 16 bits.
#pragma once

#include "product.cuh"

namespace aelfast {

constexpr int kScanWarps = 16;
constexpr int kScanThreads = kScanWarps * kLanes;

template <class T>
class Resident {
 public:
  // A thread has 128 registers, and a fragment takes 8.
  static constexpr int kHeld = std::is_same_v<T, float> ? 5 : 7;

  // The fragments that the warps before `index` keep in shared memory.
  static AELFAST_INLINE int cached_before(Shape<T> shape, int cap, int index) {
    const int each = shape.tiles / kScanWarps, longer = least(index, shape.tiles % kScanWarps);
    return longer * cached_of((each + 1) * shape.chunks, cap) + (index - longer) * cached_of(each * shape.chunks, cap);
  }

  // The largest useful cap that fits `bytes`.
  static int choose_cap(Shape<T> shape, int bytes) {
    int cap = ceil_div(shape.tiles, kScanWarps) * shape.chunks;
    while (cap > 0 && cached_before(shape, cap, kScanWarps) * kFragmentBytes > bytes) --cap;
    return cap;
  }

  AELFAST_DEVICE Resident(const uint4* packed, Shape<T> shape, uint4* shared, int cap) : shape_(shape) {
    const int each = shape.tiles / kScanWarps, extra = shape.tiles % kScanWarps;
    first_tile_ = warp() * each + least(warp(), extra);
    count_ = (each + (warp() < extra)) * shape.chunks;
    cached_ = cached_of(count_, cap);
    packed_ = packed + first_tile_ * shape.chunks * kFragmentQuads;
    cache_ = shared + cached_before(shape, cap, warp()) * kFragmentQuads;
#pragma unroll 4
    for (int i = 0; i < cached_; ++i) store_fragment(cache_, i, load_fragment(packed_, kHeld + i));
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = i < count_ ? load_fragment(packed_, i) : Fragment{};
  }

  // output[v] = matrix * input[v], both in shared memory. The caller synchronises before and after.
  AELFAST_DEVICE void multiply(const T* input, float* output, int vectors) const {
    const uint4* vector = lane_vector(input, shape_.input_stride(), vectors);
    TileSums<T> sums;
    int chunk = 0;
    output += first_tile_ * kTileRows;
    const auto consume = [&](const Fragment& weights) {
      sums.add(weights, vector, chunk);
      if (++chunk < shape_.chunks) return;
      sums.flush(output, shape_.output_stride(), vectors);
      output += kTileRows, chunk = 0;
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i < count_) consume(held_[i]);
    }
#pragma unroll 1
    for (int i = 0; i < cached_; ++i) consume(load_fragment(cache_, i));
    // Sixteen warps with two fragments each in flight are enough to fill the path from L2.
#pragma unroll 1
    for (int i = kHeld + cached_; i < count_; i += 2) {
      const Fragment now = load_fragment(packed_, i), next = load_fragment(packed_, least(i + 1, count_ - 1));
      consume(now);
      if (i + 1 < count_) consume(next);
    }
  }

 private:
  static AELFAST_INLINE int cached_of(int count, int cap) { return least(most(count - kHeld, 0), cap); }

  Fragment held_[kHeld];
  Shape<T> shape_;
  const uint4* packed_;
  uint4* cache_;
  int first_tile_, count_, cached_;
};

}  // namespace aelfast
