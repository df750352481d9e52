// Choosing words from a vocabulary that is sorted by its bias. Every word that is chosen has its exact logit.
#pragma once

#include "packed/tail.h"
#include "sweeps/choose.h"

namespace aelfast {
namespace {

// These two take one block of rows, and leave NaN in the `totals` of those that they could not do. The head has at
// least k words.
inline void topk_by_tiles(int threads, const Matrix& hidden, const Projection& projection, const Pack& pack,
                          const Matrix& values, const Matrix& words, float* totals) {
  const Index k = words.cols, rows = hidden.rows;
  dense(hidden).topk(threads, hidden, head_of(projection, pack), values, words);
  Tail tail(threads, hidden, projection, pack.weight);
  const Buffer<Candidate> heaps(rows * k, threads);
  const auto best = [&](Index part, Index row) { return Best{heaps(part) + row * k, k}; };
  float limits[kTailBlock];
  for (Index row = 0; row < rows; ++row) {
    tail.anchor(row, words.at<Index>(row), values.at<float>(row));
    limits[row] = __builtin_fminf(kExactFrom, values.at<float>(row, k - 1) * kLog2E);
    for (Index part = 0; part < threads; ++part) best(part, row).start();
  }
  const Floats estimate(tail.tiles, rows, 2);
  tail.estimate(limits, pack.tolerance(), {estimate(0), estimate(1)}, totals,
                [&](Index part, Index row, Index word, float logit) { best(part, row).offer({logit / kLog2E, word}); });
  for (Index row = 0; row < rows; ++row) {
    Best all = best(0, row);
    for (Index i = 0; i < k; ++i) {
      all.offer({values.at<float>(row, i), words.at<Index>(row, i)});
      for (Index part = 1; part < threads; ++part) all.offer(best(part, row).heap[i]);
    }
    all.write(values, words, row, 0, __builtin_log1pf(totals[row]));
  }
}

// The estimated masses choose between the head and the tail's tiles. The word is then drawn from exact logits.
inline void sample_by_tiles(int threads, const Matrix& hidden, const Projection& projection, const Pack& pack,
                            const Matrix& uniform, const Matrix& values, const Matrix& words, float* totals) {
  const Index rows = hidden.rows;
  dense(hidden).topk(threads, hidden, head_of(projection, pack), values, words);
  Tail tail(threads, hidden, projection, pack.weight);
  float limits[kTailBlock];
  for (Index row = 0; row < rows; ++row)
    tail.anchor(row, words.at<Index>(row), values.at<float>(row)), limits[row] = kExactFrom;
  const Floats estimate(tail.tiles, rows, 2);
  tail.estimate(limits, pack.tolerance(), {estimate(0), estimate(1)}, totals, kNothing);

  double fractions[kTailBlock];
  Index in_head[kTailBlock], in_tail[kTailBlock], heads = 0, tails = 0;
  for (Index row = 0; row < rows; ++row) {
    fractions[row] = uniform.at<double>(row) * (1.0 + totals[row]);
    if (fractions[row] < 1) in_head[heads++] = row;
    if (fractions[row] >= 1) in_tail[tails++] = row;
  }
  const auto pick = [&](const Matrix& m) { return m.pick(in_head, heads); };
  dense(hidden).sample(threads, pick(hidden), head_of(projection, pack),
                       pick({(char*)fractions, DType::eight_bytes, rows, 1, 1}), pick(values), pick(words));
  const Index parts = smaller(threads, tails);
  parallel(threads, parts, [&](Index part) {
    for (Index i = part; i < tails; i += parts) {
      const Index row = in_tail[i];
      double fraction = (fractions[row] - 1) / totals[row];
      const Range tile =
          tail.words_of(locate(tail.tiles, fraction, [&](Index t) { return estimate(0).at<float>(t, row); }));
      float logits[kSpan] = {}, masses[kSpan];
      for (Index w = 0; w < tile.count; ++w) logits[w] = tail.exact(row, tile.first + w) / kLog2E;
      Row(masses, kSpan).fill([&](Index w) { return exp(load(logits + w)); });
      const Index w = locate(tile.count, fraction, [&](Index v) { return masses[v]; });
      words.at<Index>(row) = tile.first + w, values.at<float>(row) = logits[w];
    }
  });
  for (Index row = 0; row < rows; ++row) values.at<float>(row) -= __builtin_log1pf(totals[row]);
}

}  // namespace
}  // namespace aelfast
