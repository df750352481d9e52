// The loss's gradients from a tile whose probabilities are all small: its two matmuls run in 8 bits, at twice the
// speed. The logits, the bias's gradient and the targets' own terms stay exact.
#pragma once

#include "matmul/int8.h"
#include "sweeps/probability_cache.h"
#include "sweeps/sums.h"

namespace aelfast {
namespace {

class Int8Gradients {
 public:
  Int8Gradients(const Vocabulary& vocabulary, const Matrix& x, const Matrix& weight, const LogitGradients& d_logits,
                const Gradients& to, bool accumulate)
      : x_(x),
        weight_(weight),
        d_logits_(d_logits),
        to_(to),
        accumulate_(accumulate),
        x_bytes_(ByteTile::size(x.cols, x.rows)),
        weight_bytes_(ByteTile::size(x.cols, kTile), vocabulary.parts),
        by_word_(kTile * kStride, vocabulary.parts),
        by_row_(kTile / 4 * padded(kBlock), vocabulary.parts),
        raw_(kBand, x.cols, vocabulary.parts) {
    // The rounding of a product errs by at most this times the two operands' squared norms.
    constexpr float kNoise = 1.0f / (3 * 127 * 127);
    // A gradient is about as large as its targets' terms. Tile t may use 1 / (t + 1) of this unit of error.
    const float unit = kBudget * kBudget / kNoise / (1 + __builtin_logf(vocabulary.tiles));
    for (Index row = 0; row < x.rows; ++row) {
      const Row state(x, row), word(weight, d_logits.target[row]);
      const float square = d_logits.at_target[row] * d_logits.at_target[row] * unit;
      for_weight_ += square * dot(state, state), for_hidden_ += square * dot(word, word);
    }
    x_energy_ = ByteTile(x_bytes_(), x.cols, x.rows).fill(x);
  }

  // Does nothing, and returns false, if the error would be over budget.
  AELFAST_FLAT bool take(Index part, const Tile& tile, const ProbabilityCache<BF16>& cache,
                         const WordSum<BF16>& d_hidden, Prefetcher& prefetcher) const {
    alignas(64) float factors[kBlock], steps[kBlock];
    Vec squares = {};
    for (Index row = 0; row < x_.rows; row += kLanes) {
      const Summary& summary = cache.summary(tile.index, row / kGroup);
      const Vec factor = d_logits_.factor(summary, row), floor = absolute(load(d_logits_.floor + row));
      const Vec most = absolute(factor) * load(summary.most + row % kGroup) + floor;
      squares += most * (absolute(factor) * load(summary.sums + row % kGroup) + float(kTile) * floor);
      store(factors + row, factor), store(steps + row, at_least(splat(1e-30f), most) / 126);
    }
    const float energy = sum(squares) * (tile.index + 1);
    if (to_.weight && !(energy * x_energy_ <= for_weight_)) return false;
    const ByteTile weights(weight_bytes_(part), x_.cols, tile.words.count);
    if (to_.hidden && !(energy * weights.fill(tile.of(weight_)) <= for_hidden_)) return false;

    float word_steps[kTile], totals[kTile];
    quantize_gradients(part, tile, cache, factors, steps, word_steps, totals);
    if (to_.weight) prefetcher.want(tile.of(to_.weight));
    for (Index group = 0; tile.next.count && group * kGroup < x_.rows; ++group)
      prefetcher.want(cache.masses(tile.next.first / kTile, group));
    if (to_.hidden) {
      prefetcher.want(tile.coming(weight_, 0, 1));
      multiply(part, x_.rows, {by_row_(part), 1, padded(kBlock)}, weights, steps, true, prefetcher, to_.weight ? 6 : 0,
               [&](Index row) { return d_hidden.sum(part, row); });
    }
    if (to_.weight)
      multiply(part, tile.words.count, {by_word_(part), kStride, 1}, ByteTile(x_bytes_(), x_.cols, x_.rows), word_steps,
               accumulate_, prefetcher, 0, [&](Index w) { return Row(to_.weight, tile.words.first + w); });

    for (Index row = 0; row < x_.rows; ++row) {
      const Index word = d_logits_.target[row];
      if (!tile.has(word)) continue;
      totals[word - tile.words.first] -= d_logits_.pull[row];
      if (to_.weight) add(Row(x_, row), Row(to_.weight, word), -d_logits_.pull[row]);
      if (to_.hidden) {
        const Row sum = d_hidden.sum(part, row), own(weight_, word);
        sum.fill([&](Index i) { return sum.get(i) - d_logits_.pull[row] * rounded<BF16>(own.get(i)); });
      }
    }
    if (to_.bias) {
      const Row from(totals, tile.words.count), to = Row(to_.bias, 0).part(tile.words.first, tile.words.count);
      accumulate_ ? add(from, to) : copy(from, to);
    }
    return true;
  }

