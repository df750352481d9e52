// The expected embedding and the loss for a few rows, with the lanes along the width. With rows in the lanes most would
// idle, and a table's gradient would cost as much as for a full vector of rows. These keep all the logits instead, and
// take tables in the rows' own dtype.
#pragma once

#include "sweeps/sweep.h"

namespace aelfast {
namespace {

constexpr Index kFewRows = 8;

// Three products between float32 matrices of up to kFewRows rows and a table. `scores` have a column for each word.
class FewRows {
 public:
  FewRows(int threads, Index rows, Index words)
      : threads_(threads), rows_(rows), words_(words), parts_(smaller(threads, chunks(words, 16 * kWords))) {}

  // Room for scores, in whole tiles.
  Index columns() const { return round_up(words_, kWords); }

  // scores = x @ table.T
  void multiply(const Matrix& x, const Matrix& table, const Matrix& scores) const {
    for_groups(table, [&](Index, const Matrix& known, Index first, Index row, auto group) {
      constexpr int kRows = decltype(group)::kValue;
      const float* const left = &x.at<float>(row);
      const Index stride = x.stride;
      Vec totals[kRows][kWords];
      for (Index w = 0; w < kWords; w += 4) {
        const FourWords words(known, first + w);
        // As in the matmul, each block of terms is summed from zero and then added, which rounds less.
        for (Index block = 0; block < known.cols; block += kTerms * kLanes) {
          Vec sums[kRows][4];
          each<kRows>([&](int r, int i) { sums[r][i] = Vec{}; });
          for_vectors(smaller(kTerms * kLanes, known.cols - block), [&](Index offset, Index count) {
            const Index col = block + offset;
            const Vec values[] = {words.get(0, col, count), words.get(1, col, count), words.get(2, col, count),
                                  words.get(3, col, count)};
            each<kRows>([&](int r, int i) { sums[r][i] += load(left + r * stride + col) * values[i]; });
          });
          each<kRows>([&](int r, int i) { totals[r][w + i] = block ? totals[r][w + i] + sums[r][i] : sums[r][i]; });
        }
      }
      for (int r = 0; r < kRows; ++r)
        for (Index w = 0; w < kWords; w += kLanes)
          store(&scores.at<float>(row + r, first + w), sum_each(totals[r] + w));
    });
  }

  // to = scores @ table. Scores past the last word must be 0.
  void sum_words(const Matrix& scores, const Matrix& table, const Matrix& to) const {
    const Floats totals(2 * rows_, table.cols, parts_);
    for (Index part = 0; part < parts_; ++part) clear(totals(part));
    for_groups(table, [&](Index part, const Matrix& known, Index first, Index row, auto group) {
      constexpr int kRows = decltype(group)::kValue;
      const Index stride = scores.stride, step = totals(part).stride;
      float* const total = &totals(part).at<float>(row);
      for (Index w = first; w < smaller(words_, first + kWords); w += 4) {
        const FourWords words(known, w);
        const float* const some = &scores.at<float>(row, w);
        Vec factors[kRows][4];
        each<kRows>([&](int r, int i) { factors[r][i] = splat(some[r * stride + i]); });
        for_vectors(known.cols, [&](Index col, Index count) {
          const Vec a = words.get(0, col, count), b = words.get(1, col, count), c = words.get(2, col, count),
                    d = words.get(3, col, count);
#pragma GCC unroll 4
          for (int r = 0; r < kRows; ++r) {
            const Vec* const f = factors[r];
            store(total + r * step + col, load(total + r * step + col) + f[0] * a + f[1] * b + f[2] * c + f[3] * d);
          }
        });
      }
      // Each block of words is summed from zero and then added, which rounds less.
      if ((first / kWords + 1) % 16) return;
      for (int r = 0; r < kRows; ++r) {
        add(Row(totals(part), row + r), Row(totals(part), rows_ + row + r));
        memset(total + r * step, 0, 4 * step);
      }
    });
    for (Index row = 0; row < rows_; ++row) {
      for (Index i = 1; i < 2 * parts_; ++i) add(Row(totals(i / 2), i % 2 * rows_ + row), Row(totals(0), row));
      copy(Row(totals(0), row), Row(to, row));
    }
  }

  // to = scores.T @ x
  void sum_rows(const Matrix& scores, const Matrix& x, const Matrix& to) const {
    prefer_huge_pages(to);
    const auto write = [&](const Matrix& known, Index first, auto most) {
      constexpr int kRows = decltype(most)::kValue;
      const float *const right = (const float*)x.data, *const left = (const float*)scores.data;
      const Index step = x.stride, stride = scores.stride, rows = rows_, end = smaller(words_, first + kWords);
      for (Index w = first; w < end; ++w) {
        const Row word(known, w);
        Vec factors[kRows];
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) factors[r] = splat(r < rows ? left[r * stride + w] : 0);
        for_vectors(word.size, [&](Index col, Index count) {
          Vec total = factors[0] * load(right + col);
#pragma GCC unroll 8
          for (int r = 1; r < kRows; ++r) total += factors[r] * load(right + r * step + col);
          word.part(col, count).set(0, total);
        });
      }
    };
    for_tiles(to, [&](Index, const Matrix& known, Index first) {
      rows_ > 5   ? write(known, first, Count<8>{})
      : rows_ > 2 ? write(known, first, Count<5>{})
                  : write(known, first, Count<2>{});
    });
  }

