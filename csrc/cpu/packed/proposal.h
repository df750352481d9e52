// The softmax over a whole vocabulary in 8 bits, as the proposal for importance sampling.
//
// A word with the 8-bit probability p is drawn with the chance q = min(1, p × its size / a threshold), and then counts
// as its exact probability over q (Horvitz and Thompson's estimator). So the likely words are exact, a sum over the
// rest has no bias whatever the 8-bit error, and the sample gives its own variance. A word's random number is fixed, so
// rows mostly draw the same words, which then come from the cache.
#pragma once

#include "packed/tail.h"

namespace aelfast {
namespace {

// The rows of `Pack::priorities`. The last two are squared distances from the table's mean row, and end in their
// median.
enum Priority { kUniform, kSize, kWeightDistance, kEmbeddingDistance };

constexpr float kHighestThreshold = 1e-3f;

// A word that a row has drawn.
struct Entry {
  int32_t word, row;
  float chance, weight;
};

struct Sample {
  Entry* entries;  // By tile, then row, then word.
  Index count;

  Entry* begin() const { return entries; }
  Entry* end() const { return entries + count; }

  // Calls work(part, first entry, end) on all threads. It returns how many entries it has done.
  template <class F>
  void gather(int threads, const Matrix& table, F work) const {
    constexpr Index kLead = 12;
    parallel(threads, threads, [&](Index part) {
      const Range mine = share(count, part, threads);
      int32_t seen[kSpan] = {};  // Only a word's first entry need fetch it.
      for (Index i = mine.first, fetched = i; i < mine.end(); i += work(part, entries + i, entries + mine.end()))
        for (; fetched < smaller(mine.end(), i + kLead); ++fetched)
          if (const int32_t word = entries[fetched].word; seen[word % kSpan] != word)
            fetch_row(table, seen[word % kSpan] = word);
    });
  }
};

// A language model's hidden rows have a few features that are hundreds of times the others, and would take all of the
// 8 bits. As in LLM.int8(), those are multiplied exactly, by their columns of the weight.
class Outliers {
 public:
  static constexpr Index kMost = 32;

  Outliers(const Matrix& hidden, const Pack& pack, float scale)
      : transposed_(pack.transposed),
        space_(hidden.rows * hidden.cols),
        rest_{(char*)space_(), hidden.dtype, hidden.rows, hidden.cols, hidden.cols},
        rows_(hidden.rows),
        used_(hidden.cols) {
    constexpr float kEnough = 0.12f;  // An error of the logits that leaves little to gain.
    TileStats worst = {};
    for (Index tile = 0; tile < pack.weight.stats.rows; ++tile) {
      worst.step = __builtin_fmaxf(worst.step, stats_of(pack.weight, tile).step);
      worst.radius = __builtin_fmaxf(worst.radius, stats_of(pack.weight, tile).radius);
    }
    memset(used_(), 0, hidden.cols);
    const Floats scratch(1, hidden.cols);
    const Row x(scratch(), 0);
    float* const values = (float*)x.data;
    for (Index row = 0; row < hidden.rows; ++row) {
      Features& mine = rows_()[row];
      copy(Row(hidden, row), x);
      for (mine.count = 0;; ++mine.count) {
        const float most = maximum(magnitudes(x)), length = dot(x, x);
        mine.noise = __builtin_sqrtf(rounding_variance(worst, length, most / I8::kLevels)) * scale;
        if (mine.count == kMost || !(mine.noise > kEnough / 2 && most * most * x.size > 16 * length)) break;
        if (mine.noise <= kEnough && most * most * x.size < 100 * length) break;
        Index col = 0;
        while (__builtin_fabsf(values[col]) != most) ++col;
        mine.columns[mine.count] = col, mine.values[mine.count] = values[col] * scale * kLog2E;
        values[col] = 0, used_()[col] = true;
      }
      copy(x, Row(rest_, row));
    }
  }

  // The hidden rows with zeros for their outliers, and the largest standard deviation of an 8-bit logit from those.
  const Matrix& rest() const { return rest_; }
  float noise(Index row) const { return rows_()[row].noise; }

  void want(Index tile) const {
    for (Index col = 0; col < rest_.cols; ++col)
      if (used_()[col]) fetch_row(transposed_, tile * rest_.cols + col);
  }

