// The two ways to multiply a sweep's scores onwards: summed over words, or summed over rows.
#pragma once

#include "sweeps/sweep.h"

namespace aelfast {
namespace {

// A table's row as the matmul sees it, so that a word's separate term agrees with the others'.
template <class E>
AELFAST_INLINE Vec rounded(Vec value) {
  return E::kDType == DType::bf16 ? from_bf16(to_bf16(value)) : value;
}

// scores.T @ table, (rows, width). Each thread holds the sum over its own words.
template <class E>
class WordSum {
 public:
  WordSum(Index parts, Index rows, const Matrix& table)
      : parts_(parts),
        table_(table),
        kept_(rows > kGroup),
        packed_(depth_of<E>(kTile) * (kept_ ? round_up(table.cols, kPanel) : kPanel), parts),
        scores_(depth_of<E>(kTile) * kGroup, parts),
        sums_(rows, table.cols, parts) {}

  Row sum(Index part, Index row) const { return Row(sums_(part), row); }

  void start(Index part) const { clear(sums_(part)); }

  void add(Index part, const Tile& tile, Index group, const Scores& scores, Prefetcher& prefetcher) const {
    Left left = {scores.data, 1, kGroup};
    if constexpr (E::kPack > 1) left = pack_down<E>(scores.matrix(), scores_(part), kGroup).transposed();
    const Index panels = chunks(table_.cols, kPanel), depth = depth_of<E>(scores.words);
    // Few rows do not repay a copy. A row's last vector then reads on into the next row, for lanes that nobody uses.
    const bool in_place = E::kPack == 1 && table_.dtype == DType::f32 && !kept_ && scores.rows <= 12 &&
                          (table_.rows - tile.words.end()) * table_.stride >= kLanes;
    for (Index p = 0; p < panels; ++p) {
      const Range cols = share(table_.cols, p, panels, kLanes);
      Right panel = {packed_(part) + kept_ * p * depth * kPanel, depth, cols.count, kPanel};
      if (in_place) panel = {&tile.of(table_).at<float>(0, cols.first), depth, cols.count, table_.stride};
      if (!in_place && group == 0) pack_down<E>(tile.of(table_).columns(cols.first, cols.count), panel.data, kPanel);
      const Product to = into(sums_(part), true).from(group * kGroup, cols.first);
      matmul<E>(scores.rows, left, panel, to, prefetcher, panels - p);
    }
  }

  void write(Index row, const Row& to) const {
    for (Index part = 1; part < parts_; ++part) aelfast::add(sum(part, row), sum(0, row));
    copy(sum(0, row), to);
  }

 private:
  const Index parts_;
  const Matrix table_;
  const bool kept_;  // Whether later groups need the packed tile. If not, each panel reuses one place in L1.
  const Buffer<float> packed_, scores_;
  const Floats sums_;
};

// scores @ x, (V, width): a table's gradient. A thread owns its words, so no two write the same place.
template <class E>
class RowSum {
 public:
  // Does nothing if `to` is absent. With `accumulate`, adds to what `to` holds.
  RowSum(const Vocabulary& vocabulary, const Matrix& x, const Matrix& to, bool accumulate)
      : to_(to),
        accumulate_(accumulate),
        rows_(x.rows),
        x_(vocabulary.threads, to ? x : Matrix{}, Sum::down),
        scores_(kTile * kStride, to ? vocabulary.parts : 0),
        sums_(kTile, x.cols, to ? vocabulary.parts : 0) {
    if (to && !accumulate) prefer_huge_pages(to);
  }

  // Groups come in order. A block of them is multiplied at once, and the last one writes the tile out.
  void add(Index part, const Tile& tile, Index group, const Scores& scores, Prefetcher& prefetcher) const {
    if (!to_) return;
    const Index end = group * kGroup + scores.rows, first = (end - 1) / kBlock * kBlock;
    pack_along<E>(scores.matrix(), scores_(part) + (group * kGroup - first) / E::kPack, kStride);
    if (end % kBlock && end < rows_) return;
    const Matrix sums = sums_(part), to = tile.of(to_);
    // A few rows' matmul is too short to hide its own tile's fetch, so it fetches the next one's.
    if (end == rows_) prefetcher.want(rows_ < kGroup ? tile.coming(to_, 0, 1) : to);
    matmul<E>(scores.words, {scores_(part), kStride, 1}, x_, {first / E::kPack, depth_of<E>(end - first)},
              {0, x_.count}, into(sums, first > 0), prefetcher);
    if (end < rows_) return;
    for (Index w = 0; w < to.rows; ++w)
      accumulate_ ? aelfast::add(Row(sums, w), Row(to, w)) : copy(Row(sums, w), Row(to, w));
  }

 private:
  static constexpr Index kStride = padded(kBlock / E::kPack);
  const Matrix to_;
  const bool accumulate_;
  const Index rows_;
  const Panels<E> x_;
  const Buffer<float> scores_;
  const Floats sums_;
};

// The gradients of a projection's three inputs, from the logits' gradient. Lanes past the last row must be 0.
template <class E>
class ProjectionGradients {
 public:
  ProjectionGradients(const Vocabulary& vocabulary, const Matrix& hidden, const Matrix& weight, const Gradients& to,
                      bool accumulate)
      : to(to),
        accumulate(accumulate),
        threads_(vocabulary.threads),
        rows_(hidden.rows),
        hidden_(to.hidden ? vocabulary.parts : 0, hidden.rows, weight),
        weight_(vocabulary, hidden, to.weight, accumulate),
        bias_(kTile, vocabulary.parts) {}

  const Gradients to;
  const bool accumulate;

  const WordSum<E>& of_hidden() const { return hidden_; }

  void start(Index part) const {
    if (to.hidden) hidden_.start(part);
  }

  void add(Index part, const Tile& tile, Index group, const Scores& d_logits, Prefetcher& prefetcher) const {
    if (to.bias) add_to_bias(bias_(part), tile, group, d_logits);
    if (to.hidden) hidden_.add(part, tile, group, d_logits, prefetcher);
    weight_.add(part, tile, group, d_logits, prefetcher);
  }

  void finish() const {
    if (to.hidden) for_rows(threads_, rows_, [&](Index row) { hidden_.write(row, Row(to.hidden, row)); });
  }

 private:
  void add_to_bias(Vec* sums, const Tile& tile, Index group, const Scores d_logits) const {
    for (Index w = 0; w < d_logits.words; ++w) {
      Vec total = group ? sums[w] : Vec{};
      for (Index row = 0; row < d_logits.rows; row += kLanes) total += d_logits.get(w, row);
      sums[w] = total;
    }
    if (group * kGroup + d_logits.rows < rows_) return;
    const Row some = Row(to.bias, 0).part(tile.words.first, tile.words.count);
    some.fill([&](Index first) {
      Vec block[kLanes], total = {};
      for (Index i = 0; i < kLanes; ++i) block[i] = first + i < some.size ? sums[first + i] : Vec{};
      transpose(block);
      for (const Vec& lane : block) total += lane;
      return accumulate ? total + some.get(first) : total;
    });
  }

  const int threads_;
  const Index rows_;
  const WordSum<E> hidden_;
  const RowSum<E> weight_;
  const Buffer<Vec> bias_;
};

}  // namespace
}  // namespace aelfast