 private:
  static constexpr Index kWords = 32;  // A tile.
  static constexpr Index kTerms = 32;  // In a lane's running sum.

  // Lane i gets the sum of vectors[i].
  static AELFAST_INLINE Vec sum_each(Vec* vectors) {
#pragma GCC unroll 4
    for (int half = kLanes / 2; half; half /= 2)
#pragma GCC unroll 8
      for (int i = 0; i < half; ++i)
        vectors[i] = zip<0>(vectors[i], vectors[i + half]) + zip<kLanes / 2>(vectors[i], vectors[i + half]);
    return vectors[0];
  }

  // Four adjacent words, where the table's last stands for those past it. Reading them fetches the next tile's.
  struct FourWords {
    char* words[4];
    const DType dtype;
    const Index ahead;

    AELFAST_INLINE FourWords(const Matrix& m, Index first) : dtype(m.dtype), ahead(kWords * m.stride * size_of(dtype)) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        char* word = m.address(smaller(first + i, m.rows - 1));
        asm("" : "+r"(word));  // Or GCC keeps the four addresses in a vector.
        words[i] = word;
      }
    }

    AELFAST_INLINE Vec get(int i, Index col, Index count) const {
      const Row some = Row({words[i], dtype}, 0).part(col, count);
      fetch((Index)some.data + ahead);
      return some.get(0);
    }
  };

  // Calls work(row, i) for each of four words.
  template <int Rows, class F>
  static AELFAST_INLINE void each(F work) {
#pragma GCC unroll 16
    for (int i = 0; i < 4 * Rows; ++i) work(i / 4, i % 4);
  }

  // Calls work(part, the table with a known dtype, a tile's first word).
  template <class F>
  void for_tiles(const Matrix& table, F work) const {
    parallel(threads_, parts_, [&](Index part) AELFAST_FLAT {
      const Range mine = share(words_, part, parts_, kWords);
      with_dtype(table.dtype, [&](DType dtype) {
        const Matrix known = {table.data, dtype, table.rows, table.cols, table.stride};
        for (Index first = mine.first; first < mine.end(); first += kWords) work(part, known, first);
      });
    });
  }

  // The same, followed by a group's first row and its Count.
  template <class F>
  void for_groups(const Matrix& table, F work) const {
    for_tiles(table, [&](Index part, const Matrix& known, Index first) {
      constexpr Index kMost = kRegisters == 32 ? 4 : 2;
      Index row = 0;
      for (; row + kMost <= rows_; row += kMost) work(part, known, first, row, Count<kMost>{});
      if constexpr (kMost == 4)
        if (row + 2 <= rows_) work(part, known, first, row, Count<2>{}), row += 2;
      if (row < rows_) work(part, known, first, row, Count<1>{});
    });
  }

  const int threads_;
  const Index rows_, words_, parts_;
};

// `m` in float32, with zeros up to kFewRows and to the end of a vector. Rows with a negative `target` are zeros too.
struct Widened : Floats {
  explicit Widened(const Matrix& m, const Matrix& target = {}) : Floats(kFewRows, m.cols) {
    clear((*this)());
    for (Index row = 0; row < m.rows; ++row)
      if (!target || target.at<Index>(row) >= 0) copy(Row(m, row), Row((*this)(), row));
  }
};

// The softmax of a few rows. Its masses are exp(logit - peak), and 0 for the top word.
struct FewSoftmax {
  const Index rows, words;
  const FewRows products;
  const Widened x;
  const Floats masses;
  Peak peaks[kFewRows];
  float at_target[kFewRows];  // The logit of each row's `target`, if there is one.

  FewSoftmax(int threads, const Matrix& hidden, const Projection& projection, const Matrix& target = {})
      : rows(hidden.rows),
        words(projection.weight.rows),
        products(threads, rows, words),
        x(hidden, target),
        masses(rows, products.columns()) {
    products.multiply(x(), projection.weight, masses());
    for (Index row = 0; row < rows; ++row) exponentiate(row, projection, target ? larger(0, target.at<Index>(row)) : 0);
  }

  // The sum of term(i) over a row's vectors, in blocks.
  template <class F>
  AELFAST_INLINE float total(F term) const {
    double all = 0;
    for (Index first = 0, end = products.columns(); first < end; first += 32 * kLanes) {
      Vec some = {};
      for (Index i = first; i < smaller(end, first + 32 * kLanes); i += kLanes) some += term(i);
      all += sum(some);
    }
    return all;
  }

  // The gradients of the projection's inputs, from the logits'.
  void backward(const Matrix& d_logits, const Matrix& weight, const Gradients& to) const {
    if (to.hidden) products.sum_words(d_logits, weight, to.hidden);
    if (to.weight) products.sum_rows(d_logits, x(), to.weight);
    if (!to.bias) return;
    for (Index row = 1; row < rows; ++row) add(Row(d_logits, row), Row(d_logits, 0));
    copy(Row(d_logits, 0), Row(to.bias, 0));
  }

