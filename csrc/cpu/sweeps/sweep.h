// The vocabulary sweep that every op shares. Threads split the vocabulary. Each walks its share in tiles of
// kTile words and forms, for a group of rows at a time, the logits [word][row]: rows lie in the lanes, so a
// softmax needs no shuffle and the table is multiplied where it lies.
#pragma once

#include "sweeps/transform.h"

namespace aelfast {
namespace {

// x @ table.T + bias under the options, a tile and a group at a time, with scratch for each thread.
template <class E>
class Logits {
 public:
  Logits(const Vocabulary& vocabulary, Index parts, const Matrix& x, const Projection& projection)
      : transform(vocabulary, parts, x.rows, projection),
        projection_(projection),
        x_(vocabulary.threads, x, Sum::across),
        table_(left_size<E>(kTile, x.cols), parts),
        bias_(kTile, parts),
        scores_(kTile * kGroup, parts) {}

  const Transform transform;

  Index groups() const { return x_.count; }

  // Call once a tile, and hand the result to each group.
  Left open(Index part, const Tile& tile) const {
    if (projection_.bias)
      copy(Row(projection_.bias, 0).part(tile.words.first, tile.words.count), Row(bias_(part), tile.words.count));
    return as_left<E>(tile.of(projection_.weight), table_(part));
  }

  // If there is a `saved`, copies the logits to it as they are before the options.
  Scores operator()(Index part, const Tile& tile, const Left& table, Index group, Prefetcher& prefetcher,
                    const Matrix& saved = {}) const {
    prefetcher.want(saved);
    prefetcher.want(tile.coming(projection_.weight, group, groups()));
    const Scores scores = product(part, tile, table, x_[group], prefetcher);
    if (saved) scores.write(saved);
    return transformed(part, tile, group * kGroup, scores);
  }

  // The same again, without the matmul.
  Scores restored(Index part, const Tile& tile, Index group, const Matrix& saved) const {
    const Scores scores = {scores_(part), saved.rows, saved.cols};
    pack_along<F32>(saved, scores.data, kGroup);
    return transformed(part, tile, group * kGroup, scores);
  }

  // For the one vector of rows that starts at `row`.
  Scores vector(Index part, const Tile& tile, Index row) const {
    Prefetcher nothing;
    const Right x = x_[row / kGroup].columns(row % kGroup, kLanes);
    return transformed(part, tile, row, product(part, tile, open(part, tile), x, nothing));
  }

 private:
  Scores product(Index part, const Tile& tile, const Left& table, const Right& x, Prefetcher& prefetcher) const {
    const Scores scores = {scores_(part), tile.words.count, x.cols};
    matmul<E>(scores.words, table, x, {scores.data, kGroup, false, projection_.bias ? bias_(part) : nullptr},
              prefetcher);
    return scores;
  }

  Scores transformed(Index part, const Tile& tile, Index first, const Scores& scores) const {
    transform.apply(part, tile, first, scores);
    return scores;
  }

  const Projection projection_;
  const Panels<E> x_;
  const Buffer<float> table_, bias_, scores_;
};

// A row's softmax: its top word, that word's logit, and the sum of exp(logit - peak) over all the others.
// Leaving the top word's 1 out keeps the digits of the rest when the softmax is sharp.
struct Peak {
  Index top;  // -1 until a logit is above minus infinity.
  float peak, rest;

  float log_total() const { return __builtin_log1pf(rest) + (peak - peak); }  // NaN if the peak is infinite.
  float lse() const { return peak + log_total(); }
};

constexpr auto kNothing = [](auto&&...) {};

// The running Peak of each row, for each thread.
class Softmax {
 public:
  Softmax(Index parts, Index rows)
      : parts_(parts),
        top_(round_up(rows, kGroup), parts),
        peak_(round_up(rows, kGroup), parts),
        rest_(round_up(rows, kGroup), parts) {
    for (Index part = 0; part < parts; ++part)
      for (Index row = 0; row < round_up(rows, kGroup); ++row)
        top_(part)[row] = -1, peak_(part)[row] = -kInfinity, rest_(part)[row] = 0;
  }

