// Adam on some rows of a table: the formula is `adam_rows` of aelfast/kernels/adam.py.
#pragma once

#include "runtime/runtime.h"

namespace aelfast {
namespace {

AELFAST_INLINE Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// All floats are float32, and a rate is 1 - beta. Without `grad`, the rows only catch up.
inline void adam_rows(int threads, Moments table, Matrix ids, Matrix missed, Matrix grad, float step_size, float rate1,
                      float rate2, float eps, float grad_factor) {
  const Index width = table.weight.cols, parts = smaller(threads, chunks(ids.rows * width, 1 << 14));
  // The rows lie scattered in memory, so each is fetched while earlier ones are worked on.
  const Index prefetcher = larger(2, 32 / chunks(width, 16));
  parallel(threads, parts, [=](Index part) {
    const Range mine = share(ids.rows, part, parts);
    for (Index r = mine.first; r < mine.end(); ++r) {
      const Index id = ids.at<Index>(r), next = ids.at<Index>(smaller(r + prefetcher, ids.rows - 1));
      const float drift = missed.at<float>(r, 0), decay1 = missed.at<float>(r, 1), decay2 = missed.at<float>(r, 2);
      for_vectors(width, [&](Index i, Index count) {
        const auto at = [&](const Matrix& m, Index row) { return Row(&m.at<float>(row, i), count); };
        __builtin_prefetch(&table.weight.at<float>(next, i), 1);
        __builtin_prefetch(&table.mean.at<float>(next, i), 1);
        __builtin_prefetch(&table.square.at<float>(next, i), 1);
        Vec weight = at(table.weight, id).get(0), mean = at(table.mean, id).get(0),
            square = at(table.square, id).get(0);
        if (drift != 0) weight -= drift * mean / (sqrt(square) + eps);
        mean *= decay1, square *= decay2;
        if (grad) {
          const Vec g = at(grad, r).get(0) * grad_factor;
          mean += rate1 * (g - mean), square += rate2 * (g * g - square);
          weight -= step_size * mean / (sqrt(square) + eps);
        }
        at(table.weight, id).set(0, weight), at(table.mean, id).set(0, mean), at(table.square, id).set(0, square);
      });
    }
  });
}

}  // namespace
}  // namespace aelfast
