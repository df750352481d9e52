// The soft rollout: the cell and the vocabulary sweep in turn, over the rows that are still running.
#pragma once

#include "recurrences/cell.h"
#include "sweeps/soft_embed.h"

#ifdef AELFAST_INT8
#include "packed/ops.h"
#endif

namespace aelfast {
namespace {

// The rows that run one step.
class Running {
 public:
  explicit Running(Index batch) : batch_(batch), rows_(batch) {}

  // Returns how many rows run `step`.
  Index select(const Matrix& lengths, Index step) {
    step_ = step, count = 0;
    for (Index row = 0; row < batch_; ++row)
      if (step < lengths.at<Index>(row)) rows_()[count++] = row;
    return count;
  }

  // Their rows of a (B, ·) matrix, and of a (T × B, ·) matrix at this step or the one before.
  Matrix of(const Matrix& m) const { return m.pick(rows_(), count); }
  Matrix now(const Matrix& m) const { return of(m.slice(step_ * batch_, batch_)); }
  Matrix before(const Matrix& m, const Matrix& first) const {
    return of(step_ ? m.slice((step_ - 1) * batch_, batch_) : first);
  }
  Tables now(const Tables& tables) const {
    return {tables.projection.for_rows([&](const Matrix& m) { return now(m); }), tables.embedding};
  }
  Soft soft(const Trace& trace) const {
    return {now(trace.expected), now(trace.offset), now(trace.top), now(trace.lse)};
  }

  // Calls work(part, some of them) on all threads, at most kGroup rows at a time.
  template <class F>
  void for_bands(int threads, F work) const {
    const Index parts = smaller(threads, chunks(count, 4));
    parallel(threads, parts, [&](Index part) {
      const Range mine = share(count, part, parts);
      for (Index first = mine.first; first < mine.end(); first += kGroup)
        work(part, Range{first, smaller(kGroup, mine.end() - first)});
    });
  }

  Index count = 0;

