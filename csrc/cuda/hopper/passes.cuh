// What each sweep makes of a tile's scores. Logits are in base 2. The Triton kernel that is named beside each
// pass documents its inputs and results.
//
// `weigh` turns a thread's scores into the factors of the tile's rows. Its `vectors` and `first`, the id of the
// tile's first row, are already moved to the thread's own column. `store` gets a row's place in the results, or -1.
#pragma once

#include <cfloat>

#include "kernel.cuh"

namespace aelfast::hopper {

constexpr float kLog2E = 1.4426950408889634f;

// Sets each row's value at the id `skipped` to `value`. Few tiles have that id.
template <int kWays, int kCount>
AELFAST_DEVICE void leave_out(float (&values)[kCount], const int (&skipped)[2], int first, float value) {
  const unsigned places[2] = {static_cast<unsigned>(skipped[0] - first), static_cast<unsigned>(skipped[1] - first)};
  if (!__any_sync(kAllLanes, places[0] < 2 * kWays * kCount || places[1] < 2 * kWays * kCount)) return;
  AELFAST_UNROLLED(i, kCount) values[i] = places[row_of(i)] == kWays * column_of(i) ? value : values[i];
}

// The entry of a tile's vector that goes with a thread's i-th score.
template <int kWays = 1>
AELFAST_DEVICE float entry(const float* vector, int i) {
  if constexpr (kWays > 1) return vector[kWays * column_of(i)];
  const float2 pair = *reinterpret_cast<const float2*>(vector + column_of(i - i % 2));
  return i % 2 ? pair.y : pair.x;
}

// A record ends in a sector of statistics.
AELFAST_DEVICE float4& statistics(float* record, int size) { return *reinterpret_cast<float4*>(record + size - 8); }

// The passes that hold hidden rows and stream the words with their biases.
struct OverWords {
  static constexpr int kVectors = 1;
  static AELFAST_DEVICE const float* vector(const Sweep& sweep, int) { return sweep.biases; }
};

// forward_sweep: an online softmax that sums the embedding (D > 0) or, for the loss, the weight.
template <int H, int D>
struct Forward : OverWords {
  static constexpr int kWidths[2] = {H, D}, kSummed = D > 0, kTile = D > 0 ? 32 : 64, kWays = D > 0 ? 2 : 1;
  static constexpr bool kPulls = false, kInRollouts = D > 0;
  static constexpr bool kInRegisters = H / 4 + kWidths[kSummed] / 2 <= 160;
  // How far a logit may pass `peak` before the sums are rescaled. An embedding needs its top word's factor to be 1.
  static constexpr float kSlack = D > 0 ? 0.0f : 8.0f;

  float scale, peak[2] = {-FLT_MAX, -FLT_MAX}, mass[2] = {}, shrink[2];
  float best[2] = {-FLT_MAX, -FLT_MAX};  // This thread's highest logit.
  int word[2] = {};                      // That logit's word or, for the loss, the target.
  bool grew;

  AELFAST_DEVICE Forward(const Sweep& sweep, const int64_t (&rows)[2]) : scale(sweep.scale * kLog2E) {
    if constexpr (D == 0) AELFAST_UNROLLED(half, 2) word[half] = rows[half] < 0 ? -1 : sweep.skipped[rows[half]];
  }

  AELFAST_DEVICE void weigh(float (&logits)[kTile / 2], const float*, const float* biases, int first) {
    AELFAST_UNROLLED(i, kTile / 2) logits[i] = fmaf(logits[i], scale, entry<kWays>(biases, i));
    if constexpr (D == 0) leave_out<kWays>(logits, word, first, -INFINITY);
    float highest[2] = {-INFINITY, -INFINITY};
    AELFAST_UNROLLED(i, kTile / 2) highest[row_of(i)] = fmaxf(highest[row_of(i)], logits[i]);
    if constexpr (D > 0) track_top(logits, highest, first);
    grew = __any_sync(kAllLanes, highest[0] > peak[0] + kSlack || highest[1] > peak[1] + kSlack);
    if (grew) {
      AELFAST_UNROLLED(half, 2) {
        const float grown = fmaxf(peak[half], row_reduce(highest[half], [](float a, float b) { return fmaxf(a, b); }));
        shrink[half] = exp2_approx(peak[half] - grown);
        peak[half] = grown, mass[half] *= shrink[half];
      }
    }
    AELFAST_UNROLLED(i, kTile / 2) mass[row_of(i)] += logits[i] = exp2_approx(logits[i] - peak[row_of(i)]);
  }

