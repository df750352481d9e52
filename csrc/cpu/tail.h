// The softmax over a packed vocabulary's tail, from 8-bit logits whose heavy entries are formed again exactly.
#pragma once

#include "products.h"
#include "sweep.h"

namespace aelfast {
namespace {

// A survey has exact logits for the words with this share of the head's mass, in base 2.
constexpr float kExactFrom = -8;

// To 1e-4, which is far finer than an 8-bit logit. Minus infinity gives zero.
AELFAST_INLINE Vec rough_exp2(Vec x) {
  const Vec f = fraction(x);
  return _mm512_scalef_ps(((0.0780245f * f + 0.2260672f) * f + 0.6958335f) * f + 0.9999252f, x);
}

// Calls work(w) for each of a tile's `values` that is above `limit`.
template <class F>
AELFAST_INLINE void for_above(const float* values, float limit, F work) {
  for (Index i = 0; i < kSpan; i += kLanes)
    for (unsigned left = _mm512_cmp_ps_mask(load(values + i), splat(limit), _CMP_GT_OQ); left; left &= left - 1)
      work(i + __builtin_ctz(left));
}

AELFAST_INLINE bool any_above(Vec values, float limit) { return _mm512_cmp_ps_mask(values, splat(limit), _CMP_GT_OQ); }

inline float bias_of(const Projection& projection, Index word) {
  return projection.bias ? Row(projection.bias, 0).part(word, 1).get(0)[0] : 0;
}

// For each tile and row, the sum of its words' masses and of their squares.
struct Survey {
  Matrix masses, squares;
};

// Logits here are in base 2, and relative to each row's `reference`. A word's mass is 2 to that power.
class Tail {
 public:
  Tail(int threads, const Matrix& hidden, const Projection& projection, const Coarse& weight)
      : threads(threads),
        rows(hidden.rows),
        tiles(weight.means.rows),
        hidden(hidden),
        products(threads, hidden, projection.weight, weight),
        projection_(projection),
        scale_(projection.scale * kLog2E) {}

  const int threads;
  const Index rows, tiles;
  const Matrix hidden;
  const Products products;
  float reference[kTailBlock];

  Range words_of(Index tile) const {
    const Index first = kHead + tile * kSpan;
    return {first, smaller(kSpan, projection_.weight.rows - first)};
  }

  float exact(Index row, Index word) const {
    return (products.exact(row, word) + bias_of(projection_, word)) * scale_ - reference[row];
  }

  // Sets the reference so that `word` has the natural logarithm `log_mass`.
  void anchor(Index row, Index word, float log_mass) {
    reference[row] = 0;
    reference[row] = exact(row, word) - log_mass * kLog2E;
  }

  // The variance of a logit's rounding, in natural units.
  float noise(Index tile, Index row) const { return products.noise(tile, row) * projection_.scale * projection_.scale; }

  // Under its masses, a tile's rows of the weight lean from their mean by about this times the hidden row. That is
  // exact for many words that spread evenly, and falls off once a few of them have most of the mass.
  AELFAST_INLINE float lean(Index tile, Index row, float energy) const {
    const float scale = projection_.scale, spread = products.variance(tile, row) * scale * scale;
    return energy / hidden.cols * scale / (1 + spread / 16);
  }

  bool has_weight(const Matrix& table) const { return table.data == projection_.weight.data; }

  void want(Index tile, Ahead& ahead) const {
    if (projection_.bias) fetch_row(projection_.bias.columns(words_of(tile).first, words_of(tile).count), 0);
    products.want(tile, ahead);
  }

  // Words past the last get minus infinity.
  void read_biases(Index tile, float* to) const {
    const Range words = words_of(tile);
    Row(to, kSpan).fill([&](Index i) {
      return projection_.bias && i < words.count ? Row(projection_.bias, 0).get(words.first + i) * scale_ : Vec{};
    });
    for (Index w = words.count; w < kSpan; ++w) to[w] = -kInfinity;
  }

