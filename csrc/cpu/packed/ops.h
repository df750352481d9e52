// The ops on packed tables. A block of rows takes the pack's method, by tiles or by importance sampling, and whatever
// that cannot give within the tolerance is swept densely.
#pragma once

#include "packed/importance_choice.h"
#include "packed/importance_embed.h"
#include "packed/tail_choice.h"
#include "packed/tail_embed.h"
#include "sweeps/few_rows.h"
#include "sweeps/soft_embed.h"

namespace aelfast {
namespace {

class SoftScratch {
 public:
  SoftScratch(Index rows, Index width) : rows_(rows), sums_(rows, width, 2), top_(rows), lse_(rows) {}

  Soft operator()() const {
    return {
        sums_(0), sums_(1), {(char*)top_(), DType::eight_bytes, rows_, 1, 1}, {(char*)lse_(), DType::f32, rows_, 1, 1}};
  }

 private:
  const Index rows_;
  const Floats sums_;
  const Buffer<Index> top_;
  const Buffer<float> lse_;
};

// The expected embedding, over the blocks of one call or the steps of one rollout. The last float of a block's
// `record` says whether its forward pass took the 8-bit path.
class PackedSweeps {
 public:
  PackedSweeps(int threads, const Tables& tables, const Pack& pack, Index rows)
      : threads_(threads), tables_(tables), pack_(pack), controller_(rows) {}

  Paths paths;

  // With `origin`, the error is held against the distance of the result from that word's embedding in each row.
  void forward(const Matrix& hidden, const Soft& soft, const Matrix& record, const Matrix& origin = {}) {
    for_blocks(hidden.rows, kTailBlock, [&](Range block) {
      const Matrix x = hidden.slice(block.first, block.count), floats = record.slice(block.first, block.count);
      const Matrix from = origin.slice(block.first, block.count);
      const Soft to = slice(soft, block);
      const bool done = attempt(true, block.count, [&] {
        return pack_.priorities ? embed_by_importance(threads_, x, tables_, pack_, to, floats, from)
                                : embed_by_tiles(threads_, x, tables_, pack_, to, floats, from, controller_);
      });
      took_int8(floats) = done;
      if (!done) dense(x).soft_embed(threads_, x, tables_, to);
    });
  }

  // `d_hidden` is float32.
  void backward(const Matrix& hidden, const Soft& soft, const Matrix& record, const Matrix& grad,
                const Matrix& d_hidden) {
    for_blocks(hidden.rows, kTailBlock, [&](Range block) {
      const auto of = [&](const Matrix& m) { return m.slice(block.first, block.count); };
      const Matrix x = of(hidden), floats = of(record);
      const Soft saved = slice(soft, block);
      const bool done = attempt(took_int8(floats), block.count, [&] {
        return pack_.priorities
                   ? embed_by_importance_backward(threads_, x, tables_, pack_, saved, floats, of(grad), of(d_hidden))
                   : embed_by_tiles_backward(threads_, x, tables_, pack_, saved, floats, of(grad), of(d_hidden),
                                             controller_);
      });
      if (done) return;
      // A gradient that was too fine for the 8-bit path may also be too fine for that path's forward results. The
      // kernel for a few rows forms those again as it goes.
      if (took_int8(floats) && block.count <= kFewRows)
        return dense(x).few_soft_embed_backward(threads_, x, tables_, saved, of(grad), {of(d_hidden), {}, {}}, {});
      const SoftScratch exact(block.count, grad.cols);
      if (took_int8(floats)) dense(x).soft_embed(threads_, x, tables_, exact());
      dense(x).soft_embed_backward(threads_, x, tables_, took_int8(floats) ? exact() : saved, of(grad),
                                   {of(d_hidden), {}, {}}, {});
    });
  }

 private:
  static float& took_int8(const Matrix& floats) { return floats.at<float>(floats.rows - 1, floats.cols - 1); }

  // After two failures in a row, the tables are taken not to suit the rest of the call.
  template <class F>
  bool attempt(bool possible, Index rows, F work) {
    bool done = false;
    if (possible && failures_ < 2) done = work(), failures_ = done ? 0 : failures_ + 1;
    paths.count(done, rows);
    return done;
  }