  // Adds their share to a tile's base-2 `logits`, and returns each lane's largest.
  AELFAST_INLINE Vec add(Index tile, Index row, float* logits) const {
    const Features& mine = rows_()[row];
    Vec most = splat(kLowest);
    with_dtype(transposed_.slice(tile * rest_.cols, rest_.cols), [&](const Matrix& columns) {
      for (Index first = 0; first < kSpan; first += 8 * kLanes) {
        Vec sums[8];
#pragma GCC unroll 8
        for (int v = 0; v < 8; ++v) sums[v] = load(logits + first + v * kLanes);
        for (Index i = 0; i < mine.count; ++i) {
          const Row column = Row(columns, mine.columns[i]).part(first, 8 * kLanes);
#pragma GCC unroll 8
          for (int v = 0; v < 8; ++v) sums[v] += mine.values[i] * column.get(v * kLanes);
        }
#pragma GCC unroll 8
        for (int v = 0; v < 8; ++v) store(logits + first + v * kLanes, sums[v]), most = at_least(sums[v], most);
      }
    });
    return most;
  }

 private:
  struct Features {
    Index count, columns[kMost];
    float values[kMost], noise;
  };

  const Matrix transposed_;
  const Buffer<float> space_;
  const Matrix rest_;
  const Buffer<Features> rows_;
  const Buffer<bool> used_;
};

// For one block of rows.
class Proposal {
 public:
  Proposal(int threads, const Matrix& hidden, const Projection& projection, const Pack& pack)
      : threads(threads),
        rows(hidden.rows),
        tiles(pack.weight.centroids.rows),
        outliers(hidden, pack, projection.scale),
        hidden_(hidden),
        projection_(projection),
        priorities_(pack.priorities),
        parts_(smaller(threads, tiles)),
        masses_(tiles * rows * kSpan),
        cells_(tiles * rows) {
    const Tail tail(threads, outliers.rest(), projection, pack.weight, 0);
    parallel(threads, parts_, [&](Index part) { sweep(tail, part, share(tiles, part, parts_)); });
    for_rows(threads, rows, [&](Index row) { normalise(row); });
  }

  const int threads;
  const Index rows, tiles;
  const Outliers outliers;
  // For each row: the base-2 logarithm of its total mass, its largest probability, and the sum of their squares.
  float reference[kTailBlock], peak[kTailBlock], squares[kTailBlock];
  // For the caller to set. A row's phase shifts the words' random numbers.
  float thresholds[kTailBlock], phases[kTailBlock] = {};

  // Under a larger error, a likely word could pass for a rare one.
  bool usable(Index row) const { return outliers.noise(row) <= 0.7f && reference[row] - reference[row] == 0; }

  float probability(Index row, Index word) const {
    const uint32_t bits = uint32_t(masses(word / kSpan, row)[word % kSpan]) << 16;
    return load<float>(&bits) * cell(word / kSpan, row).factor;
  }

  float peak_in(Index tile, Index row) const { return cell(tile, row).factor; }

  // The variance that `threshold` would leave in the rows' total masses, summed.
  AELFAST_FLAT double variance(float threshold) const {
    const Buffer<double> totals(1, parts_);
    for_tiles([&](Index part, Index tile) {
      Vec total = {};
      for (Index row = 0; row < rows; ++row)
        for (Index i = 0; i < kSpan; i += kLanes) {
          const Vec p = from_bf16(load<Shorts>(masses(tile, row) + i)) * cell(tile, row).factor;
          total += p * at_least(Vec{}, threshold - p);
        }
      *totals(part) = (tile < parts_ ? 0 : *totals(part)) + sum(total);
    });
    for (Index part = 1; part < parts_; ++part) *totals(0) += *totals(part);
    return *totals(0);
  }

  // Draws words under the `thresholds`, and returns how many. A row that would have over `most` gets none, and an
  // infinite threshold.
  AELFAST_FLAT Index draw(Index most) {
    for_tiles([&](Index, Index tile) {
      for (Index row = 0; row < rows; ++row) {
        Cell& mine = cell(tile, row);
        const float factor = mine.factor / thresholds[row], phase = phases[row];
        mine.count = 0;
        for (Index first = 0; first < kSpan; first += 64) {
          uint64_t drawn = 0;
#pragma GCC unroll 16
          for (Index i = 0; i < 64; i += kLanes) {
            const Index word = tile * kSpan + first + i;
            const Vec mass = from_bf16(load<Shorts>(masses(tile, row) + first + i));
            const Vec uniform = fraction(load(&priorities_.at<float>(kUniform, word)) + phase);
            drawn |= uint64_t(lanes_above(mass * factor * load(&priorities_.at<float>(kSize, word)), uniform)) << i;
          }
          mine.drawn[first / 64] = drawn, mine.count += __builtin_popcountll(drawn);
        }
      }
    });
    Index counts[kTailBlock] = {}, total = 0;
    for (Index tile = 0; tile < tiles; ++tile)
      for (Index row = 0; row < rows; ++row) counts[row] += cell(tile, row).count;
    for (Index tile = 0; tile < tiles; ++tile)
      for (Index row = 0; row < rows; ++row) {
        Cell& mine = cell(tile, row);
        if (counts[row] > most) mine.count = 0, thresholds[row] = kInfinity;
        mine.first = total, total += mine.count;
      }
    return total;
  }

