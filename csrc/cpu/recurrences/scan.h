// The teacher-forced GRU. Sequences are independent, so a thread takes a band of them through all steps and
// never waits for another.
#pragma once

#include "matmul/matmul.h"
#include "recurrences/attention.h"
#include "recurrences/cell.h"

namespace aelfast {
namespace {

// Band b holds sequences b, b + count, b + 2 count, ...: they are sorted by length, so bands get equal work.
class Bands {
 public:
  Bands(int threads, const Matrix& sizes)
      : parts(smaller(threads, sizes.at<Index>(0))),
        count(round_up(chunks(sizes.at<Index>(0), kMostRows), parts)),
        rows(chunks(sizes.at<Index>(0), count)),
        sizes_(sizes),
        starts_(sizes.rows) {
    for (Index t = 0, start = 0; t < sizes.rows; start += sizes.at<Index>(t++)) starts_()[t] = start;
  }

  // The band's rows of a matrix that has one for each of the first `sequences`.
  Matrix of(Index band, const Matrix& m, Index sequences) const {
    return {m.address(band), m.dtype, chunks(sequences - band, count), m.cols, m.stride * count};
  }

  // Calls work(at) for each step that the band runs, where at(m) gives its rows of a packed matrix.
  template <class F>
  void for_steps(Index band, bool backwards, F work) const {
    for (Index i = 0; i < sizes_.rows; ++i) {
      const Index t = backwards ? sizes_.rows - 1 - i : i, size = sizes_.at<Index>(t);
      if (band < size) work([&](const Matrix& m) { return of(band, m.slice(starts_()[t], size), size); });
    }
  }

  const Index parts, count, rows;

 private:
  static constexpr Index kMostRows = 72;
  const Matrix sizes_;
  const Buffer<Index> starts_;
};

inline void copy(const Matrix& from, const Matrix& to) {
  for (Index row = 0; row < smaller(from.rows, to.rows); ++row) copy(Row(from, row), Row(to, row));
}

template <class E>
void scan(int threads, Matrix projected, Matrix sizes, Matrix state, Matrix weight, Matrix bias, bool reverse,
          Attention attention, Scan to) {
  const Index width = state.cols, query = weight.rows - 3 * width;
  const Bands bands(threads, sizes);
  const Panels<E> packed(threads, weight, Sum::across);
  const Floats states(bands.rows, width, bands.parts), recurrents(bands.rows, weight.rows, bands.parts);
  const Floats inputs(1, 3 * width, bands.parts);
  const Buffer<float> scratch(left_size<E>(bands.rows, width), bands.parts);

  parallel(threads, bands.parts, [&](Index part) {
    const Matrix now = states(part), recurrent = recurrents(part);
    for (Index band = part; band < bands.count; band += bands.parts) {
      copy(bands.of(band, state, state.rows), now);
      bands.for_steps(band, reverse, [&](auto at) {
        const Matrix input = at(projected), previous = at(to.previous), gates = at(to.gates), outputs = at(to.outputs);
        copy(now, previous);
        matmul<E>(now.slice(0, input.rows), packed, into(recurrent), scratch(part));
        for (Index r = 0; r < input.rows; ++r) {
          Row from_input(input, r);
          const Row from_state(recurrent, r);
          add(Row(bias, 0), from_state);
          if (attention.keys) {
            copy(from_input, Row(inputs(part), 0));
            from_input = Row(inputs(part), 0);
            copy(from_state.part(3 * width, query), Row(gates, r).part(4 * width, query));
            Attending(attention, band + r * bands.count)
                .forward(from_state.part(3 * width, query), &at(to.weights).template at<float>(r), to.weights.cols,
                         from_input);
          }
          cell_forward(from_input, from_state, Row(now, r), Row(gates, r));
          copy(Row(now, r), Row(outputs, r));
        }
      });
      copy(now, bands.of(band, to.last, state.rows));
    }
  });
}

template <class E>
void scan_backward(int threads, Scan saved, Matrix sizes, Matrix weight, bool reverse, Attention attention,
                   Scan upstream, ScanGradients to) {
  const Index width = weight.cols, query = weight.rows - 3 * width, sequences = to.state.rows;
  const Bands bands(threads, sizes);
  const Panels<E> packed(threads, weight, Sum::down);
  const Floats d_states(bands.rows, width, bands.parts), d_inputs(1, 3 * width, bands.parts);
  const Floats d_recurrents(bands.rows, weight.rows, bands.parts);
  const Buffer<float> scratch(left_size<E>(bands.rows, weight.rows), bands.parts),
      gains(saved.weights.cols, bands.parts);

  // The gates' gradients pass through float32 scratch only if attention or the matmul would gain from the digits.
  const bool wide = attention.keys || to.recurrent.dtype != E::kDType;

  parallel(threads, bands.parts, [&](Index part) {
    const Matrix d_state = d_states(part);
    for (Index band = part; band < bands.count; band += bands.parts) {
      copy(bands.of(band, upstream.last, sequences), d_state);
      bands.for_steps(band, !reverse, [&](auto at) {
        const Matrix grad = at(upstream.outputs), previous = at(saved.previous), gates = at(saved.gates);
        const Matrix d_projected = at(to.projected), d_recurrent = wide ? d_recurrents(part) : at(to.recurrent);
        for (Index r = 0; r < grad.rows; ++r) {
          const Row d_input = wide ? Row(d_inputs(part), 0) : Row(d_projected, r);
          add(Row(grad, r), Row(d_state, r));
          cell_backward(Row(gates, r), Row(previous, r), Row(d_state, r), d_input, Row(d_recurrent, r));
          if (wide) copy(d_input, Row(d_projected, r));
          if (const Index sequence = band + r * bands.count; attention.keys)
            Attending(attention, sequence)
                .backward(Row(gates, r).part(4 * width, query), &at(saved.weights).template at<float>(r),
                          &at(upstream.weights).template at<float>(r), d_input,
                          Row(d_recurrent, r).part(3 * width, query), to.keys, Row(to.score, sequence), gains(part));
        }
        if (wide) copy(d_recurrent, at(to.recurrent));
        matmul<E>(d_recurrent.slice(0, grad.rows), packed, into(d_state, true), scratch(part));
      });
      copy(d_state, bands.of(band, to.state, sequences));
    }
  });
}

}  // namespace
}  // namespace aelfast
