// A weight matrix times up to eight vectors, on tensor cores.
//
// The weights are packed first. A *tile* is 16 rows, a *chunk* is 64 bytes of columns, and a tile's chunk is
// one Fragment in each lane of a warp: the operands of two mma instructions. Lane 4g + t holds words 4t to
// 4t + 3 of rows g and g + 8, so it takes the matching words of vector g in one 16-byte load.
#pragma once

#include "launch.cuh"

namespace aelfast {

constexpr int kTileRows = 16;
constexpr int kVectors = 8;
constexpr int kChunkBytes = 64;
constexpr int kFragmentQuads = 2 * kLanes;
constexpr int kFragmentBytes = kFragmentQuads * sizeof(uint4);

template <class T>
struct Shape {
  static constexpr int kChunk = kChunkBytes / sizeof(T);
  int tiles, chunks;

  AELFAST_INLINE Shape(int rows, int columns) : tiles(ceil_div(rows, kTileRows)), chunks(ceil_div(columns, kChunk)) {}
  // The elements from one vector to the next in shared memory. Both avoid bank conflicts.
  AELFAST_INLINE int input_stride() const { return (chunks | 1) * kChunk; }
  AELFAST_INLINE int output_stride() const { return tiles * kTileRows + 4; }
};

// `sections` matrices of rows x columns, one below the other. Each starts a new tile.
template <class T>
struct Packing {
  const T* source;
  int64_t row_stride, column_stride;
  int sections, rows, columns;
  uint4* packed;
};

template <class T>
__global__ void pack_kernel(const Packing<T> p) {
  constexpr int kPerWord = 4 / sizeof(T);
  const Shape<T> shape(p.rows, p.columns);
  const int chunk = blockIdx.x, section = blockIdx.y / shape.tiles, tile = blockIdx.y % shape.tiles;
  // A thread writes one word: register `slot` of lane `owner`, for instruction `half`.
  const int slot = threadIdx.x % 4, owner = threadIdx.x / 4 % kLanes, half = threadIdx.x / (4 * kLanes);
  const int row = tile * kTileRows + owner / 4 + slot % 2 * 8;
  const int first = chunk * shape.kChunk + (owner % 4 * 4 + half * 2 + slot / 2) * kPerWord;
  T* word =
      reinterpret_cast<T*>(p.packed + (blockIdx.y * shape.chunks + chunk) * kFragmentQuads) + threadIdx.x * kPerWord;
  for (int i = 0; i < kPerWord; ++i) {
    const bool inside = row < p.rows && first + i < p.columns;
    word[i] = inside ? p.source[(section * p.rows + row) * p.row_stride + (first + i) * p.column_stride] : T(0.0f);
  }
}

template <class T>
const uint4* pack(const Queue& queue, const Packing<T>& p) {
  const Shape<T> shape(p.rows, p.columns);
  queue.launch("pack", pack_kernel<T>, dim3(shape.chunks, p.sections * shape.tiles), kFragmentBytes / 4, 0, p);
  return p.packed;
}

struct Fragment {
  uint4 first, second;
};

AELFAST_DEVICE Fragment load_fragment(const uint4* fragments, int index) {
  const uint4* own = fragments + index * kFragmentQuads + lane();
  return {own[0], own[kLanes]};
}

// A float32 as the sum of two tf32 numbers.
struct Split {
  unsigned high, low;
};

AELFAST_DEVICE Split split(unsigned bits) {
  const unsigned high = (opaque(bits) + 0x1000u) & 0xffffe000u;
  return {high, __float_as_uint(__uint_as_float(bits) - __uint_as_float(high))};
}

// One warp's running sums for one tile. With two sets, its consecutive instructions do not wait for each other.
template <class T, int kSets = 2>
struct TileSums {
  float sets[kSets][4] = {};

  AELFAST_DEVICE void add(const Fragment& weights, uint4 words) {
    step(sets[0], weights.first, words.x, words.y);
    step(sets[kSets - 1], weights.second, words.z, words.w);
  }

  // `vector` is this lane's: see `lane_vector`.
  AELFAST_DEVICE void add(const Fragment& weights, const uint4* vector, int chunk) { add(weights, vector[chunk * 4]); }

  // Writes row r of vector v's product to output[v * stride + r], and starts again from zero.
  AELFAST_DEVICE void flush(float* output, int stride, int vectors) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int vector = lane() % 4 * 2 + i % 2, row = lane() / 4 + i / 2 * 8;
      if (vector < vectors) output[vector * stride + row] = kSets == 1 ? sets[0][i] : sets[0][i] + sets[kSets - 1][i];
      sets[0][i] = sets[kSets - 1][i] = 0.0f;
    }
  }

 private:
  static AELFAST_DEVICE void step(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    if constexpr (std::is_same_v<T, float>) {
      // Three tf32 products keep float32's precision. Tensor cores truncate sums, so long ones stay outside.
      const Split x = split(a.x), y = split(a.y), z = split(a.z), w = split(a.w);
      const Split first = split(b0), second = split(b1);
      const uint4 high{x.high, y.high, z.high, w.high}, low{x.low, y.low, z.low, w.low};
      float part[4] = {};
      mma<T>(part, low, first.high, second.high);
      mma<T>(part, high, first.low, second.low);
      mma<T>(part, high, first.high, second.high);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += part[i];
    } else {
      mma<T>(sums, a, b0, b1);
    }
  }
};

// Where this lane reads the vectors, which are zero from their last column to the end of its chunk.
template <class T>
AELFAST_DEVICE const uint4* lane_vector(const T* input, int stride, int vectors) {
  return reinterpret_cast<const uint4*>(input + least(lane() / 4, vectors - 1) * stride) + lane() % 4;
}

}  // namespace aelfast
