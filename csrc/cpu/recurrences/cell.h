// The GRU cell over one row of units.
#pragma once

#include "simd/functions.h"

namespace aelfast {
namespace {

// Units [first, first + count), at most a vector, of a row that holds one gate after another, each of `width` units.
struct GateUnits {
  Row row;
  Index width, first, count;

  AELFAST_INLINE Vec get(int gate) const { return row.part(gate * width + first, count).get(0); }
  AELFAST_INLINE void set(int gate, Vec value) const { row.part(gate * width + first, count).set(0, value); }
  AELFAST_INLINE Triple<Vec> get() const { return {get(0), get(1), get(2)}; }
  AELFAST_INLINE void set(const Triple<Vec>& value) const {
    set(0, value.reset), set(1, value.update), set(2, value.candidate);
  }
};

// Advances `state` in place, and saves the gates. `recurrent` and `state` are float32.
AELFAST_FLAT void cell_forward(const Row projected, const Row recurrent, const Row state, const Row gates) {
  with_dtype(projected.dtype, [&](DType given) {
    with_dtype(gates.dtype, [&](DType kept) {
      for_vectors(state.size, [&](Index i, Index count) {
        const auto units = [&](const Row& row, DType dtype) { return GateUnits{row.as(dtype), state.size, i, count}; };
        const Gates<Vec> now = gru_gates<Math>(units(projected, given).get(), units(recurrent, DType::f32).get());
        units(gates, kept).set({now.reset, now.update, now.candidate});
        units(gates, kept).set(3, now.recurrent_candidate);
        units(state, DType::f32).set(0, gru_state(now, units(state, DType::f32).get(0)));
      });
    });
  });
}

// Replaces `d_state`, the new state's gradient in float32, by the direct part of the previous state's. `previous` has
// the dtype of `gates`, and the two other gradients have one dtype.
AELFAST_FLAT void cell_backward(const Row gates, const Row previous, const Row d_state, const Row d_projected,
                                const Row d_recurrent) {
  with_dtype(gates.dtype, [&](DType kept) {
    with_dtype(d_projected.dtype, [&](DType wanted) {
      for_vectors(d_state.size, [&](Index i, Index count) {
        const auto units = [&](const Row& row, DType dtype) {
          return GateUnits{row.as(dtype), d_state.size, i, count};
        };
        const GateUnits saved = units(gates, kept), grad = units(d_state, DType::f32);
        const Gates<Vec> then = {saved.get(0), saved.get(1), saved.get(2), saved.get(3)};
        const CellGradients<Vec> found = gru_backward(then, units(previous, kept).get(0), grad.get(0));
        units(d_projected, wanted).set(found.projected);
        units(d_recurrent, wanted).set(found.recurrent);
        grad.set(0, found.previous);
      });
    });
  });
}

}  // namespace
}  // namespace aelfast
