// The 8-bit matmul on x86 without VNNI, where widening each pair of products to 32 bits would double the
// multiplications. A run of kShortRun words is summed in 16 bits first. The right operand must be rounded so that no
// such sum overflows.
#pragma once

#include "matmul/matmul.h"

namespace aelfast {
namespace {

constexpr Index kShortRun = 4;

#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__AVXVNNI__)
#define AELFAST_SHORT_SUMS

// Two vectors of a run of `b` stay in registers while the rows go by, and the wide sums stay in `c`.
template <int Words, bool First>
AELFAST_INLINE void short_run(Index rows, const float* a, Index a_step, const float* b, Index b_step, float* c,
                              Index c_step) {
  const __m256i ones = _mm256_set1_epi16(1);
  __m256i right[Words][2];
#pragma GCC unroll 8
  for (int i = 0; i < 2 * Words; ++i) right[i / 2][i % 2] = load<__m256i>(b + i / 2 * b_step + i % 2 * kLanes);
  for (const float* const end = a + rows * a_step; a != end; a += a_step, c += c_step) {
    __m256i sums[2];
#pragma GCC unroll 8
    for (int i = 0; i < 2 * Words; ++i) {
      const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi32(load<int32_t>(a + i / 2)), right[i / 2][i % 2]);
      sums[i % 2] = i < 2 ? pairs : _mm256_add_epi16(sums[i % 2], pairs);
      asm volatile("" : "+x"(sums[i % 2]));  // Or GCC forms all the products first, and runs out of registers.
    }
#pragma GCC unroll 2
    for (int v = 0; v < 2; ++v) {
      const Bits wide = (Bits)_mm256_madd_epi16(sums[v], ones);
      store(c + v * kLanes, First ? wide : wide + load<Bits>(c + v * kLanes));
    }
  }
}

// As matmul<I8>, for a `b` of any number of pairs of vectors, which it reads in order.
AELFAST_FLAT void short_matmul(Index rows, const Left a, const Right b, const Product c, Prefetcher& prefetcher,
                               Index calls) {
  const Index runs = chunks(b.depth, kShortRun) * b.cols / (2 * kLanes);
  const Index pace = smaller(320, round_up(chunks(prefetcher.pending(), runs * calls), 64));
  const auto across = [&](Index k, auto words, auto first) {
    const Index bytes = pace * b.cols / (2 * kLanes);
    Index wanted = prefetcher.take(bytes);
    for (Index col = 0; col < b.cols; col += 2 * kLanes) {
      for (const Index end = wanted ? wanted + pace : 0; wanted < end; wanted += 64) fetch(wanted);
      short_run<decltype(words)::kValue, decltype(first)::kValue>(
          rows, a.data + k, a.row_step, b.data + k * b.stride + col, b.stride, c.data + col, c.stride);
    }
  };
  // The odd words come last, but any run can be the one that starts the sums.
  const Index whole = b.depth / kShortRun * kShortRun;
  whole ? across(0, Count<kShortRun>{}, Count<true>{}) : across(0, Count<1>{}, Count<true>{});
  Index k = whole ? kShortRun : 1;
  for (; k < whole; k += kShortRun) across(k, Count<kShortRun>{}, Count<false>{});
  if (k + 2 <= b.depth) across(k, Count<2>{}, Count<false>{}), k += 2;
  if (k < b.depth) across(k, Count<1>{}, Count<false>{});
}
#endif

}  // namespace
}  // namespace aelfast
