// A packed vocabulary's 8-bit logits, and the mass of each tile, with the heavy entries formed again exactly.
#pragma once

#include "packed/products.h"
#include "sweeps/sweep.h"

namespace aelfast {
namespace {

// A mass estimate has exact logits for the words with this share of the head's mass, in base 2.
constexpr float kExactFrom = -8;

// Calls work(w) for each of a tile's `values` that is above `limit`.
template <class F>
AELFAST_INLINE void for_above(const float* values, float limit, F work) {
  for (Index i = 0; i < kSpan; i += kLanes)
    for (unsigned left = lanes_above(load(values + i), splat(limit)); left; left &= left - 1)
      work(i + __builtin_ctz(left));
}

AELFAST_INLINE bool any_above(Vec values, float limit) { return lanes_above(values, splat(limit)); }

inline float bias_of(const Projection& projection, Index word) {
  return projection.bias ? Row(projection.bias, 0).part(word, 1).get(0)[0] : 0;
}

// A row's 8-bit logits for a tile's words, formed a vector at a time.
struct TileLogits {
  Products::Span span;
  const float* biases;
  float shift;

  AELFAST_INLINE Vec get(Index i) const { return span.get(i) + (load(biases + i) + shift); }

  // Returns each lane's largest.
  AELFAST_INLINE Vec write(float* to) const {
    Vec most = splat(-kInfinity);
#pragma GCC unroll 16
    for (Index i = 0; i < kSpan; i += kLanes) store(to + i, get(i)), most = at_least(load(to + i), most);
    return most;
  }
};

// For each tile and row, the sum of its words' masses and of their squares.
struct MassEstimate {
  Matrix masses, squares;
};

// Logits here are in base 2, and relative to each row's `reference`. A word's mass is 2 to that power.
class Tail {
 public:
  Tail(int threads, const Matrix& hidden, const Projection& projection, const QuantizedTable& weight)
      : threads(threads),
        rows(hidden.rows),
        tiles(weight.centroids.rows),
        head(head_size(projection.weight, weight)),
        hidden(hidden),
        products(threads, hidden, projection.weight, weight),
        projection_(projection),
        scale_(projection.scale * kLog2E) {}

  const int threads;
  const Index rows, tiles, head;
  const Matrix hidden;
  const Products products;
  float reference[kTailBlock] = {};

  Range words_of(Index tile) const {
    const Index first = head + tile * kSpan;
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

  // A first-order correction: under a softmax, a tile's mean row of the weight is about its centroid plus this times
  // the hidden row. That is exact for many words that spread evenly, and falls off once a few have most of the mass.
  AELFAST_INLINE float correction(Index tile, Index row, float energy) const {
    const float scale = projection_.scale, spread = products.variance(tile, row) * scale * scale;
    return energy / hidden.cols * scale / (1 + spread / 16);
  }

  bool has_weight(const Matrix& table) const { return table.data == projection_.weight.data; }

  void want(Index tile, Prefetcher& prefetcher) const {
    if (projection_.bias) fetch_row(projection_.bias.columns(words_of(tile).first, words_of(tile).count), 0);
    products.want(tile, prefetcher);
  }

  // Words past the last get minus infinity.
  void read_biases(Index tile, float* to) const {
    const Range words = words_of(tile);
    Row(to, kSpan).fill([&](Index i) {
      return projection_.bias && i < words.count ? Row(projection_.bias, 0).get(words.first + i) * scale_ : Vec{};
    });
    for (Index w = words.count; w < kSpan; ++w) to[w] = -kInfinity;
  }

  // After `products.multiply`, for the row that had place `slot` in it.
  AELFAST_INLINE TileLogits logits(Index part, Index tile, Index slot, Index row, const float* biases) const {
    return {products.span(part, tile, slot, row, scale_), biases,
            products.at_centroid(tile, row) * scale_ - reference[row]};
  }

  // Calls work(tile, row, its TileLogits) for the tiles `mine`, and coming(tile) one tile earlier.
  template <class F, class G>
  AELFAST_INLINE void for_logits(Index part, Range mine, F coming, G work) const {
    Prefetcher prefetcher;
    alignas(64) float biases[kSpan];
    for (Index tile = mine.first; tile < mine.end(); ++tile) {
      read_biases(tile, biases);
      if (tile + 1 < mine.end()) want(tile + 1, prefetcher), coming(tile + 1);
      for (Index b = 0, bands = chunks(rows, kBand); b < bands; ++b) {
        const Range band = share(rows, b, bands, 6);
        products.multiply(part, tile, band, prefetcher, bands - b);
        for (Index row = band.first; row < band.end(); ++row)
          work(tile, row, logits(part, tile, row - band.first, row, biases));
      }
    }
  }

  // Fills `to`, and `totals` with each row's mass. That is NaN where 8 bits do not suffice to within `tolerance` of
  // 1 + the mass. Calls found(part, row, word, exact logit) for every word that may be above the row's `limits`.
  template <class F>
  void estimate(const float* limits, float tolerance, const MassEstimate& to, float* totals, F found) const {
    const Index parts = smaller(threads, tiles);
    const Buffer<Tally> tallies(rows, parts);
    parallel(threads, parts, [&](Index part) {
      for (Index row = 0; row < rows; ++row) tallies(part)[row] = {0, 0, 0, tiles * kSpan / 64 / parts};
      estimate_share(part, share(tiles, part, parts), limits, to, tallies(part), found);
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
  AELFAST_FLAT void estimate_share(Index part, Range mine, const float* limits, const MassEstimate to, Tally* tallies,
                                   F found) const {
    for_logits(
        part, mine, [](Index) {},
        [&](Index tile, Index row, const TileLogits& logits) {
          Tally& tally = tallies[row];
          const float variance = noise(tile, row), limit = limits[row] - 6 * kLog2E * __builtin_sqrtf(variance);
          alignas(64) float values[kSpan];
          float heavy = 0, heavy_squares = 0;
          if (any_above(logits.write(values), limit) && tally.room >= 0)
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
        });
  }

  const Projection projection_;
  const float scale_;
};

inline Projection head_of(const Projection& projection, const Pack& pack) {
  const Index head = head_size(projection.weight, pack.weight);
  return {projection.weight.slice(0, head), projection.bias ? projection.bias.columns(0, head) : Matrix{},
          projection.scale};
}

}  // namespace
}  // namespace aelfast
