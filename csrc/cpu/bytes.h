// Operands of the 8-bit matmul. All rounding is dithered, so that equal numbers do not add up their errors.
#pragma once

#include "matmul.h"

namespace aelfast {
namespace {

constexpr Index kBand = 18;  // Rows whose products with a tile fit in L1.

AELFAST_INLINE Vec fraction(Vec value) { return _mm512_reduce_ps(value, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }

// Dither is the fraction of a place times one of these, which spreads neighbours evenly.
constexpr float kTurn = 0.618034f, kOtherTurn = 0.414214f;
constexpr Vec kLaneTurns = Vec{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * kTurn;

AELFAST_INLINE Vec magnitudes(const Row from) {
  Vec most = {};
  for (Index i = 0; i < from.size; i += kLanes) most = at_least(most, _mm512_abs_ps(from.get(i)));
  return most;
}

// Writes `from` as bytes, with 128 for zero, and returns their step. `phase` shifts the dither.
AELFAST_INLINE float to_bytes(const Row from, Vec magnitudes, float phase, float* to) {
  const float step = _mm512_reduce_max_ps(at_least(splat(1e-30f), magnitudes)) / 127, inverse = 1 / step;
  Vec turns = kLaneTurns + phase;
  for_vectors(from.size, [&](Index i, Index count) {
    const Vec shifted = from.part(i, count).get(0) * inverse + 128 + fraction(turns);
    store(to + i / 4, _mm512_cvtusepi32_epi8(_mm512_cvttps_epu32(shifted)));
    turns += kLanes * kTurn;
  });
  return step;
}

// The same for the vectors value(0) to value(3), under 127 in size, of rows `row` on. Each lane gets four bytes.
template <class F>
AELFAST_INLINE Bits interleaved_bytes(Index row, Index col, F value) {
  const Vec turns = kLaneTurns + (row * kOtherTurn + col * kTurn);
  Bits bytes = {};
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i)
    bytes |= (Bits)_mm512_cvttps_epu32(value(i) + 128 + fraction(turns + i * kOtherTurn)) << 8 * i;
  return bytes;
}

// A tile as the right operand of a matmul: each lane's step, each lane's product with a row of zeros, then panels.
struct ByteTile {
  float* data;
  Index lanes, depth;

  ByteTile(void* data, Index cols, Index summed)
      : data((float*)data), lanes(round_up(cols, kLanes)), depth(chunks(summed, 4)) {}

  static Index size(Index cols, Index summed) { return round_up(cols, kLanes) * (2 + chunks(summed, 4)); }

  // Rounds `m` for sums down its columns. Returns its squared norm.
  AELFAST_FLAT float fill(const Matrix m) const {
    Vec squares = {};
    with_dtype(m, [&](const Matrix& known) {
      for_vectors(m.cols, [&](Index col, Index count) {
        const auto get = [&](Index row) { return row < m.rows ? Row(known, row).part(col, count).get(0) : Vec{}; };
        Vec most = splat(1e-30f);
        for (Index row = 0; row < m.rows; row += 4) {
          const Vec a = get(row), b = get(row + 1), c = get(row + 2), d = get(row + 3);
          const auto larger_of = [](Vec x, Vec y) { return at_least(_mm512_abs_ps(x), _mm512_abs_ps(y)); };
          most = at_least(most, at_least(larger_of(a, b), larger_of(c, d)));
          squares += (a * a + b * b) + (c * c + d * d);
        }
        const Vec step = most / 126, inverse = 1 / step;
        const Index first = col / kPanel * kPanel, width = smaller(kPanel, lanes - first);
        float* const words = data + 2 * lanes + first * depth + (col - first);
        Vec total = {};
        for (Index k = 0; k < depth; ++k) {
          const Bits bytes = interleaved_bytes(4 * k, col, [&](Index i) { return get(4 * k + i) * inverse; });
          constexpr uint32_t kZeros = 0x80808080;
          store(words + k * width, bytes ^ kZeros);
          total = I8::dot(total, (const float*)&kZeros, (Vec)(bytes ^ kZeros));
        }
        store(data + col, step), store(data + lanes + col, __builtin_convertvector((Mask)total, Vec) * step);
      });
    });
    return sum(squares);
  }

  // What is pending in `ahead` is spread over this and the following bands, `bands` in all.
  void multiply(Index rows, const Left& left, const Matrix& raw, Ahead& ahead, Index bands) const {
    for (Index first = 0; first < lanes; first += kPanel) {
      const Index width = smaller(kPanel, lanes - first);
      matmul<I8>(rows, left, {data + 2 * lanes + first * depth, depth, width, width}, into(raw).from(0, first), ahead,
                 bands * chunks(lanes, kPanel) - first / kPanel);
    }
  }

  // The product at `i`, in steps of the left operand, from a row that `multiply` wrote.
  AELFAST_INLINE Vec value(const float* raw, Index i) const {
    return __builtin_convertvector(load<Mask>(raw + i), Vec) * load(data + i) - load(data + lanes + i);
  }
};

}  // namespace
}  // namespace aelfast