 private:
  const Index batch_;
  const Buffer<Index> rows_;
  Index step_ = 0;
};

#ifndef AELFAST_INT8
// Without 8-bit products no pack is made, so these are never called.
struct PackedSweeps {
  PackedSweeps(int, const Tables&, const Pack&, Index) {}
  Paths paths;
  void forward(Matrix, Soft, Matrix) {}
  void backward(Matrix, Soft, Matrix, Matrix, Matrix) {}
};
#endif

template <class E>
Paths rollout(int threads, Matrix first_input, Matrix state, Cell cell, Tables tables, Pack pack, Matrix record,
              Matrix noise, bool straight_through, Index end_id, Trace trace) {
  const Index batch = state.rows, width = state.cols;
  const Panels<E> weight_ih(threads, cell.weight_ih, Sum::across), weight_hh(threads, cell.weight_hh, Sum::across);
  const Floats states(batch, width), projections(kGroup, 3 * width, threads), recurrents(kGroup, 3 * width, threads);
  const Buffer<float> scratch(left_size<E>(kGroup, larger(width, first_input.cols)), threads);
  for (Index row = 0; row < batch; ++row) copy(Row(state, row), Row(states(), row));

  Running running(batch);
  PackedSweeps sweeps(threads, tables, pack, running.select(trace.lengths, 0));
  for (Index step = 0; running.select(trace.lengths, step); ++step) {
    const Matrix input = running.before(trace.outputs, first_input), current = running.of(states());
    const Matrix noisy = running.now(trace.noisy), outputs = running.now(trace.outputs);
    running.for_bands(threads, [&](Index part, Range band) {
      const Matrix projected = projections(part), recurrent = recurrents(part);
      matmul<E>(input.slice(band.first, band.count), weight_ih, into(projected), scratch(part));
      matmul<E>(current.slice(band.first, band.count), weight_hh, into(recurrent), scratch(part));
      for (Index r = 0, row = band.first; r < band.count; ++r, ++row) {
        const Row now(current, row), shake(running.now(noise), row);
        add(Row(cell.bias_ih, 0), Row(projected, r));
        add(Row(cell.bias_hh, 0), Row(recurrent, r));
        cell_forward(Row(projected, r), Row(recurrent, r), now, Row(running.now(trace.gates), row));
        copy(now, Row(running.now(trace.states), row));
        Row(noisy, row).fill([&](Index i) { return now.get(i) + shake.get(i); });
      }
    });

    const Soft soft = running.soft(trace);
    record ? sweeps.forward(noisy, soft, record.slice(step * batch, batch))
           : soft_embed<E>(threads, noisy, running.now(tables), soft);
    for (Index row = 0; row < running.count; ++row) {
      const Index top = soft.top.at<Index>(row);
      const float lse = soft.lse.at<float>(row);
      copy(straight_through && lse == lse ? Row(tables.embedding, top) : Row(soft.expected, row), Row(outputs, row));
      if (top == end_id) running.of(trace.lengths).at<Index>(row) = step + 1;
    }
  }
  return sweeps.paths;
}

template <class E>
Paths rollout_backward(int threads, Trace trace, Matrix state, Cell cell, Tables tables, Pack pack, Matrix record,
                       Matrix grad, TraceGradients to) {
  const Index batch = state.rows, width = state.cols;
  const Panels<E> weight_ih(threads, cell.weight_ih, Sum::down), weight_hh(threads, cell.weight_hh, Sum::down);
  // What each row's later steps have sent back to its state and to its input.
  const Floats d_states(batch, width), d_inputs(batch, grad.cols), d_noisy(batch, width);
  const Floats products(kGroup, larger(width, grad.cols), threads);
  const Buffer<float> scratch(left_size<E>(kGroup, 3 * width), threads);
  clear(d_states()), clear(d_inputs());

  Running running(batch);
  PackedSweeps sweeps(threads, tables, pack, running.select(trace.lengths, 0));
  for (Index step = grad.rows / batch - 1; step >= 0; --step) {
    if (!running.select(trace.lengths, step)) continue;
    const Matrix d_state = running.of(d_states()), d_input = running.of(d_inputs()), d_output = running.now(to.outputs);
    for (Index row = 0; row < running.count; ++row) {
      const Row upstream(running.now(grad), row), fed_back(d_input, row);
      Row(d_output, row).fill([&](Index i) { return upstream.get(i) + fed_back.get(i); });
    }
    const Matrix noisy = running.now(trace.noisy);
    if (record)
      sweeps.backward(noisy, running.soft(trace), record.slice(step * batch, batch), d_output, d_noisy());
    else
      soft_embed_backward<E>(threads, noisy, running.now(tables), running.soft(trace), d_output, {d_noisy(), {}, {}},
                             {});

    const Matrix d_projected = running.now(to.projected), d_recurrent = running.now(to.recurrent);
    running.for_bands(threads, [&](Index part, Range band) {
      for (Index row = band.first; row < band.end(); ++row) {
        add(Row(d_noisy(), row), Row(d_state, row));
        cell_backward(Row(running.now(trace.gates), row), Row(running.before(trace.states, state), row),
                      Row(d_state, row), Row(d_projected, row), Row(d_recurrent, row));
      }
      const Matrix product = products(part);
      matmul<E>(d_recurrent.slice(band.first, band.count), weight_hh, into(product), scratch(part));
      for (Index r = 0; r < band.count; ++r) add(Row(product, r), Row(d_state, band.first + r));
      matmul<E>(d_projected.slice(band.first, band.count), weight_ih, into(product), scratch(part));
      for (Index r = 0; r < band.count; ++r) copy(Row(product, r), Row(d_input, band.first + r));
    });
  }
  for (Index row = 0; row < batch; ++row) {
    copy(Row(d_states(), row), Row(to.state, row));
    copy(Row(d_inputs(), row), Row(to.first_input, row));
  }
  return sweeps.paths;
}

}  // namespace
}  // namespace aelfast
