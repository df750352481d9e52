// The approximate embedding, forward and backward.
#pragma once

#include "sweeps/sums.h"

namespace aelfast {
namespace {

// At most kBlock rows.
template <class E>
void embed_block(const Vocabulary& vocabulary, const Matrix& hidden, const Tables& tables, const Soft& soft) {
  const Matrix& embedding = tables.embedding;
  const Logits<E> logits(vocabulary, vocabulary.parts, hidden, tables.projection);
  const Softmax softmax(vocabulary.parts, hidden.rows);
  const WordSum<E> others(vocabulary.parts, hidden.rows, embedding);  // Over all words but the top one.
  const auto demote = [&](Index part, Index row, Index word, float factor) {
    const Row sum = others.sum(part, row), former(embedding, larger(word, 0));
    sum.fill([&](Index i) { return (sum.get(i) + (word < 0 ? Vec{} : rounded<E>(former.get(i)))) * factor; });
  };

  parallel(vocabulary.threads, vocabulary.parts, [&](Index part) {
    Prefetcher prefetcher;
    float maxima[kGroup];
    others.start(part);
    vocabulary.for_tiles(part, [&](const Tile& tile) {
      const Left table = logits.open(part, tile);
      for (Index group = 0; group < logits.groups(); ++group) {
        const Scores scores = logits(part, tile, table, group, prefetcher);
        scores.maxima(maxima);
        softmax.absorb(part, tile, group * kGroup, scores, maxima,
                       [&](Index row, Index word, float shrink) { demote(part, row, word, shrink); });
        prefetcher.want(tile.coming(embedding, group, logits.groups()));
        others.add(part, tile, group, scores, prefetcher);
      }
    });
  });

  for_rows(vocabulary.threads, hidden.rows, [&](Index row) {
    const Peak peak =
        softmax.merged(row, [&](Index part, Index word, float factor) { demote(part, row, word, factor); });
    const Row sum = others.sum(0, row), best(embedding, peak.top);
    others.write(row, sum);
    const float unit = 1 / (1 + peak.rest);
    Row(soft.expected, row).fill([&](Index i) { return (sum.get(i) + rounded<E>(best.get(i))) * unit; });
    Row(soft.offset, row).fill([&](Index i) { return (sum.get(i) - peak.rest * rounded<E>(best.get(i))) * unit; });
    soft.top.at<Index>(row) = peak.top;
    soft.lse.at<float>(row) = peak.lse();
  });
}

inline Soft slice(const Soft& soft, Range rows) {
  const auto of = rows_in(rows);
  return {of(soft.expected), of(soft.offset), of(soft.top), of(soft.lse)};
}

inline Tables slice(const Tables& tables, Range rows) {
  return {tables.projection.for_rows(rows_in(rows)), tables.embedding};
}

template <class E>
void soft_embed(int threads, Matrix hidden, Tables tables, Soft soft) {
  const Vocabulary vocabulary(threads, tables.embedding.rows);
  for_blocks(hidden.rows, kBlock, [&](Range block) {
    embed_block<E>(vocabulary, hidden.slice(block.first, block.count), slice(tables, block), slice(soft, block));
  });
}

template <class E>
void embed_block_backward(int threads, const Matrix& hidden, const Tables& tables, const Soft& soft, const Matrix& grad,
                          const Gradients& to, const Matrix& d_embedding) {
  const Vocabulary vocabulary(threads, tables.embedding.rows);
  const Index rows = hidden.rows;
  const float scale = tables.projection.scale;
  const bool to_logits = to.hidden || to.weight || to.bias;
  const Logits<E> logits(vocabulary, vocabulary.parts, hidden, tables.projection);
  const Logits<E> gains(vocabulary, vocabulary.parts, grad, {tables.embedding, {}, 1});
  const ProjectionGradients<E> projection(vocabulary, hidden, tables.projection.weight, to, false);
  const RowSum<E> embedding(vocabulary, grad, d_embedding, false);

  const Buffer<float> per_row(round_up(rows, kGroup), 3);
  float *const lse = per_row(0), *const mean_gain = per_row(1), *const top_gain = per_row(2);
  for (Index row = rows; row < round_up(rows, kGroup); ++row) lse[row] = kInfinity, mean_gain[row] = 0;
  for_rows(threads, rows, [&](Index row) {
    lse[row] = soft.lse.at<float>(row);
    mean_gain[row] = dot(Row(grad, row), Row(soft.expected, row));
    top_gain[row] = -dot(Row(grad, row), Row(soft.offset, row));
  });

  parallel(threads, vocabulary.parts, [&](Index part) {
    Prefetcher prefetcher;
    projection.start(part);
    vocabulary.for_tiles(part, [&](const Tile& tile) {
      const Left weights = logits.open(part, tile), embeddings = to_logits ? gains.open(part, tile) : Left{};
      for (Index group = 0, first = 0; first < rows; ++group, first += kGroup) {
        const Scores p = logits(part, tile, weights, group, prefetcher);
        const Lanes shift = load<Lanes>(lse + first), mean = load<Lanes>(mean_gain + first);
        p.each([=](Index w, Index row, int v) { p.set(w, row, exp(p.get(w, row) - shift.v[v])); });
        embedding.add(part, tile, group, p, prefetcher);
        if (!to_logits) continue;

        const Scores d = gains(part, tile, embeddings, group, prefetcher);
        d.each([=](Index w, Index row, int v) { d.set(w, row, (d.get(w, row) - mean.v[v]) * p.get(w, row) * scale); });
        for (Index row = 0; row < p.rows; ++row)
          if (const Index top = soft.top.at<Index>(first + row); tile.has(top))
            d.at(top - tile.words.first, row) = top_gain[first + row] * p.at(top - tile.words.first, row) * scale;
        logits.transform.chain(part, d);
        projection.add(part, tile, group, d, prefetcher);
      }
    });
  });
  projection.finish();
}

// A table's gradient is written once, so it takes all the rows together.
template <class E>
void soft_embed_backward(int threads, Matrix hidden, Tables tables, Soft soft, Matrix grad, Gradients to,
                         Matrix d_embedding) {
  if (to.weight || to.bias || d_embedding)
    return embed_block_backward<E>(threads, hidden, tables, soft, grad, to, d_embedding);
  for_blocks(hidden.rows, kBlock, [&](Range block) {
    const auto of = rows_in(block);
    embed_block_backward<E>(threads, of(hidden), slice(tables, block), slice(soft, block), of(grad),
                            {of(to.hidden), {}, {}}, {});
  });
}

}  // namespace
}  // namespace aelfast
