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

template <class T, Kind kKind>
using Matrix = std::conditional_t<kKind == kSingle, Resident<T, 8, 2, 11>,
                                  Resident<T, kScanWarps, 1, (sizeof(T) == 4 ? 6 : 9) - (kKind == kAttending)>>;

// The queries' gradient, into `vectors` after the gates', from that of the projected inputs.
template <class T>
AELFAST_DEVICE void attend_backward(const Backward<T>& p, Step step, const float* grad_projected, float* grad_score,
                                    T* vectors) {
  const int H = p.hidden, A = p.memory.width, S = p.memory.positions;
  const Attended<T> attended(p.layout);
  float* energies = attended.energies(row_of(p.grad_energies, step.row, S));
  // What the later stages first need from global memory arrives during the first.
  const float* weights = row_of(p.weights, step.row + warp(), S);
  const float first_weight = warp() < step.active && lane() < S ? weights[lane()] : 0.0f;
  const auto load_query = [&](int item) {
    return item < step.active * A ? row_of(p.gates, step.row + item / A, 4 * H + A)[4 * H + item % A] : T{};
  };
  T next_query = load_query(threadIdx.x);

  for (int item = warp(); item < step.active * S; item += kScanWarps) {
    const int member = item / S, position = item % S;
    const Source<T> source = attended.sources[member];
    if (position >= source.used) continue;
    const T* value = source.values + int64_t{position} * 3 * H;
    const float upstream = row_of(p.grad_weights, step.row, S)[item];
    float pull = 0.0f;
#pragma unroll 8
    for (int j = lane(); j < 3 * H; j += kLanes) pull += grad_projected[member * 3 * H + j] * float(value[j]);
    pull = warp_sum(pull);
    if (lane() == 0) energies[item] = pull + upstream;
  }
  __syncthreads();
  if (warp() < step.active) {
    float *row = energies + warp() * S, *kept = row_of(p.grad_energies, step.row + warp(), S);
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
      row_of(p.grad_recurrent, step.row + member, 3 * H + A)[3 * H + a] = T(grad_query);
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

template <class T, Kind kKind>
__global__ void __launch_bounds__(Matrix<T, kKind>::kThreads, 1)
    scan_backward_kernel(const __grid_constant__ Backward<T> p) {
  constexpr bool kAttends = kKind == kAttending;
  const Layout& layout = p.layout;
  const int H = p.hidden, A = kAttends ? p.memory.width : 0;
  const int first = p.sequences.first(), count = kKind == kSingle ? 1 : p.sequences.count();
  const Units<kKind> own(H);
  T* vectors = shared_at<T>(0);
  float* products = shared_at<float>(layout.products);
  // A state's gradient is its entry here, by the direct path, plus its entry in `products`.
  float* carried = shared_at<float>(layout.floats);
  float* grad_score = carried + count * H;
  float* grad_projected = grad_score + count * A;

  const Matrix<T, kKind> matrix(p.packed, layout);
  clear_shared(layout);
  for (int item = threadIdx.x; item < count * H; item += blockDim.x) {
    carried[item] = float(p.grad_last[int64_t{first} * H + item]);
  }
  if constexpr (kAttends) Attended<T>(layout).stage(p.memory, p.sequences, H);
  const auto load_saved = [&](Step step, int member) -> Saved<T> {
    if (member >= step.active) return {};
    const int row = step.row + member;
    return {load_gates(row_of(p.gates + own.unit, row, 4 * H + A), H), *row_of(p.previous + own.unit, row, H),
            *row_of(p.grad_outputs + own.unit, row, H)};
  };
  Walk walk(p.sequences, !p.sequences.reverse);
  Step step = walk.next();
  Saved<T> saved = load_saved(step, own.first);
  await_copies();
  __syncthreads();

  while (step.active > 0) {
    if constexpr (kKind == kSingle) step.active = 1;
    own.each(count, [&](int member) {
      const int item = member * H + own.unit;
      const float grad = carried[item] + products[member * layout.output_stride + own.unit];
      CellGradients<float> grads{{}, {}, grad};  // A sequence that is not running passes its gradient on.
      if (member < step.active) {
        const int row = step.row + member;
        grads = gru_backward(widen(saved.gates), float(saved.previous), grad + float(saved.grad));
        saved = load_saved(step, member + own.stride);
        store(row_of(p.grad_projected + own.unit, row, 3 * H), H, grads.projected);
        store(row_of(p.grad_recurrent + own.unit, row, 3 * H + A), H, grads.recurrent);
        if constexpr (kAttends) store(grad_projected + member * 3 * H + own.unit, H, grads.projected);
      }
      store(vectors + member * layout.input_stride + own.unit, H, grads.recurrent);
      carried[item] = grads.previous;
    });
    __syncthreads();
    if constexpr (kAttends) attend_backward(p, step, grad_projected, grad_score, vectors);
    step = walk.next();
    saved = load_saved(step, own.first);  // It arrives during the product.
    matrix.multiply(vectors, products, count);
    __syncthreads();
  }
  for (int item = threadIdx.x; item < count * H; item += blockDim.x) {
    p.grad_state[int64_t{first} * H + item] = T(carried[item] + products[item / H * layout.output_stride + item % H]);
  }
  for (int item = threadIdx.x; item < count * A; item += blockDim.x)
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

template <class T, Kind kKind>
void run(const Queue& queue, const Arguments& a) {
  const Memory<T> memory(a);
  const int H = a.size("hidden"), A = memory.width, columns = 3 * H + A;
  const auto [sequences, layout] = arrange<Matrix<T, kKind>>(queue, a, Shape<T>(H, columns), A ? H + columns : H, 0);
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
  queue.launch("the GRU's backward pass", scan_backward_kernel<T, kKind>,
               dim3(ceil_div(sequences.batch, sequences.group)), Matrix<T, kKind>::kThreads, layout.bytes, parameters);
  if (kKind != kAttending) return;
  queue.launch("the keys' gradient", keys_backward_kernel<T>, dim3(sequences.batch * memory.positions),
               least(ceil_div(A, kLanes), 8) * kLanes, 0, parameters);
}

}  // namespace

void scan_backward(const Arguments& arguments) {
  with_kind(arguments, [&](auto element, auto kind, const Queue& queue) {
    run<decltype(element), decltype(kind)::value>(queue, arguments);
  });
}

}  // namespace aelfast
