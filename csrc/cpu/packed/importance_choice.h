// Choosing words by importance sampling. Every word that is chosen has its exact logit.
#pragma once

#include "packed/proposal.h"
#include "sweeps/choose.h"

namespace aelfast {
namespace {

// Draws for each row until its total mass is within `tolerance` and it is content. Each round calls
// choose(sample, highest), which lowers `highest` for a row that needs a lower threshold than it had. A row's
// result depends on no other row. One that cannot be done gets NaN in `totals`.
template <class F>
void draw_until_content(Proposal& proposal, float tolerance, float* totals, F choose) {
  const Index rows = proposal.rows;
  for (Index row = 0; row < rows; ++row) {
    const float ratio = tolerance / proposal.outliers.noise(row);
    float& threshold = proposal.thresholds[row];
    threshold = proposal.usable(row) ? __builtin_fminf(threshold, ratio * ratio / 2) : kInfinity;
  }
  for (int attempt = 0, again = true; again && attempt < 4; ++attempt) {
    const Index count = proposal.draw(proposal.tiles * kSpan / 8);
    const Buffer<Entry> entries(count);
    const Sample sample = {entries(), count};
    proposal.weigh(sample);
    // The proposal's own total is 1, so the sample need only estimate how far the exact masses differ from it.
    double certain[kTailBlock] = {}, change[kTailBlock] = {}, variances[kTailBlock] = {};
    for (const Entry& entry : sample) {
      const double gap = entry.weight - proposal.probability(entry.row, entry.word) / entry.chance;
      change[entry.row] += gap, variances[entry.row] += (1 - entry.chance) * gap * gap;
      certain[entry.row] += entry.weight * entry.chance;
    }
    float highest[kTailBlock];
    for (Index row = 0; row < rows; ++row) {
      totals[row] = __builtin_fmax(certain[row], 1 + change[row]);
      const float excess = 4 * variances[row] / (tolerance * tolerance * totals[row] * totals[row]);
      highest[row] = excess <= 1 ? kInfinity : proposal.thresholds[row] / (2 * excess);
    }
    choose(sample, highest);
    again = false;
    for (Index row = 0; row < rows; ++row) {
      float& threshold = proposal.thresholds[row];
      if (threshold == kInfinity || !(threshold <= highest[row])) totals[row] = kNaN;
      if (threshold < kInfinity && threshold > highest[row]) threshold = highest[row], again = true;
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
  // Every word above the threshold is drawn. None below it may come within 6 deviations of the k-th best.
  const auto margin = [&](Index row) { return __builtin_expf(-6 * proposal.outliers.noise(row) - 0.01f); };
  for (Index row = 0; k <= proposal.tiles && row < hidden.rows; ++row) {
    best(row).start();
    for (Index tile = 0; tile < proposal.tiles; ++tile) best(row).offer({proposal.peak_in(tile, row), tile});
    const float low = best(row).heap[0].logit * margin(row) * __builtin_sqrtf(margin(row));
    proposal.thresholds[row] = __builtin_fminf(proposal.thresholds[row], low);
  }
  draw_until_content(proposal, pack.tolerance(), totals, [&](const Sample& sample, float* highest) {
    for (Index row = 0; row < hidden.rows; ++row) best(row).start();
    for (const Entry& entry : sample) best(entry.row).offer({entry.weight * entry.chance, entry.word});
    for (Index row = 0; row < hidden.rows; ++row) {
      const float last = best(row).heap[0].logit;
      highest[row] = __builtin_fminf(highest[row], last > 0 ? last * margin(row) : proposal.thresholds[row] / 1024);
      for (Index i = 0; i < k; ++i) best(row).heap[i].logit = __builtin_logf(best(row).heap[i].logit);
      best(row).write(values, words, row, 0, __builtin_logf(totals[row]));
    }
  });
}

// The word is drawn from the sample, by its weight. So that any word can be in that sample, its random numbers are
// shifted by a hash of the row's own.
inline void sample_by_importance(int threads, const Matrix& hidden, const Projection& projection, const Pack& pack,
                                 const Matrix& uniform, const Matrix& values, const Matrix& words, float* totals) {
  Proposal proposal(threads, hidden, projection, pack);
  for (Index row = 0; row < hidden.rows; ++row)
    proposal.phases[row] = (uniform.at<uint64_t>(row) * 0x9e3779b97f4a7c15 >> 40) * 0x1p-24f;
  draw_until_content(proposal, pack.tolerance(), totals, [&](const Sample& sample, float*) {
    double left[kTailBlock] = {};
    for (const Entry& entry : sample) left[entry.row] += entry.weight;
    for (Index row = 0; row < hidden.rows; ++row) {
      if (!(left[row] > 0)) totals[row] = kNaN;
      left[row] *= __builtin_fmax(0, uniform.at<double>(row));
    }
    for (const Entry& entry : sample) {
      if (left[entry.row] < 0 || !(entry.weight > 0)) continue;
      words.at<Index>(entry.row) = entry.word, values.at<float>(entry.row) = entry.weight * entry.chance;
      left[entry.row] -= entry.weight;
    }
    for (Index row = 0; row < hidden.rows; ++row)
      values.at<float>(row) = __builtin_logf(values.at<float>(row) / totals[row]);
  });
}

}  // namespace
}  // namespace aelfast
