// The options, applied to a tile of scores: `transform` in aelfast/kernels/reference.py.
#pragma once

#include "simd/functions.h"
#include "sweeps/tiles.h"

namespace aelfast {
namespace {

// The uniform number of `gumbel` in aelfast/kernels/reference.py, from a word and the halves of some rows' seeds.
AELFAST_INLINE Vec hashed_uniform(uint32_t word, Bits low, Bits high) {
  Bits bits = word * 0x9E3779B9u + low;
  bits = (bits ^ bits >> 16) * 0x21F0AAADu;
  bits = (bits ^ bits >> 15 ^ high) * 0x735A2D97u;
  return at_most(splat(1 - 0x1p-24f), __builtin_convertvector((Mask)(bits >> 1), Vec) * 0x1p-31f + 0x1p-32f);
}

// An option that is not in use takes no memory and no time.
class Transform {
 public:
  Transform(const Vocabulary& vocabulary, Index parts, Index rows, const Projection& projection)
      : projection_(projection),
        slopes_(kTile * kGroup, projection.softcap ? parts : 0),
        bans_(projection.banned ? rows * projection.banned.cols : 0),
        starts_(projection.banned ? vocabulary.tiles + 2 : 0) {
    if (projection.banned) sort_bans(vocabulary.tiles, rows);
  }

  // `first` is the row in the scores' first lane.
  void apply(Index part, const Tile& tile, Index first, const Scores scores) const {
    if (projection_.softcap) cap(scores, slopes(part, scores));
    if (const float scale = projection_.scale; projection_.seeds)
      add_noise_and_scale(tile, first, scores, scale);
    else if (scale != 1)
      scores.each([=](Index w, Index row, int) { scores.set(w, row, scores.get(w, row) * scale); });
    if (!projection_.banned) return;
    for (Index i = starts_()[tile.index]; i < starts_()[tile.index + 1]; ++i)
      if (const Ban ban = bans_()[i]; ban.row >= first && ban.row < first + scores.rows)
        scores.at(ban.place, ban.row - first) = -kInfinity;
  }

  // The soft cap's derivative at a word and row of this thread's latest scores. It leaves the scale out.
  float slope(Index part, Index word, Index row) const {
    return projection_.softcap ? slopes(part, {}).at(word, row) : 1;
  }

  // Multiplies each of `values` by that.
  void chain(Index part, const Scores values) const {
    if (!projection_.softcap) return;
    const Scores factors = slopes(part, values);
    values.each([=](Index w, Index row, int) { values.set(w, row, values.get(w, row) * factors.get(w, row)); });
  }

 private:
  struct Ban {
    int32_t row, place;  // The word's place in its tile.
  };

  Scores slopes(Index part, const Scores& like) const { return {slopes_(part), like.words, like.rows}; }

  AELFAST_FLAT void cap(const Scores scores, const Scores slopes) const {
    const float softcap = projection_.softcap, inverse = 1 / softcap;
    scores.each([=](Index w, Index row, int) {
      const Vec bent = Math::tanh(scores.get(w, row) * inverse);
      scores.set(w, row, bent * softcap), slopes.set(w, row, 1.0f - bent * bent);
    });
  }

  AELFAST_FLAT void add_noise_and_scale(const Tile& tile, Index first, const Scores scores, float scale) const {
    uint32_t low[kGroup] = {}, high[kGroup] = {};
    for (Index row = 0; row < scores.rows; ++row) {
      const uint64_t seed = projection_.seeds.at<uint64_t>(first + row);
      low[row] = uint32_t(seed), high[row] = uint32_t(seed >> 32);
    }
    // In one loop, each word's long chain of dependent steps would leave the processor waiting.
    for (Index row = 0; row < scores.rows; row += kLanes) {
      const Bits lows = load<Bits>(low + row), highs = load<Bits>(high + row);
      const Index words = scores.words, start = tile.words.first;
      Vec noise[kTile];
      for (Index w = 0; w < words; ++w) noise[w] = hashed_uniform(start + w, lows, highs);
      for (Index w = 0; w < words; ++w) noise[w] = -log_one_minus(noise[w]);
      for (Index w = 0; w < words; ++w) scores.set(w, row, (scores.get(w, row) - log(noise[w])) * scale);
    }
  }

  // A counting sort by tile, after which tile t has the bans from starts[t] up to starts[t + 1].
  void sort_bans(Index tiles, Index rows) {
    Index* const starts = starts_();
    const auto each = [&](auto work) {
      for (Index row = 0; row < rows; ++row)
        for (Index i = 0; i < projection_.banned.cols; ++i)
          if (const Index word = projection_.banned.at<Index>(row, i); word >= 0) work(row, word / kTile, word % kTile);
    };
    memset(starts, 0, (tiles + 2) * sizeof(Index));
    each([&](Index, Index tile, Index) { ++starts[tile + 2]; });
    for (Index tile = 0; tile < tiles; ++tile) starts[tile + 2] += starts[tile + 1];
    each([&](Index row, Index tile, Index place) { bans_()[starts[tile + 1]++] = {int32_t(row), int32_t(place)}; });
  }

  const Projection projection_;
  const Buffer<float> slopes_;
  const Buffer<Ban> bans_;
  const Buffer<Index> starts_;
};

}  // namespace
}  // namespace aelfast
