// Products with a quantised table, and with single rows of the exact one.
#pragma once

#include "packed/quantize.h"

namespace aelfast {

extern const InstructionSet AELFAST_SET;

namespace {

// The dense kernels for rows like `x`. The packed ones are compiled once, for all dtypes.
inline const Kernels& dense(const Matrix& x) { return x.dtype == DType::bf16 ? AELFAST_SET.bf16 : AELFAST_SET.widened; }

inline void fetch_row(const Matrix& m, Index row) {
  const Index first = (Index)m.address(row), end = first + m.cols * size_of(m.dtype);
#pragma GCC unroll 4
  for (Index line = first & -64; line < end; line += 64) fetch(line);
  asm volatile("");  // Or GCC takes this function to have no effect, and drops every call.
}

// Of two rows of one dtype.
AELFAST_FLAT float exact_product(const Row first, const Row second) {
  Vec totals[4] = {};
  const auto multiply = [&](auto engine, DType dtype, auto product) {
    constexpr Index kStep = decltype(engine)::kPack * kLanes;
    const auto term = [&](Vec total, Index i, Index count) {
      return product(total, engine.words(first.as(dtype).part(i, count), 0),
                     engine.words(second.as(dtype).part(i, count), 0));
    };
    Index i = 0;
    for (; i + 4 * kStep <= first.size; i += 4 * kStep)
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v) totals[v] = term(totals[v], i + v * kStep, kStep);
    for (; i + kStep <= first.size; i += kStep) totals[0] = term(totals[0], i, kStep);
    if (i < first.size) totals[1] = term(totals[1], i, first.size - i);
  };
  with_dtype(first.dtype, [&](DType dtype) {
#ifdef __AVX512BF16__
    if (dtype == DType::bf16)
      return multiply(BF16{}, dtype,
                      [](Vec total, Vec a, Vec b) -> Vec { return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b); });
#endif
    multiply(F32{}, dtype, [](Vec total, Vec a, Vec b) { return total + a * b; });
  });
  return sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

// The variance of a product's rounding, for a row with the squared norm `length` and bytes of `step`.
AELFAST_INLINE float rounding_variance(const TileStats& stats, float length, float step) {
  return (stats.step * length + stats.radius * step * step) / 6;
}

// x @ table.T in 8 bits, a tile and a band of rows at a time.
class Products {
 public:
  Products(int threads, const Matrix& x, const Matrix& table, const QuantizedTable& quantized)
      : x_(x),
        table_(table),
        quantized_(quantized),
        stride_(round_up(chunks(x.cols, 4), kLanes)),
        bytes_(x.rows * stride_, kCopies),
        gathered_(kBand * stride_, threads),
        steps_(x.rows),
        lengths_(x.rows),
        centroids_(quantized.centroids.rows, x.rows),
        raw_(kBand, kSpan, threads) {
    dense(x).linear(threads, quantized.centroids, false, x, false, {}, centroids_());
    for (Index copy = 0; copy < kCopies; ++copy) memset(bytes_(copy), 0, 4 * x.rows * stride_);
    for (Index row = 0; row < x.rows; ++row) {
      lengths_()[row] = dot(Row(x, row), Row(x, row));
      for (Index copy = 0; copy < kCopies; ++copy)
        steps_()[row] =
            to_bytes(Row(x, row), magnitudes(Row(x, row)), float(copy) / kCopies, bytes_(copy) + row * stride_);
    }
  }

  // A row's products with a tile's words, less that with their centroid, times `scale`.
  struct Span {
    ByteTile tile;
    const float* raw;
    float step;

    AELFAST_INLINE Vec get(Index i) const { return tile.value(raw, i) * step; }
  };

  // Of a band of rows: adjacent ones, or any `count`.
  void multiply(Index part, Index tile, Range rows, Prefetcher& prefetcher, Index bands) const {
    const Left left = {bytes_for(tile) + rows.first * stride_, stride_, 1};
    by_word(quantized_, tile).multiply(rows.count, left, raw_(part), prefetcher, bands);
  }

  void multiply(Index part, Index tile, const Index* rows, Index count, Prefetcher& prefetcher, Index bands) const {
    const Index stride = stride_;
    const float* const from = bytes_for(tile);
    float* const to = gathered_(part);
    for (Index r = 0; r < count; ++r)
      for (Index i = 0, first = rows[r] * stride; i < stride; i += kLanes)
        store(to + r * stride + i, load(from + first + i));
    by_word(quantized_, tile).multiply(count, {to, stride, 1}, raw_(part), prefetcher, bands);
  }

  // After `multiply`, for the row that had place `slot` in it.
  AELFAST_INLINE Span span(Index part, Index tile, Index slot, Index row, float scale = 1) const {
    return {by_word(quantized_, tile), (const float*)raw_(part).address(slot), steps_()[row] * scale};
  }

  void want(Index tile, Prefetcher& prefetcher) const {
    fetch_row(centroids_(), tile);
    prefetcher.want(quantized_.by_word.slice(tile, 1));
  }

  AELFAST_INLINE float at_centroid(Index tile, Index row) const { return centroids_().at<float>(tile, row); }

  // The variance of a tile's products, and that of their rounding.
  AELFAST_INLINE float variance(Index tile, Index row) const {
    return stats_of(quantized_, tile).energy * lengths_()[row] / x_.cols;
  }
  AELFAST_INLINE float noise(Index tile, Index row) const {
    return rounding_variance(stats_of(quantized_, tile), lengths_()[row], steps_()[row]);
  }

  float exact(Index row, Index word) const { return exact_product(Row(x_, row), Row(table_, word)); }

 private:
  // A row's rounding would be the same against every word. So tiles take turns among differently dithered copies.
  static constexpr Index kCopies = 8;
  const float* bytes_for(Index tile) const { return bytes_((tile * 3 + tile / kCopies) % kCopies); }

  const Matrix x_, table_;
  const QuantizedTable quantized_;
  const Index stride_;
  const Buffer<float> bytes_, gathered_, steps_, lengths_;
  const Floats centroids_, raw_;
};

}  // namespace
}  // namespace aelfast
