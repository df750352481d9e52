// The vocabulary sweep that every op shares. Threads split the vocabulary. Each walks its share in tiles of
// kTile words and forms, for a group of rows at a time, the logits [word][row]: rows lie in the lanes, so a
// softmax needs no shuffle and the table is multiplied where it lies.
#pragma once

#include "matmul/matmul.h"
#include "simd/functions.h"

namespace aelfast {
namespace {

constexpr Index kTile = 160;       // Words. A group's scores then fit in L1.
constexpr Index kBlock = 256;      // Rows that share one pass over the tables.
constexpr Index kTailBlock = 128;  // The same over the tail of packed tables.
constexpr Index kGroup = kPanel;

// Cuts rows into blocks of about equal size, at most `most` and in whole groups.
template <class F>
void for_blocks(Index rows, Index most, F work) {
  const Index unit = smaller(kGroup, most), blocks = chunks(chunks(rows, unit), most / unit);
  for (Index block = 0; block < blocks; ++block) work(share(rows, block, blocks, unit));
}

struct Tile {
  Index index;
  Range words;
  Range next;  // What this thread takes after it; may be empty.

  bool has(Index word) const { return word >= words.first && word < words.end(); }
  Matrix of(const Matrix& table) const { return table.slice(words.first, words.count); }
  // The share of the next tile's rows to fetch during `step` of `steps`.
  Matrix coming(const Matrix& table, Index step, Index steps) const {
    const Range mine = share(next.count, step, steps);
    return table.slice(next.first + mine.first, mine.count);
  }
};

// How a vocabulary is split. It does not depend on the rows, so a row's bits are the same in any batch.
struct Vocabulary {
  int threads;
  Index words, tiles, parts;
  bool dealt = false;  // Whether tiles go round the threads in turn, and not in one run each.

  Vocabulary(int threads, Index words)
      : threads(threads), words(words), tiles(chunks(words, kTile)), parts(smaller(threads, tiles)) {}

  Range words_of(Index index) const { return {index * kTile, smaller(kTile, words - index * kTile)}; }
  Tile tile(Index index) const { return {index, words_of(index), {}}; }

  template <class F>
  void for_tiles(Index part, F work) const {
    const Range mine = dealt ? Range{part, tiles - part} : share(tiles, part, parts);
    for (Index index = mine.first, step = dealt ? parts : 1; index < mine.end(); index += step)
      work(Tile{index, words_of(index), index + step < mine.end() ? words_of(index + step) : Range{}});
  }
};

// A number for each row of a group.
constexpr int kVectors = kGroup / kLanes;
struct Lanes {
  Vec v[kVectors];
};

// A number for each word of a tile and row of a group.
struct Scores {
  float* data;
  Index words, rows;

  Index lanes() const { return round_up(rows, kLanes); }
  float& at(Index word, Index row) const { return data[word * kGroup + row]; }
  Vec get(Index word, Index row) const { return load(&at(word, row)); }
  void set(Index word, Index row, Vec value) const { store(&at(word, row), value); }
  Matrix matrix() const { return {(char*)data, DType::f32, words, rows, kGroup}; }

  // Calls work(word, row, v) for vector v of each word, in memory order, with v a constant after unrolling.
  template <class F>
  AELFAST_INLINE void each(F work) const {
    const Index count = words, vectors = chunks(rows, kLanes);
    for (Index w = 0; w < count; ++w)
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        if (v < vectors) work(w, v * kLanes, v);
  }

  // Each lane's largest number, NaN aside.
  void maxima(float* to) const {
    Lanes largest = {splat(-kInfinity)};
    for (Vec& lane : largest.v) lane = largest.v[0];
    each([&, self = *this](Index w, Index row, int v) { largest.v[v] = at_least(self.get(w, row), largest.v[v]); });
    store(to, largest);
  }
};

// (x @ table.T + bias) * scale, a tile and a group at a time, with scratch for each thread.
template <class E>
class Logits {
 public:
  Logits(const Vocabulary& vocabulary, Index parts, const Matrix& x, const Projection& projection)
      : projection_(projection),
        x_(vocabulary.threads, x, Sum::across),
        table_(left_size<E>(kTile, x.cols), parts),
        bias_(kTile, parts),
        scores_(kTile * kGroup, parts) {}

  Index groups() const { return x_.count; }

  // Call once a tile, and hand the result to each group.
  Left open(Index part, const Tile& tile) const {
    if (projection_.bias)
      copy(Row(projection_.bias, 0).part(tile.words.first, tile.words.count), Row(bias_(part), tile.words.count));
    return as_left<E>(tile.of(projection_.weight), table_(part));
  }

  Scores operator()(Index part, const Tile& tile, const Left& table, Index group, Prefetcher& prefetcher) const {
    prefetcher.want(tile.coming(projection_.weight, group, groups()));
    return of(part, tile, table, x_[group], prefetcher);
  }

  // For the one vector of rows that starts at `row`.
  Scores vector(Index part, const Tile& tile, Index row) const {
    Prefetcher nothing;
    return of(part, tile, open(part, tile), x_[row / kGroup].columns(row % kGroup, kLanes), nothing);
  }

 private:
  Scores of(Index part, const Tile& tile, const Left& table, const Right& x, Prefetcher& prefetcher) const {
    const Scores scores = {scores_(part), tile.words.count, x.cols};
    matmul<E>(scores.words, table, x, {scores.data, kGroup, false, projection_.bias ? bias_(part) : nullptr},
              prefetcher);
    if (const float scale = projection_.scale; scale != 1)
      scores.each([=](Index w, Index row, int) { scores.set(w, row, scores.get(w, row) * scale); });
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
  // `maxima` comes from the scores, and is overwritten with each row's sum.
  template <class F>
  void absorb(Index part, const Tile& tile, Index first, const Scores scores, float* maxima, F overtaken) const {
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
      const Vec mass = exp(scores.get(w, row) - shift.v[v]);
      scores.set(w, row, mass);
      total.v[v] += mass;
    });
    store(maxima, total);
    for (Index row = 0; row < scores.rows; row += kLanes) store(rest + row, load(rest + row) + load(maxima + row));
  }

  void absorb(Index part, const Tile& tile, Index first, const Scores& scores, float* maxima) const {
    absorb(part, tile, first, scores, maxima, [](Index, Index, float) {});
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