  AELFAST_DEVICE void track_top(const float (&logits)[kTile / 2], const float (&highest)[2], int first) {
    int columns[2] = {};
    AELFAST_UNROLLED(back, kTile / 2) {
      const int i = kTile / 2 - 1 - back;
      if (logits[i] == highest[row_of(i)]) columns[row_of(i)] = kWays * column_of(i);
    }
    AELFAST_UNROLLED(half, 2) {
      if (highest[half] > best[half] || (highest[half] == best[half] && first < word[half]))
        best[half] = highest[half], word[half] = first + columns[half];
    }
  }

  template <int kCount>
  AELFAST_DEVICE void rescale(float (&sums)[kCount]) const {
    if (grew) AELFAST_UNROLLED(i, kCount) sums[i] *= shrink[row_of(i)];
  }

  template <int kCount>
  AELFAST_DEVICE void store(const Sweep& sweep, const float (&sums)[kCount], int half, int64_t place, int shift) const {
    const float total = row_sum(mass[half]);
    int top = 0;
    if constexpr (D > 0)
      top = row_reduce(best[half] == peak[half] ? word[half] : INT32_MAX, [](int a, int b) { return least(a, b); });
    if (place < 0) return;
    float* record = sweep.records + place * sweep.record_size;
    store_row(record, sweep.streamed[kSummed].width, sums, half, 1.0f, D > 0 ? shift : 0);
    if (own_column() == 0) statistics(record, sweep.record_size) = float4{peak[half], total, __int_as_float(top), 0.0f};
  }
};

// backward_sweep: the gradient of an expected embedding's hidden rows. The pulls are grad * embedding^T.
template <int H, int D>
struct Backward : OverWords {
  static constexpr int kWidths[2] = {H, D}, kSummed = 0, kTile = 32, kWays = 2;
  static constexpr bool kPulls = true, kInRollouts = true, kInRegisters = H <= 208;

  float scale, log_mass[2] = {}, centre[2] = {}, total[2] = {};
  int top[2] = {};

  AELFAST_DEVICE Backward(const Sweep& sweep, const int64_t (&rows)[2]) : scale(sweep.scale * kLog2E) {
    const Matrix grad = sweep.held[1];
    AELFAST_UNROLLED(half, 2) {
      const int64_t row = rows[half] < 0 ? 0 : rows[half];
      log_mass[half] = sweep.lse[row] * kLog2E, top[half] = sweep.skipped[row];
      const float* expected = sweep.expected + row * grad.width;
      AELFAST_UNROLLED(i, D / 16) {
        const int column = 16 * i + 2 * own_column(), inside = least(column, grad.width - 4);
        const float4 e = *reinterpret_cast<const float4*>(expected + inside);
        const uint2 g = *reinterpret_cast<const uint2*>(grad.data + row * grad.stride + inside);
        const float dot = e.x * __uint_as_float(g.x << 16) + e.y * __uint_as_float(g.x & 0xffff0000) +
                          e.z * __uint_as_float(g.y << 16) + e.w * __uint_as_float(g.y & 0xffff0000);
        centre[half] += column == inside ? dot : 0.0f;
      }
      centre[half] = row_sum(centre[half]);
    }
  }

  AELFAST_DEVICE void weigh(float (&scores)[kTile / 2], const float* pulls, const float* biases, int first) {
    AELFAST_UNROLLED(i, kTile / 2) {
      const float logit = fmaf(scores[i], scale, entry<kWays>(biases, i));
      scores[i] = exp2_approx(logit - log_mass[row_of(i)]) * (pulls[i] - centre[row_of(i)]);
    }
    leave_out<kWays>(scores, top, first, 0.0f);
    AELFAST_UNROLLED(i, kTile / 2) total[row_of(i)] += scores[i];
  }

