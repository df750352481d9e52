// Choosing words from a packed vocabulary. Every word that is chosen has its exact logit, and a row's result does
// not depend on the others.
#pragma once

#include "choose.h"
#include "tail.h"

namespace aelfast {
namespace {

// Of a row's total mass. Stock bfloat16 rounds most log-probabilities by more.
constexpr float kTotalBudget = 0.003f;

// Calls fast(block, totals), which leaves NaN in the totals of rows that it could not do, and then slow(those rows).
template <class F, class G>
Paths fast_or_slow(Index rows, F fast, G slow) {
  const Buffer<Index> left(rows);
  Index count = 0;
  for_blocks(rows, kTailBlock, [&](Range block) {
    float totals[kTailBlock];
    fast(block, totals);
    for (Index row = 0; row < block.count; ++row)
      if (totals[row] != totals[row]) left()[count++] = block.first + row;
  });
  if (count) slow([&](const Matrix& m) { return m.pick(left(), count); });
  return {rows - count, count};
}

// For k up to kHead.
inline Paths packed_topk(int threads, Matrix hidden, Projection projection, Coarse weight, Matrix log_probs,
                         Matrix ids) {
  const Index k = ids.cols;
  const auto fast = [&](Range block, float* totals) {
    const auto of = [&](const Matrix& m) { return m.slice(block.first, block.count); };
    const Matrix values = of(log_probs), words = of(ids);
    topk<BF16>(threads, of(hidden), head_of(projection), values, words);
    Tail tail(threads, of(hidden), projection, weight);
    const Buffer<Candidate> heaps(block.count * k, threads);
    const auto best = [&](Index part, Index row) { return Best{heaps(part) + row * k, k}; };
    float limits[kTailBlock];
    for (Index row = 0; row < block.count; ++row) {
      tail.anchor(row, words.at<Index>(row), values.at<float>(row));
      limits[row] = __builtin_fminf(kExactFrom, values.at<float>(row, k - 1) * kLog2E);
      for (Index part = 0; part < threads; ++part) best(part, row).start();
    }
    const Floats survey(tail.tiles, block.count, 2);
    tail.survey(limits, kTotalBudget, {survey(0), survey(1)}, totals,
                [&](Index part, Index row, Index word, float logit) { best(part, row).offer({logit / kLog2E, word}); });
    for (Index row = 0; row < block.count; ++row) {
      Best all = best(0, row);
      for (Index i = 0; i < k; ++i) {
        all.offer({values.at<float>(row, i), words.at<Index>(row, i)});
        for (Index part = 1; part < threads; ++part) all.offer(best(part, row).heap[i]);
      }
      all.write(values, words, row, 0, __builtin_log1pf(totals[row]));
    }
  };
  return fast_or_slow(hidden.rows, fast,
                      [&](auto of) { topk<BF16>(threads, of(hidden), projection, of(log_probs), of(ids)); });
}

// The survey's masses choose between the head and the tail's tiles. The word is then drawn from exact logits.
inline Paths packed_sample(int threads, Matrix hidden, Projection projection, Coarse weight, Matrix uniform,
                           Matrix log_probs, Matrix ids) {
  const auto fast = [&](Range block, float* totals) {
    const auto of = [&](const Matrix& m) { return m.slice(block.first, block.count); };
    const Matrix values = of(log_probs), words = of(ids);
    topk<BF16>(threads, of(hidden), head_of(projection), values, words);
    Tail tail(threads, of(hidden), projection, weight);
    float limits[kTailBlock];
    for (Index row = 0; row < block.count; ++row)
      tail.anchor(row, words.at<Index>(row), values.at<float>(row)), limits[row] = kExactFrom;
    const Floats survey(tail.tiles, block.count, 2);
    tail.survey(limits, kTotalBudget, {survey(0), survey(1)}, totals, kNothing);

    double fractions[kTailBlock];
    Index in_head[kTailBlock], in_tail[kTailBlock], heads = 0, tails = 0;
    for (Index row = 0; row < block.count; ++row) {
      fractions[row] = of(uniform).at<double>(row) * (1.0 + totals[row]);
      if (fractions[row] < 1) in_head[heads++] = row;
      if (fractions[row] >= 1) in_tail[tails++] = row;
    }
    const auto pick = [&](const Matrix& m) { return m.pick(in_head, heads); };
    sample<BF16>(threads, pick(of(hidden)), head_of(projection),
                 pick({(char*)fractions, DType::eight_bytes, block.count, 1, 1}), pick(values), pick(words));
    const Index parts = smaller(threads, tails);
    parallel(threads, parts, [&](Index part) {
      for (Index i = part; i < tails; i += parts) {
        const Index row = in_tail[i];
        double fraction = (fractions[row] - 1) / totals[row];
        const Range tile =
            tail.words_of(locate(tail.tiles, fraction, [&](Index t) { return survey(0).at<float>(t, row); }));
        float logits[kSpan] = {}, masses[kSpan];
        for (Index w = 0; w < tile.count; ++w) logits[w] = tail.exact(row, tile.first + w) / kLog2E;
        Row(masses, kSpan).fill([&](Index w) { return exp(load(logits + w)); });
        const Index w = locate(tile.count, fraction, [&](Index v) { return masses[v]; });
        words.at<Index>(row) = tile.first + w, values.at<float>(row) = logits[w];
      }
    });
    for (Index row = 0; row < block.count; ++row) values.at<float>(row) -= __builtin_log1pf(totals[row]);
  };
  return fast_or_slow(hidden.rows, fast, [&](auto of) {
    sample<BF16>(threads, of(hidden), projection, of(uniform), of(log_probs), of(ids));
  });
}

}  // namespace
}  // namespace aelfast
