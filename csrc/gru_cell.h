// The GRU cell's maths, for one unit (float) on a GPU or a vector of units on a CPU.
// Math supplies sigmoid and tanh for the type V. Gate order and formulas are torch.nn.GRUCell's.
#pragma once

#ifdef __CUDACC__
#define AELFAST_INLINE __host__ __device__ __forceinline__
#else
#define AELFAST_INLINE inline __attribute__((always_inline))
#endif

namespace aelfast {

// One value per gate: of input @ weight_ih.T + bias_ih, of state @ weight_hh.T + bias_hh, or a gradient.
template <class V>
struct Triple {
  V reset, update, candidate;
};

// What the backward pass needs from a step, in the order in which it is stored.
template <class V>
struct Gates {
  V reset, update, candidate, recurrent_candidate;
};

template <class Math, class V>
AELFAST_INLINE Gates<V> gru_gates(const Triple<V>& projected, const Triple<V>& recurrent) {
  const V reset = Math::sigmoid(projected.reset + recurrent.reset);
  const V update = Math::sigmoid(projected.update + recurrent.update);
  return {reset, update, Math::tanh(projected.candidate + reset * recurrent.candidate), recurrent.candidate};
}

template <class V>
AELFAST_INLINE V gru_state(const Gates<V>& gates, V previous) {
  return gates.candidate + gates.update * (previous - gates.candidate);
}

template <class V>
struct CellGradients {
  Triple<V> projected, recurrent;
  V previous;  // The direct path alone: the caller adds recurrent @ weight_hh.
};

template <class V>
AELFAST_INLINE CellGradients<V> gru_backward(const Gates<V>& gates, V previous, V grad) {
  const V candidate = grad * (1.0f - gates.update) * (1.0f - gates.candidate * gates.candidate);
  const V update = grad * (previous - gates.candidate) * gates.update * (1.0f - gates.update);
  const V reset = candidate * gates.recurrent_candidate * gates.reset * (1.0f - gates.reset);
  return {{reset, update, candidate}, {reset, update, candidate * gates.reset}, grad * gates.update};
}

}  // namespace aelfast