 private:
  // A bound on the relative error of a gradient. Stock bfloat16 errs by more, and this bound is seldom half reached.
  static constexpr float kBudget = 0.002f;
  static constexpr Index kStride = padded(kBlock / 4);

  // The logits' gradients as bytes twice over: with a step for each word, and with the `steps` of the rows.
  AELFAST_INLINE void quantize_gradients(Index part, const Tile& tile, const ProbabilityCache<BF16>& cache,
                                         const float* factors, const float* steps, float* word_steps,
                                         float* totals) const {
    const Index lanes = round_up(x_.rows, kLanes);
    alignas(64) float values[4][kBlock], inverses[kBlock];
    for (Index row = 0; row < lanes; row += kLanes) store(inverses + row, 1 / load(steps + row));
    for (Index first = 0; first < tile.words.count; first += 4) {
      for (Index i = 0, w = first; i < 4; ++i, ++w) {
        if (w >= tile.words.count) {
          memset(values[i], 0, sizeof values[i]);
          continue;
        }
        Vec total = {}, most = {};
        for (Index start = 0; start < lanes; start += kGroup) {
          const char* const masses = cache.masses(tile.index, start / kGroup).address(w);
#pragma GCC unroll 4
          for (Index row = start; row < smaller(lanes, start + kGroup); row += kLanes) {
            const Vec mass = from_bf16(load<Shorts>(masses + 2 * (row - start)));
            const Vec gradient = mass * load(factors + row) - load(d_logits_.floor + row);
            store(values[i] + row, gradient);
            total += gradient, most = at_least(most, absolute(gradient));
          }
        }
        totals[w] = sum(total);
        word_steps[w] = to_bytes(Row(values[i], lanes), most, kOtherTurn * w, by_word_(part) + w * kStride);
      }
      for (Index row = 0; to_.hidden && row < lanes; row += kLanes)
        store(by_row_(part) + first / 4 * padded(kBlock) + row,
              interleaved_bytes(first, row, [&](Index i) { return load(values[i] + row) * load(inverses + row); }));
    }
  }

  // Writes or adds left @ right to the float32 rows to(row). `later` bands follow.
  template <class F>
  AELFAST_INLINE void multiply(Index part, Index rows, const Left& left, const ByteTile tile, const float* steps,
                               bool accumulate, Prefetcher& prefetcher, Index later, F to) const {
    const Index whole = x_.cols / kLanes * kLanes;
    for (Index b = 0, bands = chunks(rows, kBand); b < bands; ++b) {
      const Range band = share(rows, b, bands, 6);
      tile.multiply(band.count, {left.data + band.first * left.row_step, left.row_step, left.depth_step}, raw_(part),
                    prefetcher, bands - b + later);
      for (Index r = 0; r < band.count; ++r) {
        const float *const raw = (const float*)raw_(part).address(r), step = steps[band.first + r];
        float* const sums = (float*)to(band.first + r).data;
        for (Index i = 0; i < whole; i += kLanes)
          store(sums + i, tile.value(raw, i) * step + (accumulate ? load(sums + i) : Vec{}));
        if (const Index bytes = 4 * (x_.cols - whole))
          store_part(sums + whole, bytes,
                     tile.value(raw, whole) * step + (accumulate ? load_part<Vec>(sums + whole, bytes) : Vec{}));
      }
    }
  }

  const Matrix x_, weight_;
  const LogitGradients& d_logits_;
  const Gradients to_;
  const bool accumulate_;
  const Buffer<float> x_bytes_, weight_bytes_, by_word_, by_row_;
  const Floats raw_;
  float x_energy_, for_weight_ = 0, for_hidden_ = 0;
};

}  // namespace
}  // namespace aelfast
