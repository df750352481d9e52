// One step of Bahdanau attention for one sequence.
#pragma once

#include "functions.h"

namespace aelfast {
namespace {

class Attending {
 public:
  Attending(const Attention& attention, Index sequence) : score_(attention.score, 0) {
    const Index positions = attention.keys.rows / attention.lengths.rows, row = attention.order.at<Index>(sequence);
    first = row * positions;
    length = larger(1, smaller(positions, attention.lengths.at<Index>(row)));
    keys_ = attention.keys.slice(first, length), values_ = attention.values.slice(first, length);
  }

  // Writes the weights, zero past the length, and adds their sum of the values to `projected`.
  void forward(const Row query, float* weights, Index positions, const Row projected) const {
    float peak = -kInfinity, total = 0;
    for (Index s = 0; s < length; ++s) {
      const Row key(keys_, s);
      Vec energy = {};
      for (Index i = 0; i < query.size; i += kLanes) energy += score_.get(i) * Math::tanh(key.get(i) + query.get(i));
      weights[s] = sum(energy);
      peak = weights[s] > peak ? weights[s] : peak;
    }
    const Row used(weights, length);
    used.fill([&](Index i) { return exp(used.get(i) - peak); });
    for (Index s = 0; s < length; ++s) total += weights[s];
    for (Index s = 0; s < positions; ++s) weights[s] = s < length ? weights[s] / total : 0;
    for (Index s = 0; s < length; ++s) add(Row(values_, s), projected, weights[s]);
  }

  // Sets d_query, and adds to d_keys and d_score. `gains` is scratch for a number a position.
  void backward(const Row query, const float* weights, const float* d_weights, const Row d_projected, const Row d_query,
                const Matrix& d_keys, const Row d_score, float* gains) const {
    // Gains are measured from the heaviest position's, so that nothing cancels when the weights are sharp.
    Index heaviest = 0;
    for (Index s = 0; s < length; ++s) {
      gains[s] = dot(d_projected, Row(values_, s)) + d_weights[s];
      heaviest = weights[s] > weights[heaviest] ? s : heaviest;
    }
    const float origin = gains[heaviest];
    float mean = 0;
    for (Index s = 0; s < length; ++s) mean += weights[s] * (gains[s] -= origin);

    d_query.fill([](Index) { return Vec{}; });
    for (Index s = 0; s < length; ++s) {
      const float d_energy = weights[s] * (gains[s] - mean);
      const Row key(keys_, s), d_key(d_keys, first + s);
      for (Index i = 0; i < query.size; i += kLanes) {
        const Vec squashed = Math::tanh(key.get(i) + query.get(i));
        const Vec d_sum = d_energy * score_.get(i) * (1.0f - squashed * squashed);
        d_score.set(i, d_score.get(i) + d_energy * squashed);
        d_query.set(i, d_query.get(i) + d_sum);
        d_key.set(i, d_key.get(i) + d_sum);
      }
    }
  }

 private:
  Index first, length;
  Matrix keys_, values_;
  const Row score_;
};

}  // namespace
}  // namespace aelfast
