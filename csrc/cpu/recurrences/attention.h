// One step of Bahdanau attention for one sequence.
#pragma once

#include "simd/functions.h"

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

  // Writes the weights, zero past the length, and adds their sum of the values to `projected`. Both rows are float32.
  AELFAST_FLAT void forward(const Row query, float* weights, Index positions, const Row projected) const {
    float peak = -kInfinity, total = 0;
    for (Index s = 0; s < length; ++s) {
      Vec energy = {};
      for_units(s, [&](auto at, DType dtype, Vec key) {
        energy += at(score_, dtype).get(0) * Math::tanh(key + at(query, DType::f32).get(0));
      });
      weights[s] = sum(energy);
      peak = weights[s] > peak ? weights[s] : peak;
    }
    const Row used(weights, length);
    used.fill([&](Index i) { return exp(used.get(i) - peak); });
    for (Index s = 0; s < length; ++s) total += weights[s];
    for (Index s = 0; s < positions; ++s) weights[s] = s < length ? weights[s] / total : 0;
    for (Index s = 0; s < length; ++s) add(Row(values_, s), projected, weights[s]);
  }

  // Sets d_query, and adds to d_keys and d_score. They are float32, and `query` has the keys' dtype. `gains` is
  // scratch for a number a position.
  AELFAST_FLAT void backward(const Row query, const float* weights, const float* d_weights, const Row d_projected,
                             const Row d_query, const Matrix& d_keys, const Row d_score, float* gains) const {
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
      const Row d_key(d_keys, first + s);
      for_units(s, [&](auto at, DType dtype, Vec key) {
        const Vec squashed = Math::tanh(key + at(query, dtype).get(0));
        const Vec d_sum = d_energy * at(score_, dtype).get(0) * (1.0f - squashed * squashed);
        const auto add = [&](const Row& to, Vec term) { at(to, DType::f32).set(0, at(to, DType::f32).get(0) + term); };
        add(d_score, d_energy * squashed), add(d_query, d_sum), add(d_key, d_sum);
      });
    }
  }

 private:
  // Calls work(at, dtype, key) on each vector of position s's key. at(row, dtype) is the same part of another row.
  template <class F>
  void for_units(Index s, F work) const {
    const Row key(keys_, s);
    with_dtype(key.dtype, [&](DType known) {
      for_vectors(key.size, [&](Index i, Index count) {
        const auto at = [&](const Row& row, DType dtype) { return row.as(dtype).part(i, count); };
        work(at, known, at(key, known).get(0));
      });
    });
  }

  Index first, length;
  Matrix keys_, values_;
  const Row score_;
};

}  // namespace
}  // namespace aelfast
