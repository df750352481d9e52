// Choosing among many of the likeliest words: top-k for a large k, and nucleus sampling. A bounded block of rows'
// logits is kept, and each row finds its threshold by bisection, in passes that stay in L2.
#pragma once

#include "sweeps/sweep.h"

namespace aelfast {
namespace {

constexpr Index kKeptBytes = 30 << 20;  // The allocator caches a block of this size.

// Finds the entry at which the running sum of mass(i) passes `fraction` of the total, and turns `fraction` into
// the place within that entry. An entry without mass is never found, unless all are so.
template <class F>
Index locate(Index count, double& fraction, F mass) {
  double total = 0, before = 0;
  for (Index i = 0; i < count; ++i) total += mass(i);
  const double goal = fraction * total;
  Index found = 0;
  for (Index i = 0; i < count; ++i) {
    const double mine = mass(i);
    if (!(mine > 0)) continue;
    found = i, fraction = (goal - before) / mine, before += mine;
    if (before > goal) break;
  }
  return found;
}

// Calls work(thread, row, gaps, log_total) for every row. `gaps` has peak - logit for each word, with infinity for
// NaN, and then NaN to the end of the last tile.
template <class E, class F>
void for_gaps(const Vocabulary& vocabulary, const Matrix& hidden, const Projection& projection, F work) {
  const Index size = vocabulary.tiles * kTile, fitting = kKeptBytes / (4 * size) / kLanes * kLanes;
  const Index most = smaller(kBlock, larger(kLanes, fitting));
  const Floats kept(smaller(hidden.rows, most), size);
  for_blocks(hidden.rows, most, [&](Range block) {
    const auto of = rows_in(block);
    const Logits<E> logits(vocabulary, vocabulary.parts, of(hidden), projection.for_rows(of));
    const Softmax softmax(vocabulary.parts, block.count);
    const auto keep = [&](Index, const Tile& tile, Index first, const Scores& scores, const float*) {
      for (Index row = 0; row < scores.rows; row += kLanes)
        for (Index w = 0; w < scores.words; w += kLanes) {
          Vec square[kLanes];
          for (Index i = 0; i < kLanes; ++i) square[i] = scores.get(w + i, row);
          transpose(square);
          for (Index i = 0; i < smaller(kLanes, scores.rows - row); ++i)
            store(&kept().at<float>(first + row + i, tile.words.first + w), square[i]);
        }
    };
    sweep(vocabulary, logits, softmax, keep, kNothing);

    const Index parts = smaller(vocabulary.threads, block.count);
    parallel(vocabulary.threads, parts, [&](Index part) {
      for (Index row = part; row < block.count; row += parts) {
        const Peak peak = softmax.merged(row);
        float* const gaps = &kept().at<float>(row);
        for (Index w = 0; w < vocabulary.words; w += kLanes) {
          const Vec gap = absolute(peak.peak - load(gaps + w));
          store(gaps + w, gap == gap ? gap : splat(kInfinity));
        }
        for (Index w = vocabulary.words; w < size; ++w) gaps[w] = kNaN;
        work(part, block.first + row, gaps, peak.log_total());
      }
    });
  });
}

// The sum of weight(value) over the values up to `limit`, in whole `tiles`.
template <class F>
AELFAST_FLAT double weight_up_to(float limit, const float* values, Index tiles, F weight) {
  constexpr Index kRun = 8;  // Tiles to a float32 sum.
  double total = 0;
  for (Index first = 0; first < tiles; first += kRun) {
    Vec sums[5] = {};
    for (Index w = first * kTile; w < smaller(tiles, first + kRun) * kTile; w += 5 * kLanes)
#pragma GCC unroll 5
      for (int i = 0; i < 5; ++i) {
        const Vec some = load(values + w + i * kLanes);
        sums[i] = some <= limit ? sums[i] + weight(some) : sums[i];
      }
    total += sum(sums[0] + sums[1] + sums[2] + sums[3] + sums[4]);
  }
  return total;
}

// The least limit from 0 to `most` up to which the values weigh more than `goal`, or `most` if there is none. It may
// stop at a higher one, where they weigh at most goal + slack. Such floats are in the order of their bits.
template <class F>
float weighted_quantile(const float* values, Index tiles, float most, double goal, double slack, F weight) {
  uint32_t low = 0, high = load<uint32_t>(&most);
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    const double found = weight_up_to(load<float>(&middle), values, tiles, weight);
    found > goal ? high = middle : low = middle + 1;
    if (found > goal && found <= goal + slack) break;
  }
  return load<float>(&high);
}

struct Ranked {
  uint32_t gap, word;  // The gap's bits.
};

// A stable radix sort by gap. `spare` has as much room as `items`.
inline void sort_by_gap(Ranked* items, Ranked* spare, Index count) {
  uint32_t starts[4][257] = {};
  for (Index i = 0; i < count; ++i)
    for (int digit = 0; digit < 4; ++digit) ++starts[digit][(items[i].gap >> 8 * digit & 255) + 1];
  for (int digit = 0; digit < 4; ++digit) {
    Ranked *const from = digit % 2 ? spare : items, *const to = digit % 2 ? items : spare;
    for (int byte = 0; byte < 256; ++byte) starts[digit][byte + 1] += starts[digit][byte];
    for (Index i = 0; i < count; ++i) to[starts[digit][from[i].gap >> 8 * digit & 255]++] = from[i];
  }
}

template <class E>
void topk_by_selection(int threads, const Matrix& hidden, const Projection& projection, const Matrix& log_probs,
                       const Matrix& ids) {
  const Vocabulary vocabulary(threads, projection.weight.rows);
  const Index k = ids.cols, words = vocabulary.words;
  const Buffer<Ranked> scratch(2 * words, smaller(threads, hidden.rows));
  for_gaps<E>(vocabulary, hidden, projection, [&](Index part, Index row, const float* gaps, float log_total) {
    // Sorting a few more words costs less than another pass.
    const double slack = k / 8 + words / 128;
    const float limit = weighted_quantile(gaps, vocabulary.tiles, kInfinity, k - 1, slack, [](Vec) { return 1.0f; });
    Ranked* const best = scratch(part);
    Index count = 0;
    for (Index first = 0; first < words; first += 32) {
      uint32_t beyond = 0;
      for (Index i = 0; i < 32; i += kLanes) beyond |= uint32_t(lanes_above(load(gaps + first + i), splat(limit))) << i;
      for (uint32_t within = ~beyond; within; within &= within - 1)
        if (const Index w = first + __builtin_ctz(within); w < words)
          best[count++] = {load<uint32_t>(gaps + w), uint32_t(w)};
    }
    sort_by_gap(best, best + words, count);
    for (Index i = 0; i < k; ++i)
      log_probs.at<float>(row, i) = -load<float>(&best[i].gap) - log_total, ids.at<Index>(row, i) = best[i].word;
  });
}

template <class E>
void sample_nucleus(int threads, Matrix hidden, Projection projection, double top_p, Matrix uniform, Matrix log_probs,
                    Matrix ids) {
  const Vocabulary vocabulary(threads, projection.weight.rows);
  const Index tiles = vocabulary.tiles;
  const Buffer<float> scratch(tiles * (kTile + 1), smaller(threads, hidden.rows));
  for_gaps<E>(vocabulary, hidden, projection, [&](Index part, Index row, const float* gaps, float log_total) {
    float *const masses = scratch(part), *const sums = masses + tiles * kTile;
    for (Index w = 0; w < tiles * kTile; w += kLanes) store(masses + w, exp(-load(gaps + w)));
    // A word is kept if it and the less likely ones hold more than 1 - top_p.
    const double dropped = (1 - top_p) * __builtin_exp(log_total);
    const float least = weighted_quantile(masses, tiles, 1, dropped, 0, [](Vec mass) { return mass; });
    double total = 0;
    for (Index tile = 0; tile < tiles; ++tile) {
      Vec kept = {};
      for (Index w = tile * kTile; w < (tile + 1) * kTile; w += kLanes) {
        const Vec mass = load(masses + w);
        kept += mass >= least ? mass : Vec{};
      }
      total += sums[tile] = sum(kept);
    }
    double fraction = uniform.at<double>(row);
    const Index first = kTile * locate(tiles, fraction, [&](Index tile) { return sums[tile]; });
    const Index word =
        first + locate(kTile, fraction, [&](Index w) { return masses[first + w] >= least ? masses[first + w] : 0; });
    ids.at<Index>(row) = word;
    log_probs.at<float>(row) = log_total == log_total ? -gaps[word] - __builtin_log(total) : kNaN;
  });
}

}  // namespace
}  // namespace aelfast
