// The expected embedding on tables that are sorted by their bias: an exact sweep of the head, joined to a TailSum.
#pragma once

#include "packed/tail_sum.h"

namespace aelfast {
namespace {

// What a forward pass over a block of rows leaves for the backward pass, laid out in their rows of the record.
struct Record {
  MassEstimate estimate;  // As probabilities, without the top word.
  Matrix pull;            // The tail's sum of p * (embedding - expected), without the top word.

  Record(const Matrix& floats, Index tiles)
      : estimate{{floats.data, DType::f32, tiles, floats.rows, floats.rows},
                 {floats.data + 4 * tiles * floats.rows, DType::f32, tiles, floats.rows, floats.rows}},
        pull{estimate.squares.address(tiles), DType::f32, floats.rows, floats.cols - 2 * tiles - 1,
             floats.cols - 2 * tiles - 1} {}
};

inline Tables head_of(const Tables& tables, const Pack& pack) {
  const Projection head = head_of(tables.projection, pack);
  return {head, tables.embedding.slice(0, head.weight.rows)};
}

// One block of rows. The error is held against the distance of `expected` from the embedding of each row's `origin`
// word. Without those it is the norm, less any large part that all words share, since a gradient has none of that.
// Returns whether `soft` is right.
inline bool embed_by_tiles(int threads, const Matrix& hidden, const Tables& tables, const Pack& pack, const Soft& soft,
                           const Matrix& floats, const Matrix& origin, ErrorController& controller) {
  const Record record(floats, pack.weight.centroids.rows);
  const Index rows = hidden.rows;
  const Matrix& embedding = tables.embedding;
  const Floats head_offsets(rows, embedding.cols);
  dense(hidden).soft_embed(threads, hidden, head_of(tables, pack), {soft.expected, head_offsets(), soft.top, soft.lse});

  Tail tail(threads, hidden, tables.projection, pack.weight);
  struct Best {
    float logit;
    Index word;
  };
  const Buffer<Best> best(rows, threads);
  Index head_top[kTailBlock], top[kTailBlock];
  float peak[kTailBlock], limits[kTailBlock], head_mass[kTailBlock];
  for (Index row = 0; row < rows; ++row) {
    tail.reference[row] = soft.lse.at<float>(row) * kLog2E, head_top[row] = soft.top.at<Index>(row);
    peak[row] = tail.exact(row, head_top[row]), limits[row] = __builtin_fminf(peak[row], kExactFrom);
    for (Index part = 0; part < threads; ++part) best(part)[row] = {peak[row], head_top[row]};
  }
  tail.estimate(limits, pack.tolerance() / 3, record.estimate, head_mass,
                [&](Index part, Index row, Index word, float logit) {
                  if (logit > best(part)[row].logit) best(part)[row] = {logit, word};
                });

  const auto from_origin = [&](Index row, auto value) {
    const Row centre = origin ? Row(embedding, origin.at<Index>(row)) : Row(pack.embedding.centroids, 0);
    Vec gaps = {}, squares = {};
    for (Index i = 0; i < embedding.cols; i += kLanes) {
      const Vec own = value(i), gap = own - centre.get(i);
      gaps += gap * gap, squares += own * own;
    }
    return origin ? sum(gaps) : __builtin_fminf(sum(gaps), sum(squares));
  };
  double known = 0;
  for (Index row = 0; row < rows; ++row) {
    if (head_mass[row] != head_mass[row]) return false;
    Best all = best(0)[row];
    for (Index part = 1; part < threads; ++part) all = best(part)[row].logit > all.logit ? best(part)[row] : all;
    // From here on, masses are probabilities.
    head_mass[row] = 1 / (1 + head_mass[row]);
    tail.reference[row] -= __builtin_log2f(head_mass[row]);
    top[row] = all.word, peak[row] = __builtin_exp2f(all.logit) * head_mass[row];
    known += from_origin(row, [&](Index i) { return Row(soft.expected, row).get(i) * head_mass[row]; });
  }
  parallel(threads, threads, [&](Index part) {
    const Range mine = share(tail.tiles, part, threads);
    for (Index tile = mine.first; tile < mine.end(); ++tile) {
      const Row masses(record.estimate.masses, tile), squares(record.estimate.squares, tile), unit(head_mass, rows);
      masses.fill([&](Index i) { return masses.get(i) * unit.get(i); });
      squares.fill([&](Index i) { return squares.get(i) * unit.get(i) * unit.get(i); });
    }
  });

  TailSum others(tail, record.estimate, top, embedding, pack.embedding, nullptr);
  return others.run(known, pack.tolerance(), controller, [&] {
    double size = 0;
    for (Index row = 0; row < rows; ++row) {
      const Row first(embedding, top[row]), in_head(embedding, head_top[row]), head(head_offsets(), row);
      const Row offset(soft.offset, row), expected(soft.expected, row), sum = others.sum(row);
      const float rest = others.total(row), mass = head_mass[row] + rest + (top[row] < tail.head ? 0 : peak[row]);
      offset.fill([&](Index i) {
        const Vec of_head = head.get(i) + (in_head.get(i) - first.get(i));
        return (head_mass[row] * of_head + (sum.get(i) - rest * first.get(i))) * (1 / mass);
      });
      expected.fill([&](Index i) { return first.get(i) + offset.get(i); });
      Row(record.pull, row).fill([&](Index i) { return (sum.get(i) - rest * expected.get(i)) * (1 / mass); });
      soft.top.at<Index>(row) = top[row];
      soft.lse.at<float>(row) = tail.reference[row] / kLog2E + __builtin_logf(mass);
      size += from_origin(row, [&](Index i) { return expected.get(i); });
    }
    return size;
  });
}

// One block of rows. `d_hidden` is float32. Returns whether it is right.
inline bool embed_by_tiles_backward(int threads, const Matrix& hidden, const Tables& tables, const Pack& pack,
                                    const Soft& soft, const Matrix& floats, const Matrix& grad, const Matrix& d_hidden,
                                    ErrorController& controller) {
  const Record record(floats, pack.weight.centroids.rows);
  const Index rows = hidden.rows;
  const Matrix& weight = tables.projection.weight;
  const float scale = tables.projection.scale;
  const Floats of_head(rows, weight.cols);
  dense(hidden).soft_embed_backward(threads, hidden, head_of(tables, pack), soft, grad, {of_head(), {}, {}}, {});

  Tail tail(threads, hidden, tables.projection, pack.weight);
  Index top[kTailBlock];
  float mean_product[kTailBlock];
  double known = 0;
  for (Index row = 0; row < rows; ++row) {
    const Row upstream(grad, row), head(of_head(), row);
    tail.reference[row] = soft.lse.at<float>(row) * kLog2E, top[row] = soft.top.at<Index>(row);
    mean_product[row] = dot(upstream, Row(soft.expected, row));
    if (top[row] >= tail.head)
      add(Row(weight, top[row]), head,
          -scale * __builtin_exp2f(tail.exact(row, top[row])) * dot(upstream, Row(soft.offset, row)));
    known += dot(head, head) / (scale * scale);
  }

  const Products products(threads, grad, tables.embedding, pack.embedding);
  const GradientProducts gradient = {products, mean_product};
  TailSum others(tail, record.estimate, top, weight, pack.weight, &gradient);
  return others.run(known, pack.gradient_tolerance(), controller, [&] {
    double size = 0;
    for (Index row = 0; row < rows; ++row) {
      // A row's logit gradients sum to zero. The top word makes up for where this pass and the forward one differ.
      const float missing = dot(Row(grad, row), Row(record.pull, row)) - others.total(row);
      const Row head(of_head(), row), first(weight, top[row]), sum = others.sum(row), to(d_hidden, row);
      to.fill([&](Index i) { return head.get(i) + scale * (sum.get(i) + missing * first.get(i)); });
      size += dot(to, to) / (scale * scale);
    }
    return size;
  });
}

}  // namespace
}  // namespace aelfast
