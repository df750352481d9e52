// How a sweep's work is cut up: the vocabulary into tiles, the rows into blocks and groups.
#pragma once

#include "matmul/matmul.h"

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

// Takes those rows of any matrix.
inline auto rows_in(Range block) {
  return [block](const Matrix& m) { return m.slice(block.first, block.count); };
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

  // To a float32 matrix (words, rows).
  AELFAST_FLAT void write(const Matrix to) const {
    each([=, self = *this](Index w, Index row, int) { Row(to, w).as(DType::f32).set(row, self.get(w, row)); });
  }

  // Each lane's largest number, NaN aside.
  void maxima(float* to) const {
    Lanes largest = {splat(-kInfinity)};
    for (Vec& lane : largest.v) lane = largest.v[0];
    each([&, self = *this](Index w, Index row, int v) { largest.v[v] = at_least(self.get(w, row), largest.v[v]); });
    store(to, largest);
  }
};

}  // namespace
}  // namespace aelfast
