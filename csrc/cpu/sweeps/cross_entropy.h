// The vocabulary loss and its gradients in three matmuls: a bounded block of rows' probabilities is kept, and
// feeds both gradients once the rows' totals are known.
#pragma once

#include "sweeps/cached_gradients.h"

namespace aelfast {
namespace {

template <class E>
Paths cross_entropy(int threads, Matrix hidden, Projection projection, Matrix target, Matrix row_weight,
                    float smoothing, bool int8, Matrix loss, Matrix lse, Gradients to) {
  // Ignored rows cost nothing. Their results start as zeros.
  const Buffer<Index> counted(hidden.rows);
  Index rows = 0;
  for (Index row = 0; row < hidden.rows; ++row)
    if (target.at<Index>(row) >= 0) counted()[rows++] = row;
  const auto pick = [&](const Matrix& m) { return m.pick(counted(), rows); };
  for (Matrix* m : (Matrix* [6]){&hidden, &target, &row_weight, &loss, &lse, &to.hidden}) *m = pick(*m);
  projection = projection.for_rows(pick);
  if (rows == 0 && to.weight) clear(to.weight);
  if (rows == 0 && to.bias) clear(to.bias);

  Vocabulary vocabulary(threads, projection.weight.rows);
  vocabulary.dealt = rows >= kGroup;  // The tiles that 8 bits do not suit are mostly the first.
  const bool keeping = to.hidden || to.weight || to.bias;
  const Index most = keeping ? ProbabilityCache<E>::most_rows(vocabulary) : kBlock;
  const ProbabilityCache<E> cache(keeping ? vocabulary.tiles : 0, smaller(rows, most));

  Paths paths;
  for_blocks(rows, most, [&](Range block) {
    const auto of = rows_in(block);
    const Matrix x = of(hidden);
    const Logits<E> logits(vocabulary, vocabulary.parts, x, projection.for_rows(of));
    const Softmax softmax(vocabulary.parts, block.count);
    LogitGradients d_logits = {};
    Index* const wanted = d_logits.target;
    float wanted_logit[kBlock], wanted_slope[kBlock];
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
            if (const Index w = wanted[first + row] - tile.words.first; tile.has(wanted[first + row]))
              wanted_logit[first + row] = scores.at(w, row),
                                   wanted_slope[first + row] = logits.transform.slope(part, w, row);
          scores.maxima(maxima);
          const Lanes largest = load<Lanes>(maxima);
          softmax.absorb(part, tile, first, scores, maxima);
          if (!keeping) continue;
          Summary& summary = cache.summary(tile.index, group);
          for (Index row = 0; row < scores.lanes(); ++row) {
            const Peak peak = softmax.of(part, first + row);
            summary.peaks[row] = peak.peak, summary.sums[row] = maxima[row] + tile.has(peak.top);
            if (tile.has(peak.top)) scores.at(peak.top - tile.words.first, row) = 1;
          }
          for (Index row = 0; row < scores.rows; row += kLanes)
            store(summary.most + row,
                  exp(largest.v[row / kLanes] - at_least(splat(kLowest), load(summary.peaks + row))));
          logits.transform.chain(part, scores);
          cache.keep(tile.index, group, scores);
        }
      });
    });

    for (Index row = 0; row < block.count; ++row) {
      const Peak all = softmax.merged(row);
      const float weight = row_weight.at<float>(block.first + row) * projection.scale;
      const float surprise = (all.peak - wanted_logit[row]) + all.log_total();
      loss.at<float>(block.first + row) = surprise;
      lse.at<float>(block.first + row) = all.lse();
      d_logits.peak[row] = all.peak, d_logits.unit[row] = weight / (1 + all.rest);
      d_logits.floor[row] = weight * smoothing / vocabulary.words;
      d_logits.pull[row] = weight * wanted_slope[row] * (1 - smoothing);
      d_logits.at_target[row] =
          weight * wanted_slope[row] * (__builtin_expm1f(-surprise) + smoothing) - d_logits.floor[row];
    }
    if (!keeping) return;

    sum_gradients(vocabulary, x, projection.weight, d_logits, cache, {of(to.hidden), to.weight, to.bias},
                  block.first > 0, int8, paths, kNothing);
  });
  return paths;
}

}  // namespace
}  // namespace aelfast
