// A rollout's sweeps over packed tables: split.h's shortcut, held to a budget of error.
//
// The sweep sums the light entries exactly over a few random projections of the tables, which measures the error
// that the tiles' means leave in the expected embedding and in its Jacobian. Over budget, a group is swept again
// with a lower threshold, and in the end densely. Without a digest every sweep is dense.
#pragma once

#include "split.h"

namespace aelfast {
namespace {

// Relative errors. A rollout in stock bfloat16 errs by at least 0.23% in its outputs and 0.55% in its gradients.
// These, added in quadrature to the dense sweep's own error, stay under twice that.
constexpr float kExpectedBudget = 0.003f, kJacobianBudget = 0.007f, kGradientBudget = 0.009f;

inline float squared_norm(const Row& row) { return dot(row, row); }

inline Vocabulary dealt_vocabulary(int threads, const Tables& tables) {
  Vocabulary vocabulary(threads, tables.embedding.rows);
  vocabulary.dealt = true;  // The dense tiles are the first ones.
  return vocabulary;
}

// Calls work(part, rows) on all threads, for products of a group of rows with the tiles' means.
template <class F>
void for_row_shares(int threads, Index rows, F work) {
  const Index parts = smaller(threads, chunks(rows, 8));
  parallel(threads, parts, [&](Index part) { work(part, share(rows, part, parts)); });
}

template <class E>
class PackedForward {
 public:
  PackedForward(int threads, const Tables& tables, const Digest& digest)
      : vocabulary_(dealt_vocabulary(threads, tables)),
        tables_(tables),
        digest_(digest),
        means_(threads, digest.embedding_means, Sum::down),
        masses_(kGroup, means_.depth * E::kPack),
        sums_(kGroup, means_.cols),
        scratch_(left_size<E>(kGroup, means_.depth * E::kPack), threads),
        threshold_(digest.record ? 1e-5f : 0) {}

  // `bytes` has a row of the record for each of `hidden`'s, and maybe more.
  void operator()(const Matrix& hidden, const Soft& soft, const Matrix& bytes) {
    if (!bytes) return soft_embed<E>(vocabulary_.threads, hidden, tables_, soft);
    Index dense_from = hidden.rows;
    for_blocks(hidden.rows, kGroup, [&](Range rows) {
      const Record record(bytes.slice(rows.first, rows.count), vocabulary_.tiles);
      record.in_use = false;
      while (threshold_ && !record.in_use) attempt(hidden.slice(rows.first, rows.count), slice(soft, rows), record);
      if (!record.in_use) dense_from = smaller(dense_from, rows.first);
    });
    const Range rest = {dense_from, hidden.rows - dense_from};
    soft_embed<E>(vocabulary_.threads, hidden.slice(rest.first, rest.count), tables_, slice(soft, rest));
  }

 private:
  // Sweeps, and moves the threshold towards the highest that would have kept the budget: to 0 if none pays.
  void attempt(const Matrix& hidden, const Soft& soft, const Record& record) {
    const Splitter<E> splitter(vocabulary_, tables_, digest_, record, threshold_);
    embed_block<E>(vocabulary_, hidden, tables_, soft, splitter);
    add_light(soft, record);
    const float used = share_of_budget(hidden, soft, record, splitter);
    record.in_use = used <= 1;
    // The errors grow as about the threshold's 0.75th power.
    const float step = __builtin_powf(0.85f / used, 1.33f);
    threshold_ *= step > 2 ? 2 : step > 1.0f / 64 ? step : 1.0f / 64;
    threshold_ = threshold_ > 1e-2f ? 1e-2f : threshold_;

    Index cost = 0;  // In words of a dense tile.
    for (Index tile = 0; tile < vocabulary_.tiles; ++tile) {
      if (record.heads[tile].first_entry < 0) cost += kTile * hidden.rows;
      for (Index row = 0; row < hidden.rows; ++row) cost += record.of(tile)[row].entries * splitter.kDenseFrom;
    }
    if ((step < 1.2f && cost > 0.8 * vocabulary_.words * hidden.rows) || threshold_ < 1e-14f) threshold_ = 0;
  }

  void add_light(const Soft& soft, const Record& record) const {
    for_row_shares(vocabulary_.threads, record.rows, [&](Index part, Range rows) {
      const Matrix masses = masses_().slice(rows.first, rows.count).columns(0, vocabulary_.tiles);
      const Matrix sums = sums_().slice(rows.first, rows.count);
      for (Index tile = 0; tile < vocabulary_.tiles; ++tile)
        for (Index r = 0; r < rows.count; ++r) masses.at<float>(r, tile) = record.of(tile)[rows.first + r].light;
      matmul<E>(masses, means_, into(sums), scratch_(part));
      for (Index r = 0; r < rows.count; ++r) {
        add(Row(sums, r), Row(soft.expected, rows.first + r));
        add(Row(sums, r), Row(soft.offset, rows.first + r));
      }
    });
  }

