// Choosing words by importance sampling. Every word that is chosen has its exact logit.
#pragma once

#include "packed/proposal.h"
#include "sweeps/choose.h"

namespace aelfast {
namespace {

// Draws for each row until its total mass is within `tolerance` and it is content. Each round calls start(row, the sum
// of its weights), then take(entry), and then for the rows that drew finish(row, its total mass), which returns whether
// the row is content. A row's result depends on no other row. One that cannot be done gets NaN in `totals`.
template <class F, class G, class H>
void draw_until_content(Proposal& proposal, float tolerance, float* totals, F start, G take, H finish) {
  const Index rows = proposal.rows;
  for (Index row = 0; row < rows; ++row) {
    const float ratio = tolerance / proposal.outliers.noise(row);
    float& threshold = proposal.thresholds[row];
    threshold = proposal.usable(row) ? __builtin_fminf(threshold, ratio * ratio) : kInfinity, totals[row] = kNaN;
  }
  for (int attempt = 0, again = true; again && attempt < 4; ++attempt) {
    const Index count = proposal.draw(proposal.tiles * kSpan / 8);
    const Buffer<Entry> entries(count);
    const Sample sample = {entries(), count};
    proposal.weigh(sample);
    // The proposal's own total is 1, so the sample need only estimate how far the exact masses differ from it.
    double certain[kTailBlock] = {}, change[kTailBlock] = {}, variances[kTailBlock] = {}, weights[kTailBlock] = {};
    for (const Entry& entry : sample) {
      const double gap = entry.weight - proposal.probability(entry.row, entry.word) / entry.chance;
      change[entry.row] += gap, variances[entry.row] += (1 - entry.chance) * gap * gap;
      certain[entry.row] += entry.weight * entry.chance, weights[entry.row] += entry.weight;
    }
    for (Index row = 0; row < rows; ++row) start(row, weights[row]);
    for (const Entry& entry : sample) take(entry);
    again = false;
    for (Index row = 0; row < rows; ++row) {
      float& threshold = proposal.thresholds[row];
      if (threshold == kInfinity) continue;
      const float total = __builtin_fmax(certain[row], 1 + change[row]);
      const float excess = 4 * variances[row] / (tolerance * tolerance * total * total);
      if (excess > 1) threshold /= 2 * excess;
      if (finish(row, total) && excess <= 1) totals[row] = total, threshold = kInfinity;
      if (!(threshold > 0 && excess == excess)) threshold = kInfinity;
      again |= threshold < kInfinity;
    }
  }
}

// These two are as those by tiles.
inline void topk_by_importance(int threads, const Matrix& hidden, const Projection& projection, const Pack& pack,
                               const Matrix& values, const Matrix& words, float* totals) {
  const Index k = words.cols;
  Proposal proposal(threads, hidden, projection, pack);
  const Buffer<Candidate> heaps(hidden.rows * k);
  const auto best = [&](Index row) { return Best{heaps() + row * k, k}; };
  // No word that was left to chance may come within 6 deviations of the k-th best.
  const auto margin = [&](Index row) { return __builtin_expf(-6 * proposal.outliers.worst_noise(row) - 0.02f); };
  for_rows(threads, hidden.rows, [&](Index row) {
    best(row).start();
    for (Index tile = 0; tile < proposal.tiles; ++tile) best(row).offer({proposal.peak_in(tile, row), tile});
    const float guess = k <= proposal.tiles ? best(row).heap[0].logit : kHighestThreshold;
    proposal.certain_from[row] = guess * margin(row) * __builtin_sqrtf(margin(row));
  });
  draw_until_content(
      proposal, pack.tolerance(), totals, [&](Index row, double) { best(row).start(); },
      [&](const Entry& entry) { best(entry.row).offer({entry.weight * entry.chance, entry.word}); },
      [&](Index row, float total) {
        float& from = proposal.certain_from[row];
        const float last = best(row).heap[0].logit;
        if (!(last > 0 && from <= last * margin(row))) return from = last > 0 ? last * margin(row) : from / 1024, false;
        for (Index i = 0; i < k; ++i) best(row).heap[i].logit = __builtin_logf(best(row).heap[i].logit);
        best(row).write(values, words, row, 0, __builtin_logf(total));
        return true;
      });
}

// The word is drawn from the sample, by its weight. So that any word can be in that sample, its random numbers are
// shifted by a hash of the row's own.
inline void sample_by_importance(int threads, const Matrix& hidden, const Projection& projection, const Pack& pack,
                                 const Matrix& uniform, const Matrix& values, const Matrix& words, float* totals) {
  Proposal proposal(threads, hidden, projection, pack);
  for (Index row = 0; row < hidden.rows; ++row)
    proposal.phases[row] = (uniform.at<uint64_t>(row) * 0x9e3779b97f4a7c15 >> 40) * 0x1p-24f;
  double left[kTailBlock];
  float masses[kTailBlock];
  draw_until_content(
      proposal, pack.tolerance(), totals,
      [&](Index row, double weight) {
        left[row] = weight * __builtin_fmax(0, uniform.at<double>(row)), masses[row] = 0;
      },
      [&](const Entry& entry) {
        if (left[entry.row] < 0 || !(entry.weight > 0)) return;
        words.at<Index>(entry.row) = entry.word, masses[entry.row] = entry.weight * entry.chance;
        left[entry.row] -= entry.weight;
      },
      [&](Index row, float total) {
        values.at<float>(row) = __builtin_logf(masses[row] / total);
        return masses[row] > 0;
      });
}

}  // namespace
}  // namespace aelfast
