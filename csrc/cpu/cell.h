// The GRU cell over one row of units.
#pragma once

#include "functions.h"

namespace aelfast {
namespace {

// A row that holds one gate after another, each of `width` units.
struct GateRow {
  Row row;
  Index width;

  AELFAST_INLINE Vec get(int gate, Index i) const { return row.part(gate * width, width).get(i); }
  AELFAST_INLINE void set(int gate, Index i, Vec value) const { row.part(gate * width, width).set(i, value); }
  AELFAST_INLINE Triple<Vec> get(Index i) const { return {get(0, i), get(1, i), get(2, i)}; }
  AELFAST_INLINE void set(Index i, const Triple<Vec>& value) const {
    set(0, i, value.reset), set(1, i, value.update), set(2, i, value.candidate);
  }
};

// Advances `state` in place, and saves the gates.
inline void cell_forward(const Row projected, const Row recurrent, const Row state, const Row gates) {
  const GateRow from_input = {projected, state.size}, from_state = {recurrent, state.size}, saved = {gates, state.size};
  for (Index i = 0; i < state.size; i += kLanes) {
    const Gates<Vec> now = gru_gates<Math>(from_input.get(i), from_state.get(i));
    saved.set(i, {now.reset, now.update, now.candidate});
    saved.set(3, i, now.recurrent_candidate);
    state.set(i, gru_state(now, state.get(i)));
  }
}

// Replaces `d_state`, the new state's gradient, by the direct part of the previous state's.
inline void cell_backward(const Row gates, const Row previous, const Row d_state, const Row d_projected,
                          const Row d_recurrent) {
  const Index width = d_state.size;
  const GateRow saved = {gates, width}, to_input = {d_projected, width}, to_state = {d_recurrent, width};
  for (Index i = 0; i < width; i += kLanes) {
    const Gates<Vec> then = {saved.get(0, i), saved.get(1, i), saved.get(2, i), saved.get(3, i)};
    const CellGradients<Vec> found = gru_backward(then, previous.get(i), d_state.get(i));
    to_input.set(i, found.projected);
    to_state.set(i, found.recurrent);
    d_state.set(i, found.previous);
  }
}

}  // namespace
}  // namespace aelfast
