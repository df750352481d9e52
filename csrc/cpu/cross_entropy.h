// The vocabulary loss and its gradients in three matmuls: a bounded block of rows' probabilities is kept, and
// feeds both gradients once the rows' totals are known.
#pragma once

#include "sums.h"

namespace aelfast {
namespace {

constexpr Index kKeptBytes = 96 << 20;

// For each tile and group, exp(logit - peak) in the engine's dtype, and the peak as it then stood.
template <class E>
class Kept {
 public:
  static Index most_rows(const Vocabulary& vocabulary) {
    const Index fitting = kKeptBytes / (vocabulary.tiles * kTile * size_of(E::kDType));
    return smaller(kBlock, larger(kGroup, fitting / kGroup * kGroup));
  }

  Kept(Index tiles, Index rows)
      : groups_(chunks(rows, kGroup)),
        stride_(smaller(kGroup, round_up(rows, kLanes * E::kPack))),
        masses_(kTile * stride_ / E::kPack, tiles * groups_),
        peaks_(kGroup, tiles * groups_) {}

  Matrix masses(Index tile, Index group) const {
    return {(char*)masses_(tile * groups_ + group), E::kDType, kTile, stride_, stride_};
  }
  float* peaks(Index tile, Index group) const { return peaks_(tile * groups_ + group); }

 private:
  const Index groups_, stride_;
  const Buffer<float> masses_, peaks_;
};

template <class E>
void cross_entropy(int threads, Matrix hidden, Projection projection, Matrix target, Matrix row_weight, float smoothing,
                   Matrix loss, Matrix lse, Gradients to) {
  // Ignored rows cost nothing. Their results start as zeros.
  const Buffer<Index> counted(hidden.rows);
  Index rows = 0;
  for (Index row = 0; row < hidden.rows; ++row)
    if (target.at<Index>(row) >= 0) counted()[rows++] = row;
  for (Matrix* m : (Matrix* [6]){&hidden, &target, &row_weight, &loss, &lse, &to.hidden}) *m = m->pick(counted(), rows);
  if (rows == 0 && to.weight) clear(to.weight);
  if (rows == 0 && to.bias) clear(to.bias);

  const Vocabulary vocabulary(threads, projection.weight.rows);
  const bool keeping = to.hidden || to.weight || to.bias;
  const Index most = keeping ? Kept<E>::most_rows(vocabulary) : kBlock;
  const Kept<E> kept(keeping ? vocabulary.tiles : 0, smaller(rows, most));
  const Buffer<float> scratch(kTile * kGroup, vocabulary.parts);

  for_blocks(rows, most, [&](Range block) {
    const Matrix x = hidden.slice(block.first, block.count);
    const Logits<E> logits(vocabulary, vocabulary.parts, x, projection);
    const Softmax softmax(vocabulary.parts, block.count);
    Index wanted[kBlock];
    float wanted_logit[kBlock];
    for (Index row = 0; row < block.count; ++row) wanted[row] = target.at<Index>(block.first + row);

    parallel(threads, vocabulary.parts, [&](Index part) {
      Ahead ahead;
      float maxima[kGroup];
      vocabulary.for_tiles(part, [&](const Tile& tile) {
        const Left table = logits.open(part, tile);
        for (Index group = 0, first = 0; first < block.count; ++group, first += kGroup) {
          if (keeping) ahead.want(kept.masses(tile.index, group));
          const Scores scores = logits(part, tile, table, group, ahead);
          for (Index row = 0; row < scores.rows; ++row)
            if (tile.has(wanted[first + row]))
              wanted_logit[first + row] = scores.at(wanted[first + row] - tile.words.first, row);
          scores.maxima(maxima);
          softmax.absorb(part, tile, first, scores, maxima);
          if (!keeping) continue;
          float* const peaks = kept.peaks(tile.index, group);
          for (Index row = 0; row < scores.lanes(); ++row) {
            const Peak peak = softmax.of(part, first + row);
            peaks[row] = peak.peak;
            if (tile.has(peak.top)) scores.at(peak.top - tile.words.first, row) = 1;
          }
          const Matrix masses = kept.masses(tile.index, group);
          pack_along<E>(scores.matrix(), (float*)masses.data, masses.stride / E::kPack);
        }
      });
    });

    // The logits' gradient is mass * exp(kept peak - peak) * unit - floor, and `at_target` at the target.
    float peak[kBlock] = {}, unit[kBlock] = {}, floor[kBlock] = {}, at_target[kBlock];
    for (Index row = 0; row < block.count; ++row) {
      const Peak all = softmax.merged(row);
      const float weight = row_weight.at<float>(block.first + row);
      const float surprise = (all.peak - wanted_logit[row]) + all.log_total();
      loss.at<float>(block.first + row) = surprise;
      lse.at<float>(block.first + row) = all.lse();
      peak[row] = all.peak, unit[row] = weight / (1 + all.rest), floor[row] = weight * smoothing / vocabulary.words;
      at_target[row] = weight * (__builtin_expm1f(-surprise) + smoothing) - floor[row];
    }
    if (!keeping) return;

    const Gradients mine = {to.hidden.slice(block.first, block.count), to.weight, to.bias};
    const ProjectionGradients<E> gradients(vocabulary, x, projection.weight, mine, block.first > 0);
    parallel(threads, vocabulary.parts, [&](Index part) {
      Ahead ahead;
      gradients.start(part);
      vocabulary.for_tiles(part, [&](const Tile& tile) {
        for (Index group = 0, first = 0; first < block.count; ++group, first += kGroup) {
          const Scores d = {scratch(part), tile.words.count, smaller(kGroup, block.count - first)};
          Lanes factor = load<Lanes>(unit + first);
          const Lanes less = load<Lanes>(floor + first);
          for (Index row = 0; row < d.rows; row += kLanes)
            factor.v[row / kLanes] *= exp(load(kept.peaks(tile.index, group) + row) - load(peak + first + row));
          d.each([=, masses = kept.masses(tile.index, group)](Index w, Index row, int v) {
            d.set(w, row, Row(masses, w).part(row, kLanes).get(0) * factor.v[v] - less.v[v]);
          });
          for (Index row = 0; row < d.rows; ++row)
            if (tile.has(wanted[first + row]))
              d.at(wanted[first + row] - tile.words.first, row) = at_target[first + row];
          if (tile.next.count) ahead.want(kept.masses(tile.index + 1, group));
          if (to.hidden) ahead.want(tile.coming(projection.weight, group, logits.groups()));
          gradients.add(part, tile, group, d, ahead);
        }
      });
    });
    gradients.finish();
  });
}

}  // namespace
}  // namespace aelfast
