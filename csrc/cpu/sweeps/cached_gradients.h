// A projection's gradients from cached masses, in two matmuls.
#pragma once

#include "sweeps/probability_cache.h"
#include "sweeps/sums.h"

// Tile instructions multiply so fast that rounding to bytes would cost more than it saves.
#if defined(__AVX512BF16__) && !defined(AELFAST_AMX)
#define AELFAST_INT8_GRADIENTS
#include "sweeps/int8_gradients.h"
#endif

namespace aelfast {
namespace {

// Calls work(take), where take(part, tile, prefetcher) does a tile in 8 bits if it may, and says whether it did.
template <class E, class F>
void with_int8_gradients([[maybe_unused]] bool allowed, const Vocabulary& vocabulary, const Matrix& x,
                         const Matrix& weight, const LogitGradients& d_logits, const ProbabilityCache<E>& cache,
                         const ProjectionGradients<E>& gradients, [[maybe_unused]] Paths& paths, F work) {
#ifdef AELFAST_INT8_GRADIENTS
  if constexpr (E::kDType == DType::bf16)
    if (const Gradients& to = gradients.to;
        allowed && to.weight.dtype == DType::f32 && x.rows >= kGroup && x.cols >= kPanel && (to.hidden || to.weight)) {
      const Int8Gradients quantized(vocabulary, x, weight, d_logits, to, gradients.accumulate);
      return work([&](Index part, const Tile& tile, Prefetcher& prefetcher) {
        const bool taken = quantized.take(part, tile, cache, gradients.of_hidden(), prefetcher);
        __atomic_fetch_add(taken ? &paths.int8 : &paths.fallback, 1, __ATOMIC_RELAXED);
        return taken;
      });
    }
#endif
  work([](Index, const Tile&, Prefetcher&) { return false; });
}

// For a block of rows `x`. With `accumulate`, adds to the tables' gradients. Before it reads a tile of the cache, it
// calls prepare(part, tile, prefetcher).
template <class E, class F>
void sum_gradients(const Vocabulary& vocabulary, const Matrix& x, const Matrix& weight, const LogitGradients& d_logits,
                   const ProbabilityCache<E>& cache, const Gradients& to, bool accumulate, bool int8, Paths& paths,
                   F prepare) {
  const Buffer<float> scratch(kTile * kGroup, vocabulary.parts);
  const ProjectionGradients<E> gradients(vocabulary, x, weight, to, accumulate);
  const auto exactly = [&](Index part, const Tile& tile, Prefetcher& prefetcher) {
    for (Index group = 0, first = 0; first < x.rows; ++group, first += kGroup) {
      const Scores d = {scratch(part), tile.words.count, smaller(kGroup, x.rows - first)};
      const Lanes less = load<Lanes>(d_logits.floor + first);
      Lanes factor = {};
      for (Index row = 0; row < d.rows; row += kLanes)
        factor.v[row / kLanes] = d_logits.factor(cache.summary(tile.index, group), first + row);
      d.each([=, masses = cache.masses(tile.index, group)](Index w, Index row, int v) {
        d.set(w, row, Row(masses, w).part(row, kLanes).get(0) * factor.v[v] - less.v[v]);
      });
      for (Index row = 0; row < d.rows; ++row)
        if (tile.has(d_logits.target[first + row]))
          d.at(d_logits.target[first + row] - tile.words.first, row) = d_logits.at_target[first + row];
      if (tile.next.count) prefetcher.want(cache.masses(tile.next.first / kTile, group));
      if (to.hidden) prefetcher.want(tile.coming(weight, group, chunks(x.rows, kGroup)));
      gradients.add(part, tile, group, d, prefetcher);
    }
  };
  with_int8_gradients(int8, vocabulary, x, weight, d_logits, cache, gradients, paths, [&](auto take) {
    parallel(vocabulary.threads, vocabulary.parts, [&](Index part) {
      Prefetcher prefetcher;
      gradients.start(part);
      vocabulary.for_tiles(part, [&](const Tile& tile) {
        prepare(part, tile, prefetcher);
        if (!take(part, tile, prefetcher)) exactly(part, tile, prefetcher);
      });
    });
  });
  gradients.finish();
}

}  // namespace
}  // namespace aelfast