  const int threads_;
  const Tables tables_;
  const Pack pack_;
  ErrorController controller_;
  int failures_ = 0;
};

inline Paths packed_embed(int threads, Matrix hidden, Tables tables, Pack pack, Soft soft, Matrix record) {
  PackedSweeps sweeps(threads, tables, pack, hidden.rows);
  sweeps.forward(hidden, soft, record);
  return sweeps.paths;
}

inline Paths packed_embed_backward(int threads, Matrix hidden, Tables tables, Pack pack, Soft soft, Matrix record,
                                   Matrix grad, Matrix d_hidden) {
  PackedSweeps sweeps(threads, tables, pack, hidden.rows);
  sweeps.backward(hidden, soft, record, grad, d_hidden);
  return sweeps.paths;
}

// The loss's gradient is the expected row of the weight, less the target's. `d_hidden` is float32.
inline Paths packed_loss(int threads, Matrix hidden, Projection projection, Pack pack, Index record_size, Matrix target,
                         Matrix loss, Matrix d_hidden) {
  pack.embedding = pack.weight;
  PackedSweeps sweeps(threads, {projection, projection.weight}, pack, hidden.rows);
  const Buffer<float> record(smaller(kTailBlock, hidden.rows) * record_size);
  const SoftScratch scratch(kTailBlock, hidden.cols);
  const Soft soft = scratch();
  for_blocks(hidden.rows, kTailBlock, [&](Range block) {
    const Matrix x = hidden.slice(block.first, block.count), wanted = target.slice(block.first, block.count);
    sweeps.forward(x, soft, {(char*)record(), DType::f32, block.count, record_size, record_size}, wanted);
    for (Index row = 0; row < block.count; ++row) {
      const Index word = wanted.at<Index>(row);
      const Row offset(soft.offset, row), top(projection.weight, soft.top.at<Index>(row)), own(projection.weight, word);
      Row(d_hidden, block.first + row).fill([&](Index i) { return offset.get(i) + (top.get(i) - own.get(i)); });
      loss.at<float>(block.first + row) =
          soft.lse.at<float>(row) - (exact_product(Row(x, row), own) + bias_of(projection, word));
    }
  });
  return sweeps.paths;
}

// Calls fast(of, totals) for each block, where of(m) is its rows of m, and then slow(of) for those left with NaN.
template <class F, class G>
Paths fast_or_slow(Index rows, F fast, G slow) {
  const Buffer<Index> left(rows);
  Index count = 0;
  for_blocks(rows, kTailBlock, [&](Range block) {
    float totals[kTailBlock];
    fast([&](const Matrix& m) { return m.slice(block.first, block.count); }, totals);
    for (Index row = 0; row < block.count; ++row)
      if (totals[row] != totals[row]) left()[count++] = block.first + row;
  });
  if (count) slow([&](const Matrix& m) { return m.pick(left(), count); });
  return {rows - count, count};
}

inline Paths packed_topk(int threads, Matrix hidden, Projection projection, Pack pack, Matrix log_probs, Matrix ids) {
  const auto method = pack.priorities ? topk_by_importance : topk_by_tiles;
  return fast_or_slow(
      hidden.rows,
      [&](auto of, float* totals) { method(threads, of(hidden), projection, pack, of(log_probs), of(ids), totals); },
      [&](auto of) { dense(hidden).topk(threads, of(hidden), projection, of(log_probs), of(ids)); });
}

inline Paths packed_sample(int threads, Matrix hidden, Projection projection, Pack pack, Matrix uniform,
                           Matrix log_probs, Matrix ids) {
  const auto method = pack.priorities ? sample_by_importance : sample_by_tiles;
  return fast_or_slow(
      hidden.rows,
      [&](auto of, float* totals) {
        method(threads, of(hidden), projection, pack, of(uniform), of(log_probs), of(ids), totals);
      },
      [&](auto of) { dense(hidden).sample(threads, of(hidden), projection, of(uniform), of(log_probs), of(ids)); });
}

}  // namespace
}  // namespace aelfast
