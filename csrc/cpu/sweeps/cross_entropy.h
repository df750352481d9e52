// The vocabulary loss and its gradients in three matmuls: a bounded block of rows' probabilities is kept, and
// feeds both gradients once the rows' totals are known.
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

template <class E>
Paths cross_entropy(int threads, Matrix hidden, Projection projection, Matrix target, Matrix row_weight,
                    float smoothing, bool int8, Matrix loss, Matrix lse, Gradients to) {
  // Ignored rows cost nothing. Their results start as zeros.
  const Buffer<Index> counted(hidden.rows);
  Index rows = 0;
  for (Index row = 0; row < hidden.rows; ++row)
    if (target.at<Index>(row) >= 0) counted()[rows++] = row;
  for (Matrix* m : (Matrix* [6]){&hidden, &target, &row_weight, &loss, &lse, &to.hidden}) *m = m->pick(counted(), rows);
  if (rows == 0 && to.weight) clear(to.weight);
  if (rows == 0 && to.bias) clear(to.bias);

  Vocabulary vocabulary(threads, projection.weight.rows);
  vocabulary.dealt = rows >= kGroup;  // The tiles that 8 bits do not suit are mostly the first.
  const bool keeping = to.hidden || to.weight || to.bias;
  const Index most = keeping ? ProbabilityCache<E>::most_rows(vocabulary) : kBlock;
  const ProbabilityCache<E> cache(keeping ? vocabulary.tiles : 0, smaller(rows, most));
  const Buffer<float> scratch(kTile * kGroup, vocabulary.parts);

  Paths paths;
  for_blocks(rows, most, [&](Range block) {
    const Matrix x = hidden.slice(block.first, block.count);
    const Logits<E> logits(vocabulary, vocabulary.parts, x, projection);
    const Softmax softmax(vocabulary.parts, block.count);
    LogitGradients d_logits = {};
    Index* const wanted = d_logits.target;
    float wanted_logit[kBlock];
    for (Index row = 0; row < block.count; ++row) wanted[row] = target.at<Index>(block.first + row);

    parallel(threads, vocabulary.parts, [&](Index part) {
      Prefetcher prefetcher;
      float maxima[kGroup];
      vocabulary.for_tiles(part, [&](const Tile& tile) {
        const Left table = logits.open(part, tile);
        for (Index group = 0, first = 0; first < block.count; ++group, first += kGroup) {
          if (keeping) prefetcher.want(cache.masses(tile.index, group));
          const Scores scores = logits(part, tile, table, group, prefetcher);
          for (Index row = 0; row < scores.rows; ++row)
            if (tile.has(wanted[first + row]))
              wanted_logit[first + row] = scores.at(wanted[first + row] - tile.words.first, row);
          scores.maxima(maxima);
          if (keeping) memcpy(cache.summary(tile.index, group).maxima, maxima, sizeof maxima);
          softmax.absorb(part, tile, first, scores, maxima);
          if (!keeping) continue;
          Summary& summary = cache.summary(tile.index, group);
          for (Index row = 0; row < scores.lanes(); ++row) {
            const Peak peak = softmax.of(part, first + row);
            summary.peaks[row] = peak.peak, summary.sums[row] = maxima[row] + tile.has(peak.top);
            if (tile.has(peak.top)) scores.at(peak.top - tile.words.first, row) = 1;
          }
          const Matrix masses = cache.masses(tile.index, group);
          pack_along<E>(scores.matrix(), (float*)masses.data, masses.stride / E::kPack);
        }
      });
    });

    for (Index row = 0; row < block.count; ++row) {
      const Peak all = softmax.merged(row);
      const float weight = row_weight.at<float>(block.first + row);
      const float surprise = (all.peak - wanted_logit[row]) + all.log_total();
      loss.at<float>(block.first + row) = surprise;
      lse.at<float>(block.first + row) = all.lse();
      d_logits.peak[row] = all.peak, d_logits.unit[row] = weight / (1 + all.rest);
      d_logits.floor[row] = weight * smoothing / vocabulary.words, d_logits.pull[row] = weight * (1 - smoothing);
      d_logits.at_target[row] = weight * (__builtin_expm1f(-surprise) + smoothing) - d_logits.floor[row];
    }
    if (!keeping) return;

    const Gradients mine = {to.hidden.slice(block.first, block.count), to.weight, to.bias};
    const ProjectionGradients<E> gradients(vocabulary, x, projection.weight, mine, block.first > 0);
    const auto exactly = [&](Index part, const Tile& tile, Prefetcher& prefetcher) {
      for (Index group = 0, first = 0; first < block.count; ++group, first += kGroup) {
        const Scores d = {scratch(part), tile.words.count, smaller(kGroup, block.count - first)};
        const Lanes less = load<Lanes>(d_logits.floor + first);
        Lanes factor = {};
        for (Index row = 0; row < d.rows; row += kLanes)
          factor.v[row / kLanes] = d_logits.factor(cache.summary(tile.index, group), first + row);
        d.each([=, masses = cache.masses(tile.index, group)](Index w, Index row, int v) {
          d.set(w, row, Row(masses, w).part(row, kLanes).get(0) * factor.v[v] - less.v[v]);
        });
        for (Index row = 0; row < d.rows; ++row)
          if (tile.has(wanted[first + row]))
            d.at(wanted[first + row] - tile.words.first, row) = d_logits.at_target[first + row];
        if (tile.next.count) prefetcher.want(cache.masses(tile.next.first / kTile, group));
        if (to.hidden) prefetcher.want(tile.coming(projection.weight, group, logits.groups()));
        gradients.add(part, tile, group, d, prefetcher);
      }
    };
    with_int8_gradients(int8, vocabulary, x, projection.weight, d_logits, cache, gradients, paths, [&](auto take) {
      parallel(threads, vocabulary.parts, [&](Index part) {
        Prefetcher prefetcher;
        gradients.start(part);
        vocabulary.for_tiles(part, [&](const Tile& tile) {
          if (!take(part, tile, prefetcher)) exactly(part, tile, prefetcher);
        });
      });
    });
    gradients.finish();
  });
  return paths;
}

}  // namespace
}  // namespace aelfast
