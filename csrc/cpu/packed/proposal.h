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

// Words whose exact rows stay in L2 while every row of the batch takes those it has drawn. Before AVX-512, L2 is small.
constexpr Index kGathered = kLanes == 16 ? kSpan : 64;

// A word that a row has drawn.
struct Entry {
  int32_t word, row;
  float chance, weight;
};

struct Sample {
  Entry* entries;  // By group of kGathered words, then row, then word.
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
    TileStats worst = {}, typical = {};
    for (Index tile = 0, tiles = pack.weight.stats.rows; tile < tiles; ++tile) {
      const TileStats& stats = stats_of(pack.weight, tile);
      worst.step = __builtin_fmaxf(worst.step, stats.step), typical.step += stats.step / tiles;
      worst.radius = __builtin_fmaxf(worst.radius, stats.radius), typical.radius += stats.radius / tiles;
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
        mine.worst_noise = __builtin_sqrtf(rounding_variance(worst, length, most / I8::kLevels)) * scale;
        mine.noise = __builtin_sqrtf(rounding_variance(typical, length, most / I8::kLevels)) * scale;
        mine.noise = mine.noise < mine.worst_noise / 3 ? mine.worst_noise / 3 : mine.noise;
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

  // The hidden rows with zeros for their outliers.
  const Matrix& rest() const { return rest_; }
  // The standard deviation of an 8-bit logit from those, at the coarsest word of a typical tile and of any.
  float noise(Index row) const { return rows_()[row].noise; }
  float worst_noise(Index row) const { return rows_()[row].worst_noise; }

  void want(Index tile) const {
    for (Index col = 0; col < rest_.cols; ++col)
      if (used_()[col]) fetch_row(transposed_, tile * rest_.cols + col);
  }

  // Sets `logits` to a tile's base-2 logits: those of `rest`, and the outliers' share. Returns the largest.
  AELFAST_INLINE float add(Index tile, Index row, const TileLogits& rest, Vec (&logits)[kSpan / kLanes]) const {
    constexpr Index kHeld = kRegisters / 2;
    const Features& mine = rows_()[row];
    Vec most[2] = {splat(kLowest), splat(kLowest)};
#pragma GCC unroll 1
    for (Index first = 0; first < kSpan; first += kHeld * kLanes) {
      Vec sums[kHeld];
#pragma GCC unroll 16
      for (int v = 0; v < kHeld; ++v) sums[v] = rest.get(first + v * kLanes);
      with_dtype(transposed_.slice(tile * rest_.cols, rest_.cols), [&](const Matrix& columns) {
        for (Index i = 0; i < mine.count; ++i) {
          const Row column = Row(columns, mine.columns[i]).part(first, kHeld * kLanes);
#pragma GCC unroll 16
          for (int v = 0; v < kHeld; ++v) sums[v] += mine.values[i] * column.get(v * kLanes);
        }
      });
#pragma GCC unroll 16
      for (int v = 0; v < kHeld; ++v)
        logits[first / kLanes + v] = sums[v], most[v % 2] = at_least(sums[v], most[v % 2]);
    }
    return maximum(at_least(most[0], most[1]));
  }

 private:
  struct Features {
    Index count, columns[kMost];
    float values[kMost], noise, worst_noise;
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
        masses_(tiles * rows * kSpan / 2),
        cells_(tiles * rows) {
    const Tail tail(threads, outliers.rest(), projection, pack.weight);
    parallel(threads, parts_, [&](Index part) { sweep(tail, part, share(tiles, part, parts_)); });
    for_rows(threads, rows, [&](Index row) { normalise(row); });
  }

  const int threads;
  const Index rows, tiles;
  const Outliers outliers;
  // For each row: the base-2 logarithm of its total mass, its largest probability, and the sum of their squares.
  float reference[kTailBlock], peak[kTailBlock], squares[kTailBlock];
  // For the caller to set. A row with an infinite threshold draws nothing. Any word whose probability is above
  // `certain_from` is drawn, and a row's phase shifts the words' random numbers.
  float thresholds[kTailBlock], certain_from[kTailBlock], phases[kTailBlock] = {};

  // Under a larger error, a likely word could pass for a rare one.
  bool usable(Index row) const { return outliers.worst_noise(row) <= 0.7f && reference[row] - reference[row] == 0; }

  float probability(Index row, Index word) const {
    const Index v = word % kSpan / kLanes;
    const uint32_t pair = masses(word / kSpan, row)[v / 2 * kLanes + word % kLanes];
    const uint32_t bits = v % 2 ? pair & kHighHalf : pair << 16;
    return load<float>(&bits) * cell(word / kSpan, row).factor;
  }

  float peak_in(Index tile, Index row) const { return cell(tile, row).factor; }

  // The variance that `threshold` would leave in the rows' total masses, summed.
  AELFAST_FLAT double variance(float threshold) const {
    const Buffer<double> totals(1, parts_);
    for_tiles([&](Index part, Index tile) {
      Vec total[4] = {};
      for (Index row = 0; row < rows; ++row)
#pragma GCC unroll 32
        for (Index v = 0; v < kSpan / kLanes; ++v) {
          const Vec p = masses_at(masses(tile, row), v) * cell(tile, row).factor;
          total[v % 4] += p * at_least(Vec{}, threshold - p);
        }
      *totals(part) = (tile < parts_ ? 0 : *totals(part)) + sum((total[0] + total[1]) + (total[2] + total[3]));
    });
    for (Index part = 1; part < parts_; ++part) *totals(0) += *totals(part);
    return *totals(0);
  }

  // Draws words under the `thresholds`, and returns how many. A row that would have over `most` gets none, and an
  // infinite threshold.
  AELFAST_FLAT Index draw(Index most) {
    const Buffer<Index> counts(rows, parts_);
    for (Index part = 0; part < parts_; ++part) memset(counts(part), 0, rows * sizeof(Index));
    for_tiles([&](Index part, Index tile) {
      const float* const uniforms = &priorities_.at<float>(kUniform, tile * kSpan);
      const float* const sizes = &priorities_.at<float>(kSize, tile * kSpan);
      for (Index row = 0; row < rows; ++row) {
        Cell& mine = cell(tile, row);
        mine.count = 0;
        if (thresholds[row] == kInfinity) continue;
        const float factor = mine.factor, inverse = 1 / thresholds[row], phase = phases[row], from = certain_from[row];
        const uint32_t* const pairs = masses(tile, row);
#pragma GCC unroll 4
        for (Index first = 0; first < kSpan; first += 64) {
          uint64_t drawn = 0;
#pragma GCC unroll 16
          for (Index i = 0; i < 64; i += kLanes) {
            const Vec p = masses_at(pairs, (first + i) / kLanes) * factor;
            const Vec chance = p > from ? splat(2) : p * inverse * load(sizes + first + i);
            drawn |= uint64_t(lanes_above(chance, fraction(load(uniforms + first + i) + phase))) << i;
          }
          mine.drawn[first / 64] = drawn, mine.count += __builtin_popcountll(drawn);
        }
        counts(part)[row] += mine.count;
      }
    });
    for (Index part = 1; part < parts_; ++part)
      for (Index row = 0; row < rows; ++row) counts(0)[row] += counts(part)[row];
    Index total = 0;
    for (Index tile = 0; tile < tiles; ++tile)
      for (Index row = 0; row < rows; ++row) {
        Cell& mine = cell(tile, row);
        if (counts(0)[row] > most) mine.count = 0, thresholds[row] = kInfinity;
        mine.first = total, total += mine.count;
      }
    return total;
  }

  // After `draw`, fills a sample of its size. A weight is the exact mass over the proposal's total, over the chance.
  AELFAST_FLAT void weigh(const Sample& sample) const {
    for_tiles([&](Index, Index tile) {
      Entry* to = sample.entries + cell(tile, 0).first;
      for (Index group = 0; group < kSpan; group += kGathered)
        for (Index row = 0; row < rows; ++row)
          for (Index first = group; cell(tile, row).count && first < group + kGathered; first += 64)
            for (uint64_t left = cell(tile, row).drawn[first / 64]; left; left &= left - 1) {
              const Index word = tile * kSpan + first + __builtin_ctzll(left);
              const float p = probability(row, word), chance = p * priorities_.at<float>(kSize, word) / thresholds[row];
              *to++ = {int32_t(word), int32_t(row), chance < 1 && p <= certain_from[row] ? chance : 1, 0};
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

  // Masses are cut to 16 bits, and two vectors of them share one: the first has the low halves.
  static constexpr uint32_t kHighHalf = 0xffff0000;
  uint32_t* masses(Index tile, Index row) const { return masses_() + (tile * rows + row) * kSpan / 2; }
  static AELFAST_INLINE Vec masses_at(const uint32_t* pairs, Index vector) {
    const Bits both = load<Bits>(pairs + vector / 2 * kLanes);
    return (Vec)(vector % 2 ? both & kHighHalf : both << 16);
  }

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
        [&](Index tile, Index row, const TileLogits& rest) {
          Vec logits[kSpan / kLanes], total = {}, squared[2] = {};
          const float shift = outliers.add(tile, row, rest, logits);
          uint32_t* const pairs = masses(tile, row);
#pragma GCC unroll 16
          for (Index v = 0; v < kSpan / kLanes; v += 2) {
            const auto cut = [&](Vec logit) { return (Vec)((Bits)rough_exp2(logit - shift) & kHighHalf); };
            const Vec low = cut(logits[v]), high = cut(logits[v + 1]);
            store(pairs + v / 2 * kLanes, (Bits)low >> 16 | (Bits)high);
            total += low + high, squared[0] += low * low, squared[1] += high * high;
          }
          cell(tile, row) = {shift, sum(total), sum(squared[0] + squared[1])};
        });
  }

  void normalise(Index row) {
    float shift = kLowest;
    for (Index tile = 0; tile < tiles; ++tile) shift = __builtin_fmaxf(shift, cell(tile, row).factor);
    thresholds[row] = kHighestThreshold, certain_from[row] = kInfinity;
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
  const Buffer<uint32_t> masses_;  // Relative to the row's largest in the tile.
  const Buffer<Cell> cells_;
};

}  // namespace
}  // namespace aelfast
