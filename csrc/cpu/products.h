// Products with the tail of a packed table, which aelfast/kernels/native/packed.py lays out. A tile holds its words
// less their mean.
#pragma once

#include "bytes.h"
#include "linear.h"

namespace aelfast {
namespace {

constexpr Index kHead = 1280;  // The first words, which are always swept exactly.
constexpr Index kSpan = 256;   // The words of a tile of the tail.

// Squared sizes of a tile's words.
struct Sizes {
  float step;    // The coarsest step of a word's bytes.
  float radius;  // The greatest distance from the tile's mean,
  float energy;  // and the mean one.
  float spread;  // The same, but larger if the words line up: a quarter of the spectral norm.
  float reach;   // About the greatest distance from a word of the head.
};

inline const Sizes& sizes_of(const Coarse& coarse, Index tile) { return coarse.sizes.at<Sizes>(tile); }

inline void fetch_row(const Matrix& m, Index row) {
  for (Index i = 0; i < m.cols * size_of(m.dtype); i += 64) fetch((Index)m.address(row) + i);
}

// x @ table.T over the tail, a tile and a band of rows at a time.
class Products {
 public:
  Products(int threads, const Matrix& x, const Matrix& table, const Coarse& coarse)
      : x_(x),
        table_(table),
        coarse_(coarse),
        stride_(round_up(chunks(x.cols, 4), kLanes)),
        bytes_(x.rows * stride_, kCopies),
        gathered_(kBand * stride_, threads),
        steps_(x.rows),
        lengths_(x.rows),
        means_(coarse.means.rows, x.rows),
        raw_(kBand, kSpan, threads) {
    linear<BF16>(threads, coarse.means, false, x, false, {}, means_());
    for (Index copy = 0; copy < kCopies; ++copy) memset(bytes_(copy), 0, 4 * x.rows * stride_);
    for (Index row = 0; row < x.rows; ++row) {
      lengths_()[row] = dot(Row(x, row), Row(x, row));
      for (Index copy = 0; copy < kCopies; ++copy)
        steps_()[row] =
            to_bytes(Row(x, row), magnitudes(Row(x, row)), float(copy) / kCopies, bytes_(copy) + row * stride_);
    }
  }

  // A row's products with a tile's words, less that with their mean, times `scale`.
  struct Span {
    ByteTile tile;
    const float* raw;
    float step;

    AELFAST_INLINE Vec get(Index i) const { return tile.value(raw, i) * step; }
  };

  void multiply(Index part, Index tile, const Index* rows, Index count, Ahead& ahead, Index bands) const {
    const float* const bytes = bytes_((tile * 3 + tile / kCopies) % kCopies);
    for (Index r = 0; r < count; ++r)
      for (Index i = 0; i < stride_; i += kLanes)
        store(gathered_(part) + r * stride_ + i, load(bytes + rows[r] * stride_ + i));
    across(tile).multiply(count, {gathered_(part), stride_, 1}, raw_(part), ahead, bands);
  }

  // After `multiply`, for the row that had place `slot` in it.
  AELFAST_INLINE Span span(Index part, Index tile, Index slot, Index row, float scale = 1) const {
    return {across(tile), (const float*)raw_(part).address(slot), steps_()[row] * scale};
  }

  void want(Index tile, Ahead& ahead) const {
    fetch_row(means_(), tile);
    ahead.want(coarse_.across.slice(tile, 1));
  }

  AELFAST_INLINE float at_mean(Index tile, Index row) const { return means_().at<float>(tile, row); }

  // The variance of a tile's products, and that of their rounding.
  AELFAST_INLINE float variance(Index tile, Index row) const {
    return sizes_of(coarse_, tile).energy * lengths_()[row] / x_.cols;
  }
  AELFAST_INLINE float noise(Index tile, Index row) const {
    const Sizes& sizes = sizes_of(coarse_, tile);
    return (sizes.step * lengths_()[row] + sizes.radius * steps_()[row] * steps_()[row]) / 6;
  }

  float exact(Index row, Index word) const {
    const Row a = Row(x_, row).as(DType::bf16), b = Row(table_, word).as(DType::bf16);
    Vec total = {};
    for (Index i = 0; i < a.size; i += 2 * kLanes)
      total = _mm512_dpbf16_ps(total, (__m512bh)BF16::words(a, i), (__m512bh)BF16::words(b, i));
    return sum(total);
  }

 private:
  // A row's rounding would be the same against every word. So tiles take turns among differently dithered copies.
  static constexpr Index kCopies = 8;

  AELFAST_INLINE ByteTile across(Index tile) const { return {coarse_.across.address(tile), kSpan, x_.cols}; }

  const Matrix x_, table_;
  const Coarse coarse_;
  const Index stride_;
  const Buffer<float> bytes_, gathered_, steps_, lengths_;
  const Floats means_, raw_;
};

}  // namespace
}  // namespace aelfast