  // Also fills in the record's remainders.
  float share_of_budget(const Matrix& hidden, const Soft& soft, const Record& record,
                        const Splitter<E>& splitter) const {
    const float weight_energy = Row(digest_.energy, vocabulary_.tiles).get(0)[0], scale = tables_.projection.scale;
    const Row centre(digest_.centre, 0);
    double errors[2] = {}, sizes[2] = {};  // Squared, of the expected embeddings and of their Jacobians.
    for (Index row = 0; row < hidden.rows; ++row) {
      const Row state(hidden, row), expected(soft.expected, row), sketch = splitter.sketch(row);
      const float length = squared_norm(state), tilt = length > 1e-12f ? splitter.tilt(row) / length : 0;
      float of_weight = 0, off_centre = 0;
      for (Index j = 0; j < kProbes; ++j) {
        const float left = ((const float*)sketch.data)[j] - tilt / scale * dot(Row(digest_.probes, j), state);
        of_weight += left * left;
      }
      for (Index i = 0; i < expected.size; i += kLanes) {
        const Vec gap = expected.get(i) - centre.get(i);
        off_centre += sum(gap * gap);
      }
      // The Jacobian is E[w e^T] - E[w] E[e]^T, so each of the three sums' errors enters it.
      const float of_embedding = squared_norm(sketch.part(kProbes, kProbes));
      const float at_top = splitter.top(row) * splitter.top(row) * weight_energy;
      const float jacobian =
          squared_norm(sketch.part(2 * kProbes, kProbes)) + of_weight * off_centre + of_embedding * at_top;
      record.remainders[row] = {tilt, jacobian};
      if (const float lse = soft.lse.at<float>(row); lse != lse) continue;
      errors[0] += of_embedding, sizes[0] += squared_norm(expected);
      errors[1] += jacobian, sizes[1] += splitter.energy(row) + at_top * squared_norm(Row(soft.offset, row));
    }
    const float of_expected = errors[0] == 0 ? 0 : __builtin_sqrt(errors[0] / sizes[0]) / kExpectedBudget;
    const float of_jacobian = errors[1] == 0 ? 0 : __builtin_sqrt(errors[1] / sizes[1]) / kJacobianBudget;
    return of_expected > of_jacobian || of_expected != of_expected ? of_expected : of_jacobian;
  }

  const Vocabulary vocabulary_;
  const Tables tables_;
  const Digest digest_;
  const Panels<E> means_;
  const Floats masses_, sums_;
  const Buffer<float> scratch_;
  float threshold_;
};

template <class E>
class PackedBackward {
 public:
  PackedBackward(int threads, const Tables& tables, const Digest& digest)
      : vocabulary_(dealt_vocabulary(threads, tables)),
        tables_(tables),
        digest_(digest),
        embedding_means_(threads, digest.embedding_means, Sum::across),
        weight_means_(threads, digest.weight_means, Sum::down),
        gains_(kGroup, embedding_means_.cols),
        scratch_(left_size<E>(kGroup, larger(embedding_means_.cols, tables.embedding.cols)), threads) {}

  // `d_hidden` is float32 with padded rows.
  void operator()(const Matrix& hidden, const Soft& soft, const Matrix& grad, const Matrix& d_hidden,
                  const Matrix& bytes) const {
    const auto of = [](const Matrix& m, Range rows) { return m.slice(rows.first, rows.count); };
    const auto dense = [&](Range rows) {
      if (rows.count)
        soft_embed_backward<E>(vocabulary_.threads, of(hidden, rows), tables_, slice(soft, rows), of(grad, rows),
                               {of(d_hidden, rows), {}, {}}, {});
    };
    Index dense_from = bytes ? hidden.rows : 0;
    for_blocks(dense_from, kGroup, [&](Range rows) {
      const Record record(of(bytes, rows), vocabulary_.tiles);
      if (!record.in_use) {
        dense_from = smaller(dense_from, rows.first);
      } else if (!replay(of(hidden, rows), slice(soft, rows), of(grad, rows), of(d_hidden, rows), record)) {
        dense(rows);
      }
    });
    dense({dense_from, hidden.rows - dense_from});
  }

 private:
  // Returns whether the error is within budget for the gradient as it turned out.
  bool replay(const Matrix& hidden, const Soft& soft, const Matrix& grad, const Matrix& d_hidden,
              const Record& record) const {
    const float scale = tables_.projection.scale;
    embed_backward<E>(vocabulary_, hidden, tables_, soft, grad, {d_hidden, {}, {}}, {},
                      Replayer<E>(tables_, record, grad));
    for_row_shares(vocabulary_.threads, record.rows, [&](Index part, Range rows) {
      const Matrix gains = gains_().slice(rows.first, rows.count);
      matmul<E>(grad.slice(rows.first, rows.count), embedding_means_, into(gains), scratch_(part));
      for (Index r = 0, row = rows.first; r < rows.count; ++r, ++row) {
        const float mean = dot(Row(grad, row), Row(soft.expected, row));
        for (Index tile = 0; tile < vocabulary_.tiles; ++tile)
          gains.at<float>(r, tile) = (gains.at<float>(r, tile) - mean) * record.of(tile)[row].light * scale;
        const float at_centre = dot(Row(digest_.centre, 0), Row(grad, row)) - mean;
        add(Row(hidden, row), Row(d_hidden, row), record.remainders[row].tilt * at_centre);
      }
      matmul<E>(gains, weight_means_, into(d_hidden.slice(rows.first, rows.count), true), scratch_(part));
    });

    double error = 0, size = 0;
    for (Index row = 0; row < record.rows; ++row)
      if (const float found = squared_norm(Row(d_hidden, row)); found == found)
        size += found, error += record.remainders[row].jacobian * squared_norm(Row(grad, row)) / grad.cols;
    return error * scale * scale <= kGradientBudget * kGradientBudget * size;
  }

  const Vocabulary vocabulary_;
  const Tables tables_;
  const Digest digest_;
  const Panels<E> embedding_means_, weight_means_;
  const Floats gains_;
  const Buffer<float> scratch_;
};

}  // namespace
}  // namespace aelfast