  // After `draw`, fills a sample of its size. A weight is the exact mass over the proposal's total, over the chance.
  AELFAST_FLAT void weigh(const Sample& sample) const {
    for_tiles([&](Index, Index tile) {
      for (Index row = 0; row < rows; ++row) {
        const Cell& mine = cell(tile, row);
        Entry* to = sample.entries + mine.first;
        for (Index i = 0; mine.count && i < kSpan / 64; ++i)
          for (uint64_t left = mine.drawn[i]; left; left &= left - 1) {
            const Index word = tile * kSpan + 64 * i + __builtin_ctzll(left);
            const float chance = probability(row, word) * priorities_.at<float>(kSize, word) / thresholds[row];
            *to++ = {int32_t(word), int32_t(row), chance < 1 ? chance : 1, 0};
          }
      }
    });
    sample.gather(threads, projection_.weight, [&](Index, Entry* entry, Entry*) {
      entry->weight = exact_product(Row(hidden_, entry->row), Row(projection_.weight, entry->word));
      return 1;
    });
    parallel(threads, threads, [&](Index part) {
      const Range mine = share(sample.count, part, threads);
      for_vectors(mine.count, [&](Index first, Index count) {
        Entry* const some = sample.entries + mine.first + first;
        float values[kLanes] = {};
        for (Index i = 0; i < count; ++i)
          values[i] = (some[i].weight + bias_of(projection_, some[i].word)) * projection_.scale -
                      reference[some[i].row] * (1 / kLog2E);
        store(values, exp(at_most(splat(88), load(values))));
        for (Index i = 0; i < count; ++i) some[i].weight = values[i] / some[i].chance;
      });
    });
  }

 private:
  // A row's share of a tile. `factor` turns its masses into probabilities; at first it is their base-2 logit's shift.
  struct Cell {
    float factor, mass, squares;
    int32_t count;
    Index first;
    uint64_t drawn[kSpan / 64];
  };

  Cell& cell(Index tile, Index row) const { return cells_()[tile * rows + row]; }
  uint16_t* masses(Index tile, Index row) const { return masses_() + (tile * rows + row) * kSpan; }

  // The likely words are mostly the first, so tiles go round the threads in turn.
  template <class F>
  void for_tiles(F work) const {
    parallel(threads, parts_, [&](Index part) {
      for (Index tile = part; tile < tiles; tile += parts_) work(part, tile);
    });
  }

  AELFAST_FLAT void sweep(const Tail& tail, Index part, Range mine) const {
    tail.for_logits(
        part, mine, [&](Index next) { outliers.want(next); },
        [&](Index tile, Index row, float* logits, Vec) {
          const float shift = maximum(outliers.add(tile, row, logits));
          Vec total = {}, squared = {};
#pragma GCC unroll 16
          for (Index i = 0; i < kSpan; i += kLanes) {
            const Shorts rounded = to_bf16(rough_exp2(load(logits + i) - shift));
            store(masses(tile, row) + i, rounded);
            total += from_bf16(rounded), squared += from_bf16(rounded) * from_bf16(rounded);
          }
          cell(tile, row) = {shift, sum(total), sum(squared)};
        });
  }

  void normalise(Index row) {
    float shift = kLowest;
    for (Index tile = 0; tile < tiles; ++tile) shift = __builtin_fmaxf(shift, cell(tile, row).factor);
    thresholds[row] = kHighestThreshold;
    double total = 0;
    for (Index tile = 0; tile < tiles; ++tile) {
      Cell& mine = cell(tile, row);
      mine.factor = __builtin_exp2f(mine.factor - shift), total += mine.factor * mine.mass;
    }
    reference[row] = shift + __builtin_log2f(total), peak[row] = 1 / total, squares[row] = 0;
    for (Index tile = 0; tile < tiles; ++tile) {
      Cell& mine = cell(tile, row);
      mine.factor *= peak[row], squares[row] += mine.factor * mine.factor * mine.squares;
    }
  }

  const Matrix hidden_;
  const Projection projection_;
  const Matrix priorities_;
  const Index parts_;
  const Buffer<uint16_t> masses_;  // In bfloat16, relative to the row's largest in the tile.
  const Buffer<Cell> cells_;
};

}  // namespace
}  // namespace aelfast
