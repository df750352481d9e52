// What a sweep over a block of rows leaves for `sum_gradients`.
#pragma once

#include "sweeps/sweep.h"

namespace aelfast {
namespace {

constexpr Index kCacheBytes = 96 << 20;

// For each row of a group: the peak as it stood at a tile, and bounds on the size of that tile's masses and their sum.
struct Summary {
  float peaks[kGroup], most[kGroup], sums[kGroup];
};

// For each tile and group, the masses exp(logit - peak) in the engine's dtype. With room for fewer `tiles` than there
// are, tile t takes the place of tile t - `tiles`.
template <class E>
class ProbabilityCache {
 public:
  static Index most_rows(const Vocabulary& vocabulary) {
    const Index fitting = kCacheBytes / (vocabulary.tiles * kTile * size_of(E::kDType));
    return smaller(kBlock, larger(kGroup, fitting / kGroup * kGroup));
  }

  ProbabilityCache(Index tiles, Index rows)
      : tiles_(tiles),
        groups_(chunks(rows, kGroup)),
        stride_(smaller(kGroup, round_up(rows, kLanes * E::kPack))),
        masses_(kTile * stride_ / E::kPack, tiles * groups_),
        summaries_(1, tiles * groups_) {}

  Matrix masses(Index tile, Index group) const {
    return {(char*)masses_(tile % tiles_ * groups_ + group), E::kDType, kTile, stride_, stride_};
  }
  Summary& summary(Index tile, Index group) const { return *summaries_(tile % tiles_ * groups_ + group); }

  void keep(Index tile, Index group, const Scores& scores) const {
    const Matrix to = masses(tile, group);
    pack_along<E>(scores.matrix(), (float*)to.data, to.stride / E::kPack);
  }

 private:
  const Index tiles_, groups_, stride_;
  const Buffer<float> masses_;
  const Buffer<Summary> summaries_;
};

// A logit's gradient is mass * factor - floor, less `pull` at the target. Without cancelling, that one is `at_target`.
struct LogitGradients {
  Index target[kBlock];
  float peak[kBlock], unit[kBlock], floor[kBlock], pull[kBlock], at_target[kBlock];

  // For the vector of rows at `row` of the block. Lanes past the last row get 0.
  AELFAST_INLINE Vec factor(const Summary& summary, Index row) const {
    return load(unit + row) * exp(at_most(Vec{}, load(summary.peaks + row % kGroup) - load(peak + row)));
  }
};

}  // namespace
}  // namespace aelfast