  AELFAST_DEVICE void rescale(float*) const {}

  AELFAST_DEVICE void store(const Sweep& sweep, const float (&sums)[H / 2], int half, int64_t place, int) const {
    const float others = row_sum(total[half]);
    if (place < 0) return;
    float* record = sweep.records + place * sweep.record_size;
    store_row(record, sweep.streamed[0].width, sums, half, 1.0f);
    if (own_column() == 0) statistics(record, sweep.record_size) = float4{others, centre[half], 0.0f, 0.0f};
  }
};

// table_sweep for the loss: holds words, and streams the hidden rows with their four `terms`.
template <int H>
struct LossWeight {
  static constexpr int kWidths[2] = {H, 0}, kSummed = 0, kTile = 64, kWays = 1, kVectors = 4;
  static constexpr bool kPulls = false, kInRollouts = false, kInRegisters = H <= 208;

  float scale, spread, bias[2], total[2] = {};
  int word[2];

  static AELFAST_DEVICE const float* vector(const Sweep& sweep, int index) {
    return sweep.terms + int64_t{index} * ceil_div(sweep.streamed_count, 128) * 128;
  }

  AELFAST_DEVICE LossWeight(const Sweep& sweep, const int64_t (&words)[2])
      : scale(sweep.scale * kLog2E), spread(sweep.spread) {
    const Matrix weight = sweep.held[0];
    AELFAST_UNROLLED(half, 2) {
      word[half] = words[half], bias[half] = words[half] < 0 ? -INFINITY : sweep.biases[words[half]];
      // The words that this thread's block takes next.
      const int64_t next = words[half] + gridDim.x * kBlockRows;
      const int column = own_column() / 2 * 64;
      if (next < sweep.held_count && column < weight.width) prefetch_to_l2(weight.data + next * weight.stride + column);
    }
  }

  AELFAST_DEVICE void weigh(float (&scores)[kTile / 2], const float*, const float* terms, int) {
    AELFAST_UNROLLED(i, kTile / 2) {
      const float probability = exp2_approx(fmaf(scores[i], scale, bias[row_of(i)]) - entry(terms, i));
      scores[i] = (probability - spread) * entry(terms + kTile, i);
    }
    if (has_target(terms + 2 * kTile)) {
      AELFAST_UNROLLED(i, kTile / 2) {
        if (__float_as_int(entry(terms + 2 * kTile, i)) == word[row_of(i)]) scores[i] = entry(terms + 3 * kTile, i);
      }
    }
    AELFAST_UNROLLED(i, kTile / 2) total[row_of(i)] += scores[i];
  }

  // Whether any of the tile's `targets` is among this warp's 16 words. Each lane looks at two.
  AELFAST_DEVICE bool has_target(const float* targets) const {
    const uint2 pair = *reinterpret_cast<const uint2*>(targets + lane() / 4 * 8);
    const unsigned group = __shfl_sync(kAllLanes, word[0], 0) / 16;
    return __any_sync(kAllLanes, pair.x / 16 == group || pair.y / 16 == group);
  }

  AELFAST_DEVICE void rescale(float*) const {}

  AELFAST_DEVICE void store(const Sweep& sweep, const float (&sums)[H / 2], int half, int64_t place, int) const {
    const float grad_bias = row_sum(total[half]) * sweep.scale;
    if (place < 0) return;
    const int width = sweep.held[0].width;
    if (sweep.narrow)
      store_row(static_cast<bfloat16*>(sweep.grad_weight) + place * width, width, sums, half, sweep.scale);
    else
      store_row(static_cast<float*>(sweep.grad_weight) + place * width, width, sums, half, sweep.scale);
    if (sweep.grad_bias && own_column() == 0) sweep.grad_bias[place] = grad_bias;
  }
};

}  // namespace aelfast::hopper
