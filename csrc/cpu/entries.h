// Arithmetic on single words of a packed table, whose rows are bfloat16, zero-padded to whole vectors of pairs.
#pragma once

#include "sweep.h"

namespace aelfast {
namespace {

// A word of a tile and a number for it: a float32 whose lowest byte is the word's place in the tile.
struct Entry {
  uint32_t bits;

  static AELFAST_INLINE Entry of(Index word, float value) {
    return {(load<uint32_t>(&value) & ~0xffu) | uint32_t(word)};
  }
  AELFAST_INLINE Index word() const { return bits & 0xff; }
  AELFAST_INLINE float value() const { return load<float>(&bits); }
};
static_assert(kTile <= 256 && kTile % 32 == 0);

// A set of a tile's words.
struct WordSet {
  uint32_t bits[kTile / 32];

  Index size() const {
    Index count = 0;
    for (const uint32_t some : bits) count += __builtin_popcount(some);
    return count;
  }

  template <class F>
  AELFAST_INLINE void each(F work) const {
    for (Index i = 0; i < kTile / 32; ++i)
      for (uint32_t left = bits[i]; left; left &= left - 1) work(32 * i + __builtin_ctz(left));
  }
};

constexpr Index kPairs = 2 * kLanes;  // The bfloat16 in a vector.

AELFAST_INLINE Vec evens(Bits pairs) { return (Vec)(pairs << 16); }
AELFAST_INLINE Vec odds(Bits pairs) { return (Vec)(pairs & 0xffff0000u); }

AELFAST_INLINE void fetch_row(const Matrix& table, Index word) {
  for (Index i = 0; i < 2 * table.cols; i += 64) fetch((Index)table.address(word) + i);
}

template <int Vectors>
AELFAST_INLINE void add_slab(const Entry* entries, Index count, const char* table, Index bytes, float* to) {
  Vec even[Vectors] = {}, odd[Vectors] = {};
  for (Index e = 0; e < count; ++e) {
    const char* const row = table + entries[e].word() * bytes;
    const float value = entries[e].value();
#pragma GCC unroll 10
    for (int v = 0; v < Vectors; ++v) {
      const Bits pairs = load<Bits>(row + v * sizeof(Bits));
      even[v] += value * evens(pairs), odd[v] += value * odds(pairs);
    }
  }
#pragma GCC unroll 10
  for (int v = 0; v < Vectors; ++v, to += kPairs) {
    store(to, load(to) + zip<0>(even[v], odd[v]));
    store(to + kLanes, load(to + kLanes) + zip<kLanes / 2>(even[v], odd[v]));
  }
}

// Adds each entry's value times its row of `tile` to `to`, which has padded() room.
template <int Vectors = kRegisters / 3>
inline void add_rows(const Entry* entries, Index count, const Matrix& tile, float* to, Index first = 0) {
  for (; first + (Vectors - 1) * kPairs < tile.cols; first += Vectors * kPairs)
    add_slab<Vectors>(entries, count, tile.data + 2 * first, 2 * tile.stride, to + first);
  if constexpr (Vectors > 1)
    if (first < tile.cols) add_rows<Vectors - 1>(entries, count, tile, to, first);
}

// The dot product of two padded bfloat16 rows.
AELFAST_INLINE float dot_pairs(const char* a, const char* b, Index cols) {
  Vec total = {};
  for (Index i = 0; i < 2 * cols; i += sizeof(Bits)) {
    const Bits left = load<Bits>(a + i), right = load<Bits>(b + i);
#ifdef __AVX512BF16__
    total = _mm512_dpbf16_ps(total, (__m512bh)left, (__m512bh)right);
#else
    total += evens(left) * evens(right) + odds(left) * odds(right);
#endif
  }
  return sum(total);
}

}  // namespace
}  // namespace aelfast
