// Tiles in shared memory, and the products on them.
//
// A tile of R rows is a series of panels of R x 64 elements, in wgmma's 128-byte swizzle: the 16-byte pieces of
// row r are permuted by xor with r % 8. A product's result has 64 rows. Lane 4g + t of warp w has its rows
// 16w + g and 16w + g + 8, and in each the columns 8j + 2t and 8j + 2t + 1: see `row_of` and `column_of`.
#pragma once

#include "ptx.cuh"
#include "sweep.h"

namespace aelfast::hopper {

constexpr int kGroupThreads = 128;  // A warpgroup.
constexpr int kGroupRows = 64;
constexpr int kPanelColumns = 64, kPanelRowBytes = 128;

#define AELFAST_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

AELFAST_INLINE constexpr int tile_bytes(int rows, int columns) {
  return ceil_div(columns, kPanelColumns) * rows * kPanelRowBytes;
}

// Which of a thread's two rows its i-th result belongs to, and its column, less `own_column()`.
AELFAST_INLINE constexpr int row_of(int i) { return i / 2 % 2; }
AELFAST_INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
AELFAST_DEVICE int own_column() { return lane() % 4 * 2; }
AELFAST_DEVICE int own_row(int half) { return warp() % 4 * 16 + lane() / 4 + half * 8; }

// Joins the values of the four lanes that share a row.
template <class V, class Join>
AELFAST_DEVICE V row_reduce(V value, Join join) {
  value = join(value, __shfl_xor_sync(kAllLanes, value, 1));
  return join(value, __shfl_xor_sync(kAllLanes, value, 2));
}
AELFAST_DEVICE float row_sum(float value) {
  return row_reduce(value, [](float a, float b) { return a + b; });
}

// A warpgroup starts to copy its held rows, `shift` columns to the right. Row r is the matrix's row source(r), or
// zeros if that is negative.
template <int kColumns, class Source>
AELFAST_DEVICE void copy_held(unsigned tile, const Matrix& matrix, int shift, Source source) {
  const int sources = source(lane() % (kGroupRows / 4) * 4 + warp() % 4);
#pragma unroll 4
  for (int row = warp() % 4; row < kGroupRows; row += 4) {
    const int from = __shfl_sync(kAllLanes, sources, row / 4);
    const bfloat16* start = matrix.data + (from < 0 ? 0 : from) * matrix.stride;
    AELFAST_UNROLLED(i, ceil_div(kColumns, 4 * kLanes)) {
      const int column = 4 * (lane() + i * kLanes);
      const int offset =
          (column / kPanelColumns * kGroupRows + row) * kPanelRowBytes + (column % kPanelColumns * 2 ^ row % 8 * 16);
      const bool inside = column >= shift && column - shift < matrix.width;
      if (column < kColumns) copy_8_bytes(tile + offset, start + (inside ? column - shift : 0), inside && from >= 0);
    }
  }
}

// One thread starts to copy the rows from `first` on.
template <int kRows, int kColumns>
AELFAST_DEVICE void copy_tile(unsigned tile, const CUtensorMap* map, int first, unsigned barrier) {
  AELFAST_UNROLLED(panel, ceil_div(kColumns, kPanelColumns)) {
    tensor_copy(tile + panel * kRows * kPanelRowBytes, map, first, panel * kPanelColumns, barrier);
  }
}

// The low word of wgmma's descriptor of a tile. Adding bytes / 16 moves its start.
template <int kRows>
AELFAST_DEVICE unsigned describe(unsigned tile) {
  constexpr unsigned kNextPanel = kRows * kPanelRowBytes / 16;
  return kNextPanel << 16 | tile / 16;
}
template <int kRows>
AELFAST_DEVICE unsigned at(unsigned descriptor, int row, int column) {
  return descriptor + ((column / kPanelColumns * kRows + row) * kPanelRowBytes + column % kPanelColumns * 2) / 16;
}

// A warpgroup's 64 held rows, as the left operand of products. `rows` are a thread's two, or -1.
template <int kColumns, bool kInRegisters>
struct Held;

template <int kColumns>
struct Held<kColumns, true> {
  static constexpr int kBytes = 0;
  unsigned pairs[kColumns / 4];

