// Packs a frozen table. Each tile of words is stored as its centroid, and in 8 bits as its words less that centroid.
#pragma once

#include "matmul/int8.h"

namespace aelfast {
namespace {

constexpr Index kSpan = 256;  // The words of a tile.

// The first words of `table`, in whole tiles, which `quantized` leaves out. They are always swept exactly.
inline Index head_size(const Matrix& table, const QuantizedTable& quantized) {
  return (chunks(table.rows, kSpan) - quantized.centroids.rows) * kSpan;
}

// Squared sizes of a tile's words, from which errors are forecast.
struct TileStats {
  float step;     // The coarsest step of a word's bytes.
  float radius;   // The greatest distance from the centroid,
  float energy;   // and the mean one.
  float spread;   // The same, but larger if the words line up: a quarter of the spectral norm.
  float reach;    // About the greatest distance from a word of the head.
  float bounded;  // Not a size: 1 if the tile's bytes are `ByteTile::bounded`.
};

// Coarser bytes are made only where they multiply faster. Every instruction set reads both kinds.
#ifdef AELFAST_SHORT_SUMS
constexpr bool kBounded = true;
#else
constexpr bool kBounded = false;
#endif

inline const TileStats& stats_of(const QuantizedTable& table, Index tile) { return table.stats.at<TileStats>(tile); }

// With a word in each lane, for x @ table.T.
AELFAST_INLINE ByteTile by_word(const QuantizedTable& table, Index tile) {
  return {table.by_word.address(tile), kSpan, table.centroids.cols, stats_of(table, tile).bounded != 0};
}

// With a column in each lane, for coefficients @ table.
AELFAST_INLINE ByteTile by_column(const QuantizedTable& table, Index tile) {
  return {table.by_column.address(tile), table.centroids.cols, kSpan, stats_of(table, tile).bounded != 0};
}

inline void pack_layout(int, Index width, Matrix sizes) {
  const Index values[] = {kSpan, sizeof(TileStats) / 4, ByteTile::size(kSpan, width), ByteTile::size(width, kSpan)};
  memcpy(sizes.data, values, sizeof values);
}

inline void mean_row(const Matrix& m, const Row& to) {
  to.fill([](Index) { return Vec{}; });
  for (Index row = 0; row < m.rows; ++row) add(Row(m, row), to, 1.0f / m.rows);
}

inline float squared_distance(const Row& a, const Row& b) {
  Vec squares = {};
  for (Index i = 0; i < a.size; i += kLanes) squares += (a.get(i) - b.get(i)) * (a.get(i) - b.get(i));
  return sum(squares);
}

// Squared, by the power method, which is quick where it matters: when one direction stands out.
inline float spectral_norm(const Matrix& m, const Row& direction, const Row& next) {
  next.fill([](Index i) { return fraction(lane_turns() + i * kTurn) - 0.5f; });
  for (int round = 0; round < 3; ++round) {
    const float unit = 1 / (__builtin_sqrtf(dot(next, next)) + 1e-30f);
    direction.fill([&](Index i) { return next.get(i) * unit; });
    next.fill([](Index) { return Vec{}; });
    for (Index row = 0; row < m.rows; ++row) add(Row(m, row), next, dot(Row(m, row), direction));
  }
  return __builtin_sqrtf(dot(next, next));
}

// The bytes of `to` start as zeros. Without `by_column`, the table's rows cannot be summed.
inline void quantize(int threads, Matrix words, Matrix head, QuantizedTable to) {
  const Index width = words.cols, tiles = to.centroids.rows, parts = smaller(threads, tiles);
  const Floats head_mean(1, width), residuals(kSpan, width, parts), columns(width, kSpan, parts), rows(2, width, parts);
  const Row centre(head_mean(), 0);
  mean_row(head, centre);
  float head_energy = 0;
  for (Index row = 0; row < head.rows; ++row) head_energy += squared_distance(Row(head, row), centre) / head.rows;

  parallel(threads, parts, [&](Index part) {
    const Matrix residual = residuals(part);
    const Row first(rows(part), 0), second(rows(part), 1);
    for (Index tile = part; tile < tiles; tile += parts) {
      const Matrix some = words.slice(tile * kSpan, smaller(kSpan, words.rows - tile * kSpan));
      const Row centroid(to.centroids, tile);
      mean_row(some, first), copy(first, centroid);
      TileStats& stats = to.stats.at<TileStats>(tile) = {};
      stats.bounded = kBounded;
      clear(residual);
      for (Index w = 0; w < some.rows; ++w) {
        const Row word(residual, w);
        copy(Row(some, w), word), add(centroid, word, -1);
        const float energy = dot(word, word);
        stats.radius = __builtin_fmaxf(stats.radius, energy), stats.energy += energy / kSpan;
      }
      pack_across<F32>(residual, (float*)columns(part).data, columns(part).stride);
      by_word(to, tile).fill(columns(part), tile % 256);
      const float step = maximum(magnitudes(Row(by_word(to, tile).data, kSpan)));
      stats.step = step * step, stats.reach = stats.radius + squared_distance(centroid, centre) + head_energy;
      if (!to.by_column) continue;
      by_column(to, tile).fill(residual, tile % 256);
      stats.spread = __builtin_fmaxf(stats.energy, spectral_norm(residual, first, second) / 4);
    }
  });
}

}  // namespace
}  // namespace aelfast
