// The one matmul, on operands that are already packed and near the core.
#pragma once

#include "matmul/operands.h"

namespace aelfast {
namespace {

// Memory that will be needed soon. A matmul fetches it a little at a time, behind its arithmetic.
class Prefetcher {
 public:
  void want(const void* data, Index bytes) {
    if (!data || bytes <= 0) return;
    spans_[added_++ % kSpans] = {(Index)data, bytes};
    next_ = larger(next_, added_ - kSpans);
  }

  void want(const Matrix& m) {
    if (!m.picked && m.stride <= 2 * m.cols) want(m.data, m.rows * m.stride * size_of(m.dtype));
  }

  Index pending() const {
    Index bytes = 0;
    for (Index i = next_; i < added_; ++i) bytes += spans_[i % kSpans].count;
    return bytes;
  }

  // The address of the next `bytes`, or 0 if nothing is pending.
  Index take(Index bytes) {
    if (next_ == added_) return 0;
    Range& span = spans_[next_ % kSpans];
    const Index address = span.first;
    span = {span.first + bytes, span.count - bytes};
    next_ += span.count <= 0;
    return address;
  }

 private:
  static constexpr int kSpans = 8;
  Range spans_[kSpans];
  Index next_ = 0, added_ = 0;
};

AELFAST_INLINE void fetch(Index address) { __builtin_prefetch((const void*)address, 0, 2); }

// Where a product goes: float32 rows of whole vectors.
struct Product {
  float* data;
  Index stride;
  bool accumulate;                  // The product is summed from zero and then added, which rounds less.
  const float* row_bias = nullptr;  // A number added to each row, when not accumulating.

  AELFAST_INLINE Product from(Index row, Index col) const {
    return {data + row * stride + col, stride, accumulate, row_bias ? row_bias + row : nullptr};
  }
  AELFAST_INLINE void put(Index row, Index col, Vec value) const {
    float* const to = data + row * stride + col;
    store(to, accumulate ? value + load(to) : row_bias ? value + row_bias[row] : value);
  }
};

inline Product into(const Matrix& m, bool accumulate = false) { return {(float*)m.data, m.stride, accumulate}; }

// Blocked summation. A running sum rounds every term at the size of the sum so far, and a few outlying features make
// a language model's logits large from early on. So float32 sums kRun words at a time from zero, and adds those sums.
// In bfloat16 the operands' own rounding is far larger, and sums of bytes are exact.
constexpr Index kRun = 64;
template <class E>
constexpr bool kBlocked = false;
template <>
constexpr bool kBlocked<F32> = true;

// Sets `total` to the sum over `depth` words, where work(first, count) adds some of them to it.
template <class E, int M, int N, class F>
AELFAST_INLINE void sum_in_blocks(Index depth, Vec (&total)[M][N], F work) {
  const auto each = [&](auto step) __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int i = 0; i < M * N; ++i) step(total[i / N][i % N], i);
  };
  Vec earlier[M * N];
  for (Index first = 0;; first += kRun) {
    each([](Vec& sum, int) { sum = Vec{}; });
    work(first, kBlocked<E> ? smaller(kRun, depth - first) : depth);
    if (first) each([&](Vec& sum, int i) { sum += earlier[i]; });
    if (!kBlocked<E> || first + kRun >= depth) return;
    each([&](Vec& sum, int i) { earlier[i] = sum; });
    asm("" : "+m"(earlier));  // They wait in memory, and leave the registers to `work`.
  }
}

// A stream of bytes is used up four times as fast as one of floats.
template <class E>
constexpr bool kBytes = false;
#ifdef AELFAST_INT8
template <>
constexpr bool kBytes<I8> = true;
#endif

template <class E, int Rows, int Vectors>
AELFAST_INLINE void register_tile(const Left a, const Right b, const Product c, Prefetcher& prefetcher, Index pace) {
  // With few rows, memory is what there is to wait for.
  constexpr Index kLines = Rows * Vectors >= 24 ? 1 : kBytes<E> && Vectors == 4 ? 4 : kBytes<E> && Rows == 6 ? 1 : 2;
  pace = smaller(pace, 64 * kLines);
  Index wanted = prefetcher.take(pace * b.depth);
  if (!wanted) wanted = (Index)b.data, pace = 0;
  Vec total[Rows][Vectors];
  const float *left = a.data, *right = b.data;
  sum_in_blocks<E>(b.depth, total, [&](Index, Index count) __attribute__((always_inline)) {
    for (Index k = count; k; --k, left += a.depth_step, right += b.stride, wanted += pace) {
#pragma GCC unroll 4
      for (Index line = 0; line < kLines; ++line) fetch(wanted + 64 * line);
      Vec lanes[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) lanes[v] = load(right + v * kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) total[r][v] = E::dot(total[r][v], left + r * a.row_step, lanes[v]);
    }
  });
#pragma GCC unroll 12
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) c.put(r, v * kLanes, total[r][v]);
}

// Operands are copied field by field: a wider load would wait for every store of the panel before.
template <class E, int Rows, int Vectors>
__attribute__((noinline)) void panel(Index rows, const Left& left, const Right& b, const Product& product,
                                     Prefetcher& prefetcher, Index pace) {
  Left a = {left.data, left.row_step, left.depth_step};
  Product c = product.from(0, 0);
  for (; rows >= Rows; rows -= Rows, a.data += Rows * a.row_step, c = c.from(Rows, 0))
    register_tile<E, Rows, Vectors>(a, b, c, prefetcher, pace);
  if constexpr (Rows > 1)
    if (rows) panel<E, Rows == 6 ? 4 + kBytes<E> : Rows == 5 ? 4 : Rows / 2, Vectors>(rows, a, b, c, prefetcher, pace);
}