  template <class Source>
  AELFAST_DEVICE Held(unsigned, const Matrix& matrix, int, Source source) {
    const int64_t rows[2] = {source(own_row(0)), source(own_row(1))};
    AELFAST_UNROLLED(i, kColumns / 4) {
      const int column = i / 2 * 8 + own_column();
      const bool live = rows[i % 2] >= 0 && column < matrix.width;
      pairs[i] = live ? *reinterpret_cast<const unsigned*>(matrix.data + rows[i % 2] * matrix.stride + column) : 0;
    }
  }
  AELFAST_DEVICE const unsigned* operand(int column) const { return pairs + column / 4; }
};

template <int kColumns>
struct Held<kColumns, false> {
  static constexpr int kBytes = tile_bytes(kGroupRows, kColumns);
  unsigned descriptor;

  template <class Source>
  AELFAST_DEVICE Held(unsigned tile, const Matrix& matrix, int shift, Source source)
      : descriptor(describe<kGroupRows>(tile)) {
    if constexpr (kColumns > 0) copy_held<kColumns>(tile, matrix, shift, source);
  }
  AELFAST_DEVICE unsigned operand(int column) const { return at<kGroupRows>(descriptor, 0, column); }
};

// Starts scores = held * tile^T.
template <int kRows, int kColumns, bool kInRegisters>
AELFAST_DEVICE void start_scores(float* scores, const Held<kColumns, kInRegisters>& held, unsigned tile) {
  const unsigned descriptor = describe<kRows>(tile);
  AELFAST_UNROLLED(k, kColumns / 16) {
    Wgmma<kRows>::template run<false>(scores, held.operand(16 * k), at<kRows>(descriptor, 0, 16 * k), k > 0);
  }
}

// Starts sums += factors * tile. The factors are rounded scores, in pairs.
template <int kRows, int kColumns>
AELFAST_DEVICE void start_sums(float* sums, const unsigned* factors, unsigned tile) {
  constexpr int kFirst = least(kColumns, 256);
  const unsigned descriptor = describe<kRows>(tile);
  AELFAST_UNROLLED(k, kRows / 16) {
    Wgmma<kFirst>::template run<true>(sums, factors + 4 * k, at<kRows>(descriptor, 16 * k, 0), true);
    if constexpr (kColumns > kFirst) {
      Wgmma<kColumns - kFirst>::template run<true>(sums + kFirst / 2, factors + 4 * k,
                                                   at<kRows>(descriptor, 16 * k, kFirst), true);
    }
  }
}

template <class V, int kCount>
AELFAST_DEVICE void pin_all(V (&values)[kCount]) {
  AELFAST_UNROLLED(i, kCount) pin(values[i]);
}

// Stores one of a thread's two rows of `sums`, times `factor`, from column `shift` on.
template <class T, int kCount>
AELFAST_DEVICE void store_row(T* row, int width, const float (&sums)[kCount], int half, float factor, int shift = 0) {
  const int first = own_column() - shift;
  row += first, width -= first;
  AELFAST_UNROLLED(j, kCount / 4) {
    const float low = sums[4 * j + 2 * half] * factor, high = sums[4 * j + 2 * half + 1] * factor;
    if (8 * j >= width || (j == 0 && first < 0)) continue;
    if constexpr (sizeof(T) == 2)
      *reinterpret_cast<unsigned*>(row + 8 * j) = to_bfloat16_pair(low, high);
    else
      *reinterpret_cast<float2*>(row + 8 * j) = float2{low, high};
  }
}

}  // namespace aelfast::hopper