  // After `products.multiply`. Returns each lane's largest.
  AELFAST_INLINE Vec logits(Index part, Index tile, Index slot, Index row, const float* biases, float* to) const {
    const Products::Span span = products.span(part, tile, slot, row, scale_);
    const float shift = products.at_mean(tile, row) * scale_ - reference[row];
    Vec most = splat(-kInfinity);
#pragma GCC unroll 16
    for (Index i = 0; i < kSpan; i += kLanes) {
      const Vec logit = span.get(i) + (load(biases + i) + shift);
      store(to + i, logit);
      most = at_least(logit, most);
    }
    return most;
  }

  // Fills `to`, and `totals` with each row's mass. That is NaN where 8 bits do not suffice to within `tolerance` of
  // 1 + the mass. Calls found(part, row, word, exact logit) for every word that may be above the row's `limits`.
  template <class F>
  void survey(const float* limits, float tolerance, const Survey& to, float* totals, F found) const {
    const Index parts = smaller(threads, tiles);
    const Buffer<Tally> tallies(rows, parts);
    parallel(threads, parts, [&](Index part) {
      for (Index row = 0; row < rows; ++row) tallies(part)[row] = {0, 0, 0, tiles * kSpan / 64 / parts};
      survey_share(part, share(tiles, part, parts), limits, to, tallies(part), found);
    });
    for (Index row = 0; row < rows; ++row) {
      Tally all = {};
      for (Index part = 0; part < parts; ++part) {
        const Tally one = tallies(part)[row];
        all = {all.mass + one.mass, all.bias + one.bias, all.variance + one.variance, smaller(all.room, one.room)};
      }
      const bool right = all.bias + __builtin_sqrt(all.variance) <= tolerance * (1 + all.mass);
      totals[row] = right && all.room >= 0 && all.mass < 1e18 ? all.mass : kNaN;
    }
  }

 private:
  struct Tally {
    double mass, bias, variance;  // The last two are of the error in the first.
    Index room;                   // For exact entries, beyond which the dense sweep is cheaper.
  };

  template <class F>
  AELFAST_FLAT void survey_share(Index part, Range mine, const float* limits, const Survey to, Tally* tallies,
                                 F found) const {
    Ahead ahead;
    Index all[kTailBlock];
    for (Index row = 0; row < rows; ++row) all[row] = row;
    alignas(64) float biases[kSpan], values[kSpan];
    for (Index tile = mine.first; tile < mine.end(); ++tile) {
      read_biases(tile, biases);
      if (tile + 1 < mine.end()) want(tile + 1, ahead);
      for (Index b = 0, bands = chunks(rows, kBand); b < bands; ++b) {
        const Range band = share(rows, b, bands, 6);
        products.multiply(part, tile, all + band.first, band.count, ahead, bands - b);
        for (Index row = band.first; row < band.end(); ++row) {
          Tally& tally = tallies[row];
          const float variance = noise(tile, row), limit = limits[row] - 6 * kLog2E * __builtin_sqrtf(variance);
          float heavy = 0, heavy_squares = 0;
          if (any_above(logits(part, tile, row - band.first, row, biases, values), limit) && tally.room >= 0)
            for_above(values, limit, [&](Index w) {
              const float logit = exact(row, words_of(tile).first + w), mass = __builtin_exp2f(logit);
              found(part, row, words_of(tile).first + w, logit);
              heavy += mass, heavy_squares += mass * mass, values[w] = -kInfinity, --tally.room;
            });
          Vec masses = {}, squared = {};
#pragma GCC unroll 16
          for (Index i = 0; i < kSpan; i += kLanes) {
            const Vec mass = rough_exp2(load(values + i));
            masses += mass, squared += mass * mass;
          }
          const float light = sum(masses), squares = sum(squared);
          to.masses.at<float>(tile, row) = light + heavy, to.squares.at<float>(tile, row) = squares + heavy_squares;
          tally.mass += light + heavy, tally.bias += light * variance / 2, tally.variance += squares * variance;
        }
      }
    }
  }

  const Projection projection_;
  const float scale_;
};

inline Projection head_of(const Projection& projection) {
  return {projection.weight.slice(0, kHead), projection.bias ? projection.bias.columns(0, kHead) : Matrix{},
          projection.scale};
}

}  // namespace
}  // namespace aelfast
