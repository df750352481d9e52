// Each row's log-probability of a target, entropy and log-sum-exp, forward and backward.
#pragma once

#include "sweeps/cached_gradients.h"

namespace aelfast {
namespace {

constexpr float kNoMass = -1000;  // Its exp is 0, and unlike minus infinity it gives 0 when multiplied by that.

// Where a group's logits for a tile lie between the two passes: (words, rows), or absent if `saved` ends before that
// group. It is laid out by block, then tile, then group.
inline Matrix place_in(const Matrix& saved, Range block, const Tile& tile, Index group) {
  const Index rows = smaller(block.count, saved.rows - block.first), lanes = smaller(kGroup, rows - group * kGroup);
  if (lanes <= 0) return {};
  const Index offset = tile.words.first * rows + group * kGroup * tile.words.count;
  return {saved.address(block.first) + offset * sizeof(float), DType::f32, tile.words.count, lanes, lanes};
}

// With gap = logit - peak, the entropy is log(total) - moment / total, where the moment is the sum of gap * exp(gap).
template <class E>
void log_probs(int threads, Matrix hidden, Projection projection, Matrix target, LogProbs to, Matrix saved) {
  prefer_huge_pages(saved);
  const Vocabulary vocabulary(threads, projection.weight.rows);
  for_blocks(hidden.rows, kBlock, [&](Range block) {
    const auto of = rows_in(block);
    const Logits<E> logits(vocabulary, vocabulary.parts, of(hidden), projection.for_rows(of));
    const Softmax softmax(vocabulary.parts, block.count);
    const Buffer<float> moments(kBlock, vocabulary.parts);
    float wanted_logit[kBlock];
    // A thread's moment about a higher `peak`, but for the factor by which its masses shrink.
    const auto moved = [&](Index part, Index row, float peak) {
      const Peak own = softmax.of(part, row);
      return moments(part)[row] + (own.rest + 1) * __builtin_fmaxf(own.peak - peak, kNoMass);
    };

    parallel(threads, vocabulary.parts, [&](Index part) {
      Prefetcher prefetcher;
      float maxima[kGroup], *const moment = moments(part);
      memset(moment, 0, kBlock * sizeof(float));
      vocabulary.for_tiles(part, [&](const Tile& tile) {
        const Left table = logits.open(part, tile);
        for (Index group = 0, first = 0; first < block.count; ++group, first += kGroup) {
          const Scores scores = logits(part, tile, table, group, prefetcher, place_in(saved, block, tile, group));
          for (Index row = 0; row < scores.rows; ++row)
            if (const Index word = target.at<Index>(block.first + first + row); tile.has(word))
              wanted_logit[first + row] = scores.at(word - tile.words.first, row);
          scores.maxima(maxima);
          Lanes terms = {};
          softmax.absorb(
              part, tile, first, scores, maxima,
              [&](Index row, Index, float shrink) { moment[row] = moved(part, row, maxima[row - first]) * shrink; },
              [&](int v, Vec gap, Vec mass) { terms.v[v] += at_least(splat(kNoMass), gap) * mass; });
          for (int v = 0; v < kVectors; ++v)
            store(moment + first + v * kLanes, load(moment + first + v * kLanes) + terms.v[v]);
        }
      });
    });

    for (Index row = 0; row < block.count; ++row) {
      const Peak all = softmax.merged(row);
      float moment = 0;
      softmax.merged(row, [&](Index part, Index, float factor) { moment += moved(part, row, all.peak) * factor; });
      const float log_total = all.log_total();
      of(to.of_target).at<float>(row) = (wanted_logit[row] - all.peak) - log_total;
      of(to.entropy).at<float>(row) = log_total - moment / (1 + all.rest);
      of(to.lse).at<float>(row) = all.lse();
      of(to.top).at<Index>(row) = all.top;
      of(to.of_top).at<float>(row) = -log_total;
    }
  });
}

// The statistics are known, so each tile's gradients pass through a cache of one tile a thread, as masses whose
// factor is 1. Without the target's own term, a logit's gradient is p * (level + tilt * log p).
template <class E>
Paths log_probs_backward(int threads, Matrix hidden, Projection projection, Matrix target, LogProbs found,
                         LogProbs upstream, Matrix saved, bool int8, Gradients to) {
  Vocabulary vocabulary(threads, projection.weight.rows);
  vocabulary.dealt = true;
  const ProbabilityCache<E> cache(vocabulary.parts, smaller(hidden.rows, kBlock));
  Paths paths;
  for_blocks(hidden.rows, kBlock, [&](Range block) {
    const auto of = rows_in(block);
    const Matrix x = of(hidden), tops = of(found.top), of_top = of(found.of_top);
    const Logits<E> logits(vocabulary, vocabulary.parts, x, projection.for_rows(of));
    LogitGradients d_logits = {};
    float lse[kBlock], level[kBlock] = {}, tilt[kBlock] = {};
    for (float& each : lse) each = kInfinity;
    for (Index row = 0; row < block.count; ++row) {
      const auto at = [&](const Matrix& m) { return m.at<float>(block.first + row); };
      const float a = at(upstream.of_target) * projection.scale, b = at(upstream.entropy) * projection.scale;
      const float c = at(upstream.lse) * projection.scale, entropy = at(found.entropy), own = at(found.of_target);
      lse[row] = at(found.lse), level[row] = c - a - b * entropy, tilt[row] = -b;
      d_logits.target[row] = target.at<Index>(block.first + row);
      d_logits.unit[row] = 1, d_logits.pull[row] = -a;
      d_logits.at_target[row] =
          __builtin_expf(own) * (c - b * (__builtin_fmaxf(own, kNoMass) + entropy)) - a * __builtin_expm1f(own);
    }

    const auto prepare = [&](Index part, const Tile& tile, Prefetcher& prefetcher) {
      const Left table = logits.open(part, tile);
      for (Index group = 0, first = 0; first < block.count; ++group, first += kGroup) {
        const Matrix known = place_in(saved, block, tile, group);
        const Scores d =
            known ? logits.restored(part, tile, group, known) : logits(part, tile, table, group, prefetcher);
        const Lanes shift = load<Lanes>(lse + first), levels = load<Lanes>(level + first),
                    tilts = load<Lanes>(tilt + first);
        Lanes most = {}, sums = {};
        d.each([&, d](Index w, Index row, int v) {
          const Vec log_p = at_least(splat(kNoMass), d.get(w, row) - shift.v[v]);
          const Vec gradient = exp(log_p) * (levels.v[v] + tilts.v[v] * log_p);
          d.set(w, row, gradient);
          most.v[v] = at_least(most.v[v], absolute(gradient)), sums.v[v] += absolute(gradient);
        });
        Summary& summary = cache.summary(tile.index, group);
        store(summary.peaks, Lanes{}), store(summary.most, most), store(summary.sums, sums);
        for (Index lane = 0, row = first; lane < d.rows; ++lane, ++row) {
          if (const Index top = tops.at<Index>(row); tile.has(top)) {
            const float log_p = of_top.at<float>(row),
                        gradient = __builtin_expf(log_p) * (level[row] + tilt[row] * log_p);
            d.at(top - tile.words.first, lane) = gradient;
            summary.most[lane] += __builtin_fabsf(gradient), summary.sums[lane] += __builtin_fabsf(gradient);
          }
          if (tile.has(d_logits.target[row])) {
            const float slope = logits.transform.slope(part, d_logits.target[row] - tile.words.first, lane);
            d_logits.pull[row] *= slope, d_logits.at_target[row] *= slope;
          }
        }
        logits.transform.chain(part, d);
        cache.keep(tile.index, group, d);
      }
    };
    // The 8-bit error is budgeted by `at_target`, which under a soft cap is not yet known.
    sum_gradients(vocabulary, x, projection.weight, d_logits, cache, {of(to.hidden), to.weight, to.bias},
                  block.first > 0, int8 && !projection.softcap, paths, prepare);
  });
  return paths;
}

}  // namespace
}  // namespace aelfast