#ifdef __AVX512F__
// Words k to k + 3 of 16 rows, of which `depth` exist, as a vector for each word.
AELFAST_INLINE void load_transposed(const float* from, Index step, Index depth, Vec (&words)[4]) {
  Vec rows[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const auto quarter = [&](int q) { return load_part<__m128>(from + (i + 4 * q) * step, 4 * depth); };
    rows[i] = _mm512_insertf32x4(_mm512_broadcast_f32x4(quarter(0)), quarter(1), 1);
    rows[i] = _mm512_insertf32x4(_mm512_insertf32x4(rows[i], quarter(2), 2), quarter(3), 3);
  }
  const Vec a = _mm512_unpacklo_ps(rows[0], rows[1]), b = _mm512_unpacklo_ps(rows[2], rows[3]);
  const Vec c = _mm512_unpackhi_ps(rows[0], rows[1]), d = _mm512_unpackhi_ps(rows[2], rows[3]);
  words[0] = _mm512_shuffle_ps(a, b, 0x44), words[1] = _mm512_shuffle_ps(a, b, 0xee);
  words[2] = _mm512_shuffle_ps(c, d, 0x44), words[3] = _mm512_shuffle_ps(c, d, 0xee);
}

// With a beam's few columns most lanes would idle, so rows of `a` take the lanes, 32 at a time. Each element is
// still summed in the same order, and so has the same bits.
template <class E, int Cols>
AELFAST_FLAT void few_columns(Index rows, const Left a, const Right b, const Product c, Prefetcher& prefetcher) {
  if constexpr (Cols > 1)
    if (b.cols < Cols) return few_columns<E, Cols - 1>(rows, a, b, c, prefetcher);
  for (Index first = 0; first < rows; first += 2 * kLanes) {
    const Index pace = smaller(256, chunks(prefetcher.pending(), (rows - first) / (2 * kLanes) * b.depth));
    Vec total[2][Cols];
    const auto add_words = [&](Index k, Index depth) {
      Vec words[2][4];
      load_transposed(a.data + first * a.row_step + k, a.row_step, depth, words[0]);
      load_transposed(a.data + (first + kLanes) * a.row_step + k, a.row_step, depth, words[1]);
      const Index wanted = prefetcher.take(4 * pace);
      for (Index i = 0; wanted && i < 4 * pace; i += 64) fetch(wanted + i);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
#pragma GCC unroll 16
        for (int j = 0; j < 2 * Cols; ++j)
          if (i < depth)
            total[j % 2][j / 2] = E::dot(total[j % 2][j / 2], b.data + (k + i) * b.stride + j / 2, words[j % 2][i]);
      }
    };
    sum_in_blocks<E>(b.depth, total, [&](Index k, Index count) {
      for (; count >= 4; k += 4, count -= 4) add_words(k, 4);
      if (count) add_words(k, count);
    });
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      Vec block[kLanes] = {};
#pragma GCC unroll 8
      for (int col = 0; col < Cols; ++col) block[col] = total[half][col];
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) c.put(first + half * kLanes + i, 0, block[i]);
    }
  }
}
#endif

// c (rows, b.cols) = a @ b, for a `b` of at most kPanel lanes. An element's bits depend on its own row and column
// alone. What is pending in `prefetcher` is spread over this and the following matmuls, `calls` in all.
template <class E>
void matmul(Index rows, const Left& a, const Right& b, const Product& c, Prefetcher& prefetcher, Index calls = 1) {
#ifdef __AVX512F__
  if (b.cols <= 5 && a.depth_step == 1 && rows % (2 * kLanes) == 0) return few_columns<E, 5>(rows, a, b, c, prefetcher);
#endif
  const Index vectors = chunks(b.cols, kLanes),
              steps = larger(1, chunks(rows, vectors == 1 ? 12 : 8) * b.depth * calls);
  const Index pace = smaller(kBytes<E> ? 256 : rows < 6 || vectors < 3 ? 128 : 64, chunks(prefetcher.pending(), steps));
  if (vectors == 1) return panel<E, 12, 1>(rows, a, b, c, prefetcher, pace);
  if constexpr (kRegisters == 16) {
    panel<E, 6, 2>(rows, a, b, c, prefetcher, pace);
  } else {
    (vectors == 4 ? panel<E, 6, 4> : vectors == 3 ? panel<E, 8, 3> : panel<E, 8, 2>)(rows, a, b, c, prefetcher, pace);
  }
}

}  // namespace
}  // namespace aelfast

#ifdef AELFAST_AMX
#include "matmul/amx.h"
#endif

namespace aelfast {
namespace {

// The same against words `depth` of some panels, whose first lands in column 0 of `c`.
template <class E>
void matmul(Index rows, const Left& a, const Panels<E>& b, Range depth, Range panels, const Product& c,
            Prefetcher& prefetcher) {
  for (Index p = 0; p < panels.count; ++p)
    matmul<E>(rows, a, b[panels.first + p].rows(depth.first, depth.count), c.from(0, p * kPanel), prefetcher,
              panels.count - p);
}

// c = x @ b, with `scratch` of left_size for `x`.
template <class E>
void matmul(const Matrix& x, const Panels<E>& b, const Product& c, float* scratch) {
  Prefetcher nothing;
  matmul<E>(x.rows, as_left<E>(x, scratch), b, {0, b.depth}, {0, b.count}, c, nothing);
}

}  // namespace
}  // namespace aelfast
