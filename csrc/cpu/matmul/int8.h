// Operands of the 8-bit matmul. All rounding is dithered, so that equal numbers do not add up their errors.
#pragma once

#include "matmul/short_sums.h"
#include "simd/rounding.h"

namespace aelfast {
namespace {

constexpr Index kBand = 18;  // Rows whose products with a tile fit in L1.

// Dither is the fraction of an index times one of these, which spreads neighbours evenly.
constexpr float kTurn = 0.618034f, kOtherTurn = 0.414214f;
AELFAST_INLINE Vec lane_turns() {
  static constexpr float kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kIndices) * kTurn;
}

AELFAST_INLINE Vec magnitudes(const Row from) {
  Vec most = {};
  for (Index i = 0; i < from.size; i += kLanes) most = at_least(most, absolute(from.get(i)));
  return most;
}

// Writes `from` as the bytes of a left operand, and returns their step. `phase` shifts the dither.
AELFAST_INLINE float to_bytes(const Row from, Vec magnitudes, float phase, float* to) {
  const float step = maximum(at_least(splat(1e-30f), magnitudes)) / I8::kLevels, inverse = 1 / step;
  Vec turns = lane_turns() + phase;
  for_vectors(from.size, [&](Index i, Index count) {
    const Vec shifted = from.part(i, count).get(0) * inverse + (I8::kLevels + 1.0f) + fraction(turns);
    store_bytes(to + i / 4, truncated(shifted) - (I8::kLevels + 1 - I8::kZeroPoint));
    turns += kLanes * kTurn;
  });
  return step;
}

// The vectors value(0) to value(3), under 127 in size, of rows `row` on. Each lane gets four bytes, with 128 for zero.
template <class F>
AELFAST_INLINE Bits interleaved_bytes(Index row, Index col, F value) {
  const Vec turns = lane_turns() + (row * kOtherTurn + col * kTurn);
  Bits bytes = {};
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) bytes |= truncated(value(i) + 128 + fraction(turns + i * kOtherTurn)) << 8 * i;
  return bytes;
}

// A matrix as the right operand of a matmul: each column's step, 128 times the sum of its bytes, and then panels of
// kWidth columns. The layout is the same for every instruction set. A `bounded` tile has steps so coarse that the
// sums of short_sums.h cannot overflow, which in a normal sample takes a sixth more.
struct ByteTile {
  static constexpr Index kWidth = 64;

  float* data;
  Index cols, lanes, depth;
  bool bounded;

  ByteTile(void* data, Index cols, Index summed, bool bounded = false)
      : data((float*)data), cols(cols), lanes(round_up(cols, 16)), depth(chunks(summed, 4)), bounded(bounded) {}

  static Index size(Index cols, Index summed) { return round_up(cols, 16) * (2 + chunks(summed, 4)); }

  // Rounds `m` for sums down its columns, with the dither of row `phase` on. Returns its squared norm.
  AELFAST_FLAT float fill(const Matrix m, Index phase = 0) const {
    Vec squares = {};
    with_dtype(m, [&](const Matrix& known) {
      for_vectors(m.cols, [&](Index col, Index count) {
        const auto get = [&](Index row) { return row < m.rows ? Row(known, row).part(col, count).get(0) : Vec{}; };
        Vec most = splat(1e-30f);
        for (Index row = 0; row < m.rows; row += 4) {
          const Vec a = get(row), b = get(row + 1), c = get(row + 2), d = get(row + 3);
          const auto larger_of = [](Vec x, Vec y) { return at_least(absolute(x), absolute(y)); };
          most = at_least(most, at_least(larger_of(a, b), larger_of(c, d)));
          squares += (a * a + b * b) + (c * c + d * d);
        }
        // A short sum has two bytes of each word in a run. Rounding adds under 1 to each, and 127 × 258 < 2^15.
        for (Index first = 0; bounded && first < m.rows; first += 4 * kShortRun)
          for (Index half = first; half < first + 4; half += 2) {
            Vec sizes = {}, signed_sum = {};
            for (Index i = 0; i < 2 * kShortRun; ++i) {
              const Vec value = get(half + i / 2 * 4 + i % 2);
              sizes += absolute(value), signed_sum += value;
            }
            const Vec of_one_sign = (sizes + absolute(signed_sum)) / 2;
            most = at_least(most, of_one_sign * (126.0f / (257 - 2 * kShortRun)));
          }
        const Vec step = most / 126, inverse = 1 / step;
        const Right words = from(col);
        Vec total = {};
        for (Index k = 0; k < depth; ++k) {
          constexpr uint32_t kOnes = 0x01010101;
          const Bits bytes =
              interleaved_bytes(phase + 4 * k, col, [&](Index i) { return get(4 * k + i) * inverse; }) ^ 128 * kOnes;
          store(words.data + k * words.stride, bytes);
          total = I8::dot(total, (const float*)&kOnes, (Vec)bytes);
        }
        store(data + col, step), store(data + lanes + col, (Bits)total << 7);
      });
    });
    return sum(squares);
  }

  // What is pending in `prefetcher` is spread over this and the following bands, `bands` in all.
  void multiply(Index rows, const Left& left, const Matrix& raw, Prefetcher& prefetcher, Index bands) const {
#ifdef AELFAST_SHORT_SUMS
    for (Index first = 0, calls = bands * chunks(cols, kWidth); bounded && first < cols; first += kWidth)
      short_matmul(rows, left, from(first).columns(0, from(first).stride), into(raw).from(0, first), prefetcher,
                   calls--);
    if (bounded) return;
#endif
    const Index groups = rows > 6 && rows <= 10 ? 2 : 1;  // Two even register tiles fetch more steadily.
    Index calls = bands * chunks(cols, kPanel) * groups;
    for (Index first = 0; first < cols; first += kPanel)
      for (Index group = 0; group < groups; ++group) {
        const Range some = share(rows, group, groups);
        matmul<I8>(some.count, {left.data + some.first * left.row_step, left.row_step, left.depth_step}, from(first),
                   into(raw).from(some.first, first), prefetcher, calls--);
      }
  }

  // The product at `i`, in steps of the left operand, from a row that `multiply` wrote.
  AELFAST_INLINE Vec value(const float* raw, Index i) const {
    const Mask sums = load<Mask>(data + lanes + i);
    const Bits offset = (Bits)(I8::kZeroPoint == 128 ? sums : I8::kZeroPoint == 64 ? sums >> 1 : Mask{});
    return __builtin_convertvector((Mask)(load<Bits>(raw + i) - offset), Vec) * load(data + i);
  }

 private:
  // Up to kPanel columns from `col` on, in whole vectors.
  AELFAST_INLINE Right from(Index col) const {
    const Index first = col / kWidth * kWidth;
    return {data + 2 * lanes + first * depth + (col - first), depth, smaller(kPanel, round_up(cols, kLanes) - col),
            smaller(kWidth, lanes - first)};
  }
};

}  // namespace
}  // namespace aelfast