  Peak of(Index part, Index row) const { return {top_(part)[row], peak_(part)[row], rest_(part)[row]}; }

  // Turns logits into exp(logit - peak), and a top word's into 0. `first` is the group's first row. When a row's
  // peak rises, calls overtaken(row, former top word, the factor by which earlier terms shrink).
  // `maxima` comes from the scores, and is overwritten with each row's sum. Calls
  // term(v, logit - peak, its exp) on vector v of each word.
  template <class F = decltype(kNothing), class G = decltype(kNothing)>
  void absorb(Index part, const Tile& tile, Index first, const Scores scores, float* maxima, F overtaken = kNothing,
              G term = kNothing) const {
    Index* const top = top_(part) + first;
    float *const peak = peak_(part) + first, *const rest = rest_(part) + first;
    for (Index row = 0; row < scores.rows; ++row) {
      if (!(maxima[row] > peak[row])) continue;
      Index word = 0;
      while (scores.at(word, row) != maxima[row]) ++word;
      if (peak[row] > -kInfinity) {
        const float shrink = __builtin_expf(peak[row] - maxima[row]);
        overtaken(first + row, top[row], shrink);
        rest[row] = (rest[row] + 1) * shrink;
      }
      top[row] = tile.words.first + word, peak[row] = maxima[row], scores.at(word, row) = -kInfinity;
    }
    Lanes shift = load<Lanes>(peak), total = {};
    for (Vec& lane : shift.v) lane = at_least(splat(kLowest), lane);
    scores.each([&](Index w, Index row, int v) {
      const Vec gap = scores.get(w, row) - shift.v[v], mass = exp(gap);
      term(v, gap, mass);
      scores.set(w, row, mass);
      total.v[v] += mass;
    });
    store(maxima, total);
    for (Index row = 0; row < scores.rows; row += kLanes) store(rest + row, load(rest + row) + load(maxima + row));
  }

  // The row's Peak over all threads. Calls each(part, its top word if another won or else -1, its terms' factor).
  template <class F>
  Peak merged(Index row, F each) const {
    Peak all = {-1, -kInfinity, 0};
    for (Index part = 0; part < parts_; ++part)
      if (const Peak one = of(part, row); one.peak > all.peak) all = {one.top, one.peak, 0};
    for (Index part = 0; part < parts_; ++part) {
      const Peak one = of(part, row);
      const Index beaten = one.top == all.top ? -1 : one.top;
      const float factor = __builtin_expf(one.peak - all.peak);
      all.rest += (one.rest + (beaten >= 0)) * factor;
      each(part, beaten, factor);
    }
    all.top = larger(all.top, 0);
    return all;
  }

  Peak merged(Index row) const {
    return merged(row, [](Index, Index, float) {});
  }

 private:
  const Index parts_;
  const Buffer<Index> top_;
  const Buffer<float> peak_, rest_;
};

// Sweeps a block of rows. Calls before(part, tile, first row, logits, maxima), then after(..., masses, sums).
template <class E, class F, class G>
void sweep(const Vocabulary& vocabulary, const Logits<E>& logits, const Softmax& softmax, F before, G after) {
  parallel(vocabulary.threads, vocabulary.parts, [&](Index part) {
    Prefetcher prefetcher;
    float per_row[kGroup];
    vocabulary.for_tiles(part, [&](const Tile& tile) {
      const Left table = logits.open(part, tile);
      for (Index group = 0; group < logits.groups(); ++group) {
        const Scores scores = logits(part, tile, table, group, prefetcher);
        scores.maxima(per_row);
        before(part, tile, group * kGroup, scores, per_row);
        softmax.absorb(part, tile, group * kGroup, scores, per_row);
        after(part, tile, group * kGroup, scores, per_row);
      }
    });
  });
}

// Runs work(row) for every row, on all threads if there are enough.
template <class F>
void for_rows(int threads, Index rows, F work) {
  const Index parts = smaller(threads, chunks(rows, kLanes));
  parallel(threads, parts, [&](Index part) {
    const Range mine = share(rows, part, parts);
    for (Index row = mine.first; row < mine.end(); ++row) work(row);
  });
}

}  // namespace
}  // namespace aelfast
