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

template <class T, bool kAttends>
using Matrix = Resident<T, 1, (sizeof(T) == 4 ? 6 : 9) - kAttends>;

// The queries' gradient, into `vectors` after the gates', from that of the projected inputs.
template <class T>
AELFAST_DEVICE void attend_backward(const Backward<T>& p, Step step, const float* grad_projected, float* grad_score,
                                    T* vectors) {
  const int H = p.hidden, A = p.memory.width, S = p.memory.positions;
  const Attended<T> attended(p.layout);
  float* energies = attended.energies(p.grad_energies + step.row * S);
  // What the later stages first need from global memory arrives during the first.
  const float* weights = p.weights + (step.row + warp()) * S;
  const float first_weight = warp() < step.active && lane() < S ? weights[lane()] : 0.0f;
  const auto load_query = [&](int item) {
    return item < step.active * A ? p.gates[(step.row + item / A) * (4 * H + A) + 4 * H + item % A] : T{};
  };
  T next_query = load_query(threadIdx.x);

  for (int item = warp(); item < step.active * S; item += kScanWarps) {
    const int member = item / S, position = item % S;
    const Source<T> source = attended.sources[member];
    if (position >= source.used) continue;
    const T* value = source.values + int64_t{position} * 3 * H;
    const float upstream = p.grad_weights[step.row * S + item];
    float pull = 0.0f;
#pragma unroll 8
    for (int j = lane(); j < 3 * H; j += kLanes) pull += grad_projected[member * 3 * H + j] * float(value[j]);
    pull = warp_sum(pull);
    if (lane() == 0) energies[item] = pull + upstream;
  }
  __syncthreads();
  if (warp() < step.active) {
    float *row = energies + warp() * S, *kept = p.grad_energies + (step.row + warp()) * S;
    const int used = attended.sources[warp()].used;
    const auto weight = [&](int s) { return s < kLanes ? first_weight : weights[s]; };
    float centre = 0.0f;
#pragma unroll 1
    for (int s = lane(); s < used; s += kLanes) centre += weight(s) * row[s];
    centre = warp_sum(centre);
#pragma unroll 1
    for (int s = lane(); s < used; s += kLanes) kept[s] = row[s] = weight(s) * (row[s] - centre);
  }
  __syncthreads();
  for (int item = threadIdx.x; item < p.sequences.count() * A; item += kScanThreads) {
    const int member = item / A, a = item % A;
    const float query = float(next_query);
    next_query = load_query(item + kScanThreads);
    float grad_query = 0.0f;
    if (member < step.active) {
      const Source<T> source = attended.sources[member];
      const T* key = source.keys + a;
      const float* grads = energies + member * S;
      float score_sum = 0.0f;
#pragma unroll 8
      for (int s = 0; s < source.used; ++s, key += A) {
        const float activation = Math<T>::tanh(float(*key) + query);
        score_sum += grads[s] * activation;
        grad_query += grads[s] * (1.0f - activation * activation);
      }
      grad_query *= attended.score[a];
      grad_score[item] += score_sum;
      p.grad_recurrent[(step.row + member) * (3 * H + A) + 3 * H + a] = T(grad_query);
    }
    vectors[member * p.layout.input_stride + 3 * H + a] = T(grad_query);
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
  const Layout& layout = p.layout;
  const int H = p.hidden, A = kAttends ? p.memory.width : 0;
  const int first = p.sequences.first(), count = p.sequences.count();
  const Units own(H);
  T* vectors = shared_at<T>(0);
  float* products = shared_at<float>(layout.products);
  // A state's gradient is its entry here, by the direct path, plus its entry in `products`.
  float* carried = shared_at<float>(layout.floats);
  float* grad_score = carried + count * H;
  float* grad_projected = grad_score + count * A;

  const Matrix<T, kAttends> matrix(p.packed, layout);
  clear_shared(layout);
  for (int item = threadIdx.x; item < count * H; item += kScanThreads) {
    carried[item] = float(p.grad_last[int64_t{first} * H + item]);
  }
  if constexpr (kAttends) Attended<T>(layout).stage(p.memory, p.sequences, H);
  const auto load_saved = [&](Step step, int member) -> Saved<T> {
    if (member >= step.active) return {};
    const int64_t row = step.row + member;
    return {load_gates(p.gates + row * (4 * H + A) + own.unit, H), p.previous[row * H + own.unit],
            p.grad_outputs[row * H + own.unit]};
  };
  Walk walk(p.sequences, !p.sequences.reverse);
  Step step = walk.next();
  Saved<T> saved = load_saved(step, own.first);
  await_copies();
  __syncthreads();

  while (step.active > 0) {
#pragma unroll 1
    for (int member = own.first; member < count; member += own.stride) {
      const int item = member * H + own.unit;
      const float grad = carried[item] + products[member * layout.output_stride + own.unit];
      CellGradients<float> grads{{}, {}, grad};  // A sequence that is not running passes its gradient on.
      if (member < step.active) {
        const int64_t row = step.row + member;
        grads = gru_backward(widen(saved.gates), float(saved.previous), grad + float(saved.grad));
        saved = load_saved(step, member + own.stride);
        store(p.grad_projected + row * 3 * H + own.unit, H, grads.projected);
        store(p.grad_recurrent + row * (3 * H + A) + own.unit, H, grads.recurrent);
        if constexpr (kAttends) store(grad_projected + member * 3 * H + own.unit, H, grads.projected);
      }
      store(vectors + member * layout.input_stride + own.unit, H, grads.recurrent);
      carried[item] = grads.previous;
    }
    __syncthreads();
    if constexpr (kAttends) attend_backward(p, step, grad_projected, grad_score, vectors);
    step = walk.next();
    saved = load_saved(step, own.first);  // It arrives during the product.
    matrix.multiply(vectors, products, count);
    __syncthreads();
  }
  for (int item = threadIdx.x; item < count * H; item += kScanThreads) {
    p.grad_state[int64_t{first} * H + item] = T(carried[item] + products[item / H * layout.output_stride + item % H]);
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
      const int64_t row = p.sequences.offset(time) + sequence;
      const float activation = Math<T>::tanh(key + float(p.gates[row * (4 * H + A) + 4 * H + a]));
      sum += p.grad_energies[row * S + position] * (1.0f - activation * activation);
    }
    p.grad_keys[start + a] = T(sum * float(memory.score[a]));
  }
}

template <class T, bool kAttends>
void run(const Arguments& a) {
  const Queue queue(a);
  const Memory<T> memory(a);
  const int H = a.size("hidden"), A = memory.width, columns = 3 * H + A;
  const auto [sequences, layout] = arrange<Matrix<T, kAttends>>(queue, a, Shape<T>(H, columns), A ? H + columns : H, 0);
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
  queue.launch("the GRU's backward pass", scan_backward_kernel<T, kAttends>,
               dim3(ceil_div(sequences.batch, sequences.group)), kScanThreads, layout.cache[kScanWarps], parameters);
  if (!kAttends) return;
  queue.launch("the keys' gradient", keys_backward_kernel<T>, dim3(sequences.batch * memory.positions),
               least(ceil_div(A, kLanes), 8) * kLanes, 0, parameters);
}

}  // namespace

void scan_backward(const Arguments& arguments) {
  with_element(arguments, [&](auto element) {
    using T = decltype(element);
    arguments["attention_width"] ? run<T, true>(arguments) : run<T, false>(arguments);
  });
}

}  // namespace aelfast