 private:
  AELFAST_FLAT void exponentiate(Index row, const Projection& projection, Index target) {
    float* const values = &masses().at<float>(row);
    if (projection.bias) add(Row(projection.bias, 0), Row(values, words));
    for (Index w = words; w < products.columns(); ++w) values[w] = -kInfinity;
    Vec most = splat(-kInfinity);
    Mask places = {};
    for (Index i = 0; i < products.columns(); i += kLanes) {
      const Vec logits = load(values + i) * projection.scale;
      store(values + i, logits);
      places = logits > most ? Mask{} + int32_t(i / kLanes) : places, most = at_least(logits, most);
    }
    Peak all = {0, -kInfinity, 0};
    for (int lane = 0; lane < kLanes; ++lane)
      if (const Index word = Index(places[lane]) * kLanes + lane;
          most[lane] > all.peak || (most[lane] == all.peak && word < all.top))
        all = {word, most[lane], 0};
    at_target[row] = values[target];
    if (all.peak > -kInfinity) values[all.top] = -kInfinity;
    all.rest = total([&](Index i) {
      const Vec mass = exp(load(values + i) - all.peak);
      return store(values + i, mass), mass;
    });
    peaks[row] = all;
  }
};

inline void few_soft_embed(int threads, Matrix hidden, Tables tables, Soft soft) {
  const FewSoftmax softmax(threads, hidden, tables.projection);
  softmax.products.sum_words(softmax.masses(), tables.embedding, soft.offset);
  for (Index row = 0; row < hidden.rows; ++row) {
    const Peak peak = softmax.peaks[row];
    const Row sum(soft.offset, row), best(tables.embedding, peak.top);
    const float unit = 1 / (1 + peak.rest);
    Row(soft.expected, row).fill([&](Index i) { return (sum.get(i) + best.get(i)) * unit; });
    sum.fill([&](Index i) { return (sum.get(i) - peak.rest * best.get(i)) * unit; });
    soft.top.at<Index>(row) = peak.top, soft.lse.at<float>(row) = peak.lse();
  }
}

// It forms its own softmax. Of `soft` it reads only `lse`, where infinity marks a row that has no mass.
inline void few_soft_embed_backward(int threads, Matrix hidden, Tables tables, Soft soft, Matrix grad, Gradients to,
                                    Matrix d_embedding) {
  const FewSoftmax softmax(threads, hidden, tables.projection);
  const FewRows& products = softmax.products;
  const Widened upstream(grad);
  const Floats d_logits(hidden.rows, products.columns());
  products.multiply(upstream(), tables.embedding, d_logits());
  for (Index row = 0; row < hidden.rows; ++row) {
    const Peak peak = softmax.peaks[row];
    float *const p = &softmax.masses().at<float>(row), *const d = &d_logits().at<float>(row);
    // Products are taken from the top word's, which keeps the digits of a sharp softmax.
    const float unit = soft.lse.at<float>(row) == kInfinity ? 0 : 1 / (1 + peak.rest), at_top = d[peak.top];
    const float mean = unit * softmax.total([&](Index i) { return load(p + i) * (load(d + i) - at_top); });
    p[peak.top] = 1;
    for (Index i = 0; i < products.columns(); i += kLanes) {
      store(p + i, load(p + i) * unit);
      store(d + i, load(p + i) * ((load(d + i) - at_top) - mean) * tables.projection.scale);
    }
  }
  if (d_embedding) products.sum_rows(softmax.masses(), upstream(), d_embedding);
  softmax.backward(d_logits(), tables.projection.weight, to);
}

inline Paths few_cross_entropy(int threads, Matrix hidden, Projection projection, Matrix target, Matrix row_weight,
                               float smoothing, bool, Matrix loss, Matrix lse, Gradients to) {
  const FewSoftmax softmax(threads, hidden, projection, target);
  for (Index row = 0; row < hidden.rows; ++row) {
    const Index word = target.at<Index>(row), words = softmax.words;
    float* const d = &softmax.masses().at<float>(row);
    if (word < 0) {
      memset(d, 0, 4 * softmax.products.columns());
      continue;
    }
    const Peak peak = softmax.peaks[row];
    const float surprise = (peak.peak - softmax.at_target[row]) + peak.log_total(), weight = row_weight.at<float>(row);
    loss.at<float>(row) = surprise, lse.at<float>(row) = peak.lse();
    if (!to.hidden && !to.weight && !to.bias) continue;
    const float unit = weight / (1 + peak.rest), floor = weight * smoothing / words;
    d[peak.top] = 1;
    for_vectors(words, [&](Index i, Index count) { store_part(d + i, 4 * count, load(d + i) * unit - floor); });
    d[word] = weight * (__builtin_expm1f(-surprise) + smoothing) - floor;
  }
  softmax.backward(softmax.masses(), projection.weight, to);
  return {};
}

}  // namespace
}  // namespace aelfast
