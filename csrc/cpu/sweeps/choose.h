// Choosing words: the k likeliest, or one at random.
#pragma once

#include "sweeps/selection.h"

namespace aelfast {
namespace {

struct Candidate {
  float logit;
  Index word;

  bool worse_than(const Candidate& other) const {
    return logit < other.logit || (logit == other.logit && word > other.word);
  }
};

// The best k candidates so far, as a heap with the worst on top.
struct Best {
  Candidate* heap;
  Index k;

  void start() const {
    for (Index i = 0; i < k; ++i) heap[i] = {-kInfinity, INT64_MAX};
  }

  bool could_take(float logit) const { return logit > heap[0].logit || heap[0].word == INT64_MAX; }

  void offer(Candidate candidate) const {
    if (candidate.logit != candidate.logit) candidate.logit = -kInfinity;
    if (heap[0].worse_than(candidate)) replace_worst(candidate);
  }

  // Empties the heap into `row` of the results, best first.
  void write(const Matrix& log_probs, const Matrix& ids, Index row, float peak, float log_total) {
    while (k--) {
      log_probs.at<float>(row, k) = (heap[0].logit - peak) - log_total, ids.at<Index>(row, k) = heap[0].word;
      replace_worst(heap[k]);
    }
  }

  void replace_worst(const Candidate candidate) const {
    Index at = 0;
    for (Index child = 1; child < k; at = child, child = 2 * at + 1) {
      child += child + 1 < k && heap[child + 1].worse_than(heap[child]);
      if (!heap[child].worse_than(candidate)) break;
      heap[at] = heap[child];
    }
    heap[at] = candidate;
  }
};

constexpr Index kMostInHeap = 128;  // For a larger k, selection is faster.

template <class E>
void topk(int threads, Matrix hidden, Projection projection, Matrix log_probs, Matrix ids) {
  const Index k = ids.cols;
  if (k > kMostInHeap) return topk_by_selection<E>(threads, hidden, projection, log_probs, ids);
  const Vocabulary vocabulary(threads, projection.weight.rows);
  for_blocks(hidden.rows, kBlock, [&](Range block) {
    const auto of = rows_in(block);
    const Logits<E> logits(vocabulary, vocabulary.parts, of(hidden), projection.for_rows(of));
    const Softmax softmax(vocabulary.parts, block.count);
    const Buffer<Candidate> heaps(block.count * k, vocabulary.parts);
    const auto best = [&](Index part, Index row) { return Best{heaps(part) + row * k, k}; };
    for (Index part = 0; part < vocabulary.parts; ++part)
      for (Index row = 0; row < block.count; ++row) best(part, row).start();

    const auto collect = [&](Index part, const Tile& tile, Index first, const Scores& scores, const float* maxima) {
      for (Index row = 0; row < scores.rows; ++row)
        if (const Best mine = best(part, first + row); mine.could_take(maxima[row]))
          for (Index w = 0; w < scores.words; ++w)
            if (!(scores.at(w, row) < mine.heap[0].logit)) mine.offer({scores.at(w, row), tile.words.first + w});
    };
    sweep(vocabulary, logits, softmax, collect, kNothing);

    for_rows(threads, block.count, [&](Index row) {
      Best all = best(0, row);
      for (Index part = 1; part < vocabulary.parts; ++part)
        for (Index i = 0; i < k; ++i) all.offer(best(part, row).heap[i]);
      const Peak peak = softmax.merged(row);
      all.write(log_probs, ids, block.first + row, peak.peak, peak.log_total());
    });
  });
}

// The sweep keeps each tile's mass. Only the tile that a row's random number falls in is formed again.
template <class E>
void sample(int threads, Matrix hidden, Projection projection, Matrix uniform, Matrix log_probs, Matrix ids) {
  struct Mass {
    float peak, sum;
  };
  const Vocabulary vocabulary(threads, projection.weight.rows);
  for_blocks(hidden.rows, kBlock, [&](Range block) {
    const auto of = rows_in(block);
    const Logits<E> logits(vocabulary, threads, of(hidden), projection.for_rows(of));
    const Softmax softmax(vocabulary.parts, block.count);
    const Buffer<Mass> masses(block.count, vocabulary.tiles);
    sweep(vocabulary, logits, softmax, kNothing,
          [&](Index part, const Tile& tile, Index first, const Scores& scores, const float* sums) {
            for (Index row = 0; row < scores.rows; ++row) {
              const Peak peak = softmax.of(part, first + row);
              masses(tile.index)[first + row] = {peak.peak, sums[row] + tile.has(peak.top)};
            }
          });

    const Index parts = smaller(threads, chunks(block.count, kLanes));
    parallel(threads, parts, [&](Index part) {
      for (Index first = part * kLanes; first < block.count; first += parts * kLanes) {
        const Index lanes = smaller(kLanes, block.count - first);
        Index tiles[kLanes];
        double fractions[kLanes];
        Peak peaks[kLanes];
        for (Index lane = 0; lane < lanes; ++lane) {
          peaks[lane] = softmax.merged(first + lane);
          fractions[lane] = uniform.at<double>(block.first + first + lane);
          double seen = kNaN, factor = 0;  // The peak seldom changes from one tile to the next.
          tiles[lane] = locate(vocabulary.tiles, fractions[lane], [&](Index tile) {
            const Mass mass = masses(tile)[first + lane];
            if (mass.peak != seen) seen = mass.peak, factor = __builtin_exp(seen - peaks[lane].peak);
            return mass.sum * factor;
          });
        }
        for (Index lead = 0; lead < lanes; ++lead) {
          if (tiles[lead] < 0) continue;
          const Tile tile = vocabulary.tile(tiles[lead]);
          const Scores scores = logits.vector(part, tile, first);
          for (Index lane = lead; lane < lanes; ++lane) {
            if (tiles[lane] != tile.index) continue;
            float gaps[kTile] = {}, words[kTile];
            for (Index w = 0; w < scores.words; ++w) gaps[w] = scores.at(w, lane) - peaks[lane].peak;
            for (Index w = 0; w < scores.words; w += kLanes) store(words + w, exp(load(gaps + w)));
            const Index w = locate(scores.words, fractions[lane], [&](Index i) { return words[i]; });
            ids.at<Index>(block.first + first + lane) = tile.words.first + w;
            log_probs.at<float>(block.first + first + lane) = gaps[w] - peaks[lane].log_total();
            tiles[lane] = -1;
          }
        }
      }
    });
  });
}

}  // namespace
}  // namespace aelfast
