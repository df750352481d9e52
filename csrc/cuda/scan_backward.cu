// The persistent GRU, backward through time. Shapes are in aelfast/kernels/interface.py.
#include "scan.cuh"

namespace aelfast {
namespace {

template <class T>
struct Backward {
  Sequences sequences;
  Layout layout;
  Memory<T> memory;
  int hidden;
  const uint4* packed;
  const T *previous, *gates, *grad_outputs, *grad_last;
  const float *weights, *grad_weights;
  T *grad_projected, *grad_recurrent, *grad_state, *grad_keys;
  float *grad_score, *grad_energies;  // The latter is (N, S) scratch.
};

// The queries' gradient, into `vectors` after the gates', from that of the projected inputs.
template <class T>
AELFAST_DEVICE void attend_backward(const Backward<T>& p, Step step, const float* grad_projected, float* grad_score,
                                    T* vectors, int stride) {
  const Memory<T>& memory = p.memory;
  const int H = p.hidden, A = memory.width, S = memory.positions, first = p.sequences.first();
  for (int item = warp(); item < step.active * S; item += kScanWarps) {
    const int member = item / S, position = item % S;
    if (position >= memory.used(first + member)) continue;
    const T* value = memory.values + (memory.start(first + member) + position) * 3 * H;
    float pull = lane() == 0 ? p.grad_weights[step.row * S + item] : 0.0f;
#pragma unroll 12
    for (int j = lane(); j < 3 * H; j += kLanes) pull += grad_projected[member * 3 * H + j] * float(value[j]);
    pull = warp_sum(pull);
    if (lane() == 0) p.grad_energies[step.row * S + item] = pull;
  }
  __syncthreads();
  if (warp() < step.active) {
    const float* weights = p.weights + (step.row + warp()) * S;
    float* row = p.grad_energies + (step.row + warp()) * S;
    const int used = memory.used(first + warp());
    float centre = 0.0f;
    for (int s = lane(); s < used; s += kLanes) centre += weights[s] * row[s];
    centre = warp_sum(centre);
    for (int s = lane(); s < used; s += kLanes) row[s] = weights[s] * (row[s] - centre);
  }
  __syncthreads();
  for (int item = threadIdx.x; item < p.sequences.count() * A; item += kScanThreads) {
    const int member = item / A, a = item % A;
    float grad_query = 0.0f;
    if (member < step.active) {
      const int64_t row = step.row + member;
      const int used = memory.used(first + member);
      const float query = float(p.gates[row * (4 * H + A) + 4 * H + a]);
      const T* key = memory.keys + memory.start(first + member) * A + a;
      float score_sum = 0.0f;
#pragma unroll 8
      for (int s = 0; s < used; ++s, key += A) {
        const float grad = p.grad_energies[row * S + s], activation = Math<T>::tanh(float(*key) + query);
        score_sum += grad * activation;
        grad_query += grad * (1.0f - activation * activation);
      }
      grad_query *= float(memory.score[a]);
      grad_score[item] += score_sum;
      p.grad_recurrent[row * (3 * H + A) + 3 * H + a] = T(grad_query);
    }
    vectors[member * stride + 3 * H + a] = T(grad_query);
  }
  __syncthreads();
}

template <class T>
struct Saved {
  Gates<T> gates;
  T previous, grad;
};

template <class T, bool kAttends>
__global__ void __launch_bounds__(kScanThreads, 1) scan_backward_kernel(const __grid_constant__ Backward<T> p) {
  const int H = p.hidden, A = kAttends ? p.memory.width : 0;
  const int first = p.sequences.first(), count = p.sequences.count(), length = p.sequences.length(first);
  const Shape<T> shape(H, 3 * H + A);
  T* vectors = shared_at<T>(0);
  float* products = shared_at<float>(p.layout.products);
  // A state's gradient is its entry here, by the direct path, plus its entry in `products`.
  float* carried = shared_at<float>(p.layout.floats);
  float* grad_score = carried + count * H;
  float* grad_projected = grad_score + count * A;

  clear_shared(p.layout);
  for (int item = threadIdx.x; item < count * H; item += kScanThreads) {
    carried[item] = float(p.grad_last[int64_t{first} * H + item]);
  }
  const Resident<T> matrix(p.packed, shape, shared_at<uint4>(p.layout.cache), p.layout.cap);
  const auto load_saved = [&](Step step, int item) -> Saved<T> {
    if (item >= step.active * H) return {};
    const T* gates = p.gates + (step.row + item / H) * (4 * H + A) + item % H;
    return {load_gates(gates, H), p.previous[step.row * H + item], p.grad_outputs[step.row * H + item]};
  };

  Step step = p.sequences.at(length - 1, length);
  Saved<T> saved = load_saved(step, threadIdx.x);
  for (int index = length - 1; index >= 0; --index) {
    for (int item = threadIdx.x; item < count * H; item += kScanThreads) {
      const int member = item / H, unit = item % H;
      const float grad = carried[item] + products[member * shape.output_stride() + unit];
      CellGradients<float> grads{{}, {}, grad};  // A sequence that is not running passes its gradient on.
      if (member < step.active) {
        const int64_t row = step.row + member;
        grads = gru_backward(widen(saved.gates), float(saved.previous), grad + float(saved.grad));
        saved = load_saved(step, item + kScanThreads);
        store(p.grad_projected + row * 3 * H + unit, H, grads.projected);
        store(p.grad_recurrent + row * (3 * H + A) + unit, H, grads.recurrent);
        if constexpr (kAttends) store(grad_projected + member * 3 * H + unit, H, grads.projected);
      }
      store(vectors + member * shape.input_stride() + unit, H, grads.recurrent);
      carried[item] = grads.previous;
    }
    __syncthreads();
    if constexpr (kAttends) attend_backward(p, step, grad_projected, grad_score, vectors, shape.input_stride());
    if (index > 0) {
      step = p.sequences.at(index - 1, length);
      saved = load_saved(step, threadIdx.x);  // It arrives during the product.
    }
    matrix.multiply(vectors, products, count);
    __syncthreads();
  }
  for (int item = threadIdx.x; item < count * H; item += kScanThreads) {
    p.grad_state[int64_t{first} * H + item] = T(carried[item] + products[item / H * shape.output_stride() + item % H]);
  }
  for (int item = threadIdx.x; item < count * A; item += kScanThreads)
    p.grad_score[int64_t{first} * A + item] = grad_score[item];
}

// The keys' gradient has no part in the recurrence, so it is summed afterwards: a block to a sequence's position.
template <class T>
__global__ void keys_backward_kernel(const __grid_constant__ Backward<T> p) {
  const Memory<T>& memory = p.memory;
  const int H = p.hidden, A = memory.width, S = memory.positions;
  const int sequence = blockIdx.x / S, position = blockIdx.x % S;
  const int length = position < memory.used(sequence) ? p.sequences.length(sequence) : 0;
  const int64_t start = (memory.start(sequence) + position) * A;
  for (int a = threadIdx.x; a < A; a += blockDim.x) {
    const float key = float(memory.keys[start + a]);
    float sum = 0.0f;
#pragma unroll 4
    for (int time = 0; time < length; ++time) {
      const int64_t row = p.sequences.offsets[time] + sequence;
      const float activation = Math<T>::tanh(key + float(p.gates[row * (4 * H + A) + 4 * H + a]));
      sum += p.grad_energies[row * S + position] * (1.0f - activation * activation);
    }
    p.grad_keys[start + a] = T(sum * float(memory.score[a]));
  }
}

template <class T>
void run(const Arguments& a) {
  const Queue queue(a);
  const Memory<T> memory(a);
  const int H = a.size("hidden"), A = memory.width, columns = 3 * H + A;
  const auto [sequences, layout] = arrange(queue, a, Shape<T>(H, columns), A ? H + columns : H, 0);
  const uint4* packed = pack<T>(queue, {a.address("weight"), 1, H, 1, H, columns, a.address("packed")});
  const Backward<T> parameters{sequences,
                               layout,
                               memory,
                               H,
                               packed,
                               a.address("previous"),
                               a.address("gates"),
                               a.address("grad_outputs"),
                               a.address("grad_last"),
                               a.address("weights"),
                               a.address("grad_weights"),
                               a.address("grad_projected"),
                               a.address("grad_recurrent"),
                               a.address("grad_state"),
                               a.address("grad_keys"),
                               a.address("grad_score"),
                               a.address("grad_energies")};
  queue.launch("the GRU's backward pass", A ? scan_backward_kernel<T, true> : scan_backward_kernel<T, false>,
               dim3(ceil_div(sequences.batch, sequences.group)), kScanThreads, layout.bytes, parameters);
  if (A == 0) return;
  queue.launch("the keys' gradient", keys_backward_kernel<T>, dim3(sequences.batch * memory.positions),
               least(ceil_div(A, kLanes), 8) * kLanes, 0, parameters);
}

}  // namespace

void scan_backward(const Arguments& arguments) {
  with_element(arguments, [&](auto element) { run<decltype(element)>(arguments); });
}

}  // namespace aelfast
