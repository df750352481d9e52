// The expected embedding and the loss on packed tables: an exact sweep of the head, joined to a TailSum. Whatever
// the tail cannot give within its budget is swept densely.
#pragma once

#include "soft_embed.h"
#include "tail_sum.h"

namespace aelfast {
namespace {

// Relative errors. Stock bfloat16 errs by at least 0.23% in an expected embedding or a loss's gradient, and by 0.55%
// in a rollout's gradients. These, added in quadrature to the dense sweep's own error, stay under twice that.
constexpr float kExpectedBudget = 0.003f, kGradientBudget = 0.007f, kMassBudget = 0.001f;

// What a forward pass over a block of rows leaves for the backward pass, laid out in their rows of the record.
struct Record {
  Survey survey;  // As probabilities, without the top word.
  Matrix pull;    // The tail's sum of p * (embedding - expected), without the top word.
  float& in_use;

  Record(const Matrix& floats, Index tiles)
      : survey{{floats.data, DType::f32, tiles, floats.rows, floats.rows},
               {floats.data + 4 * tiles * floats.rows, DType::f32, tiles, floats.rows, floats.rows}},
        pull{survey.squares.address(tiles), DType::f32, floats.rows, floats.cols - 2 * tiles - 1,
             floats.cols - 2 * tiles - 1},
        in_use(*(float*)pull.address(floats.rows)) {}
};

inline Tables head_of(const Tables& tables) { return {head_of(tables.projection), tables.embedding.slice(0, kHead)}; }

// One block of rows. The error is held against the distance of `expected` from the embedding of each row's `origin`
// word, if there are any. Returns whether `soft` is right.
inline bool embed_packed(int threads, const Matrix& hidden, const Tables& tables, const Pack& pack, const Soft& soft,
                         const Record& record, const Matrix& origin, Caution& caution) {
  if (caution.given_up()) return false;
  const Index rows = hidden.rows;
  const Matrix& embedding = tables.embedding;
  const Floats head_offsets(rows, embedding.cols);
  soft_embed<BF16>(threads, hidden, head_of(tables), {soft.expected, head_offsets(), soft.top, soft.lse});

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
  tail.survey(limits, kMassBudget, record.survey, head_mass, [&](Index part, Index row, Index word, float logit) {
    if (logit > best(part)[row].logit) best(part)[row] = {logit, word};
  });

  const auto from_origin = [&](Index row, auto value) {
    Vec squares = {};
    for (Index i = 0; i < embedding.cols; i += kLanes) {
      const Vec gap = value(i) - (origin ? Row(embedding, origin.at<Index>(row)).get(i) : Vec{});
      squares += gap * gap;
    }
    return sum(squares);
  };
  double known = 0;
  for (Index row = 0; row < rows; ++row) {
    if (head_mass[row] != head_mass[row]) return ++caution.failures, false;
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
      const Row masses(record.survey.masses, tile), squares(record.survey.squares, tile), unit(head_mass, rows);
      masses.fill([&](Index i) { return masses.get(i) * unit.get(i); });
      squares.fill([&](Index i) { return squares.get(i) * unit.get(i) * unit.get(i); });
    }
  });

  TailSum others(tail, record.survey, top, embedding, pack.embedding, nullptr);
  return others.run(known, kExpectedBudget, caution, [&] {
    double size = 0;
    for (Index row = 0; row < rows; ++row) {
      const Row first(embedding, top[row]), in_head(embedding, head_top[row]), head(head_offsets(), row);
      const Row offset(soft.offset, row), expected(soft.expected, row), sum = others.sum(row);
      const float rest = others.total(row), mass = head_mass[row] + rest + (top[row] < kHead ? 0 : peak[row]);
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
inline bool embed_packed_backward(int threads, const Matrix& hidden, const Tables& tables, const Pack& pack,
                                  const Soft& soft, const Record& record, const Matrix& grad, const Matrix& d_hidden,
                                  Caution& caution) {
  if (!record.in_use || caution.given_up()) return false;
  const Index rows = hidden.rows;
  const Matrix& weight = tables.projection.weight;
  const float scale = tables.projection.scale;
  const Floats of_head(rows, weight.cols);
  soft_embed_backward<BF16>(threads, hidden, head_of(tables), soft, grad, {of_head(), {}, {}}, {});

  Tail tail(threads, hidden, tables.projection, pack.weight);
  Index top[kTailBlock];
  float mean_gain[kTailBlock];
  double known = 0;
  for (Index row = 0; row < rows; ++row) {
    const Row upstream(grad, row), head(of_head(), row);
    tail.reference[row] = soft.lse.at<float>(row) * kLog2E, top[row] = soft.top.at<Index>(row);
    mean_gain[row] = dot(upstream, Row(soft.expected, row));
    if (top[row] >= kHead)
      add(Row(weight, top[row]), head,
          -scale * __builtin_exp2f(tail.exact(row, top[row])) * dot(upstream, Row(soft.offset, row)));
    known += dot(head, head) / (scale * scale);
  }

  const Products products(threads, grad, tables.embedding, pack.embedding);
  const Gains gains = {products, mean_gain};
  TailSum others(tail, record.survey, top, weight, pack.weight, &gains);
  return others.run(known, kGradientBudget, caution, [&] {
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

// The loss's gradient is the expected row of the weight, less the target's. `d_hidden` is float32.
inline Paths packed_loss(int threads, Matrix hidden, Projection projection, Coarse weight, Matrix target, Matrix loss,
                         Matrix d_hidden) {
  const Tables tables = {projection, projection.weight};
  const Index floats = 2 * weight.means.rows + hidden.cols + 1;
  const Buffer<float> space(kTailBlock * floats), lse(kTailBlock);
  const Buffer<Index> top(kTailBlock);
  const Floats expected(kTailBlock, hidden.cols);
  Caution caution(hidden.rows);
  Paths paths;
  for_blocks(hidden.rows, kTailBlock, [&](Range block) {
    const Matrix x = hidden.slice(block.first, block.count), wanted = target.slice(block.first, block.count);
    const Soft soft = {expected(),
                       d_hidden.slice(block.first, block.count),
                       {(char*)top(), DType::eight_bytes, block.count, 1, 1},
                       {(char*)lse(), DType::f32, block.count, 1, 1}};
    const Record record({(char*)space(), DType::f32, block.count, floats, floats}, weight.means.rows);
    const bool done = embed_packed(threads, x, tables, {weight, weight}, soft, record, wanted, caution);
    paths.count(done, block.count);
    if (!done) soft_embed<BF16>(threads, x, tables, soft);
    for (Index row = 0; row < block.count; ++row) {
      const Index word = wanted.at<Index>(row);
      const Row gradient(soft.offset, row), first(projection.weight, top()[row]), own(projection.weight, word);
      gradient.fill([&](Index i) { return gradient.get(i) + (first.get(i) - own.get(i)); });
      loss.at<float>(block.first + row) = lse()[row] - (dot(Row(x, row), own) + bias_of(projection, word));
    }
  });
  return paths;
}

}  // namespace
}  // namespace aelfast
