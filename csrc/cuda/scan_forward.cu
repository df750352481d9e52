// The persistent GRU, forward, with optional Bahdanau attention. Shapes are in aelfast/kernels/interface.py.
#include "scan.cuh"

namespace aelfast {
namespace {

template <class T>
struct Forward {
  Sequences sequences;
  Layout layout;
  Memory<T> memory;
  int hidden;
  const uint4* packed;
  const T *projected, *state, *bias;
  T *outputs, *last, *previous, *gates;
  float* weights;
};

// Turns the queries, which follow the gates in `products`, into this step's rows of `weights`.
template <class T>
AELFAST_DEVICE void attend(const Forward<T>& p, Step step, const float* products, int stride, const float* bias) {
  const Memory<T>& memory = p.memory;
  const int H = p.hidden, A = memory.width, S = memory.positions;
  for (int item = threadIdx.x; item < step.active * A; item += kScanThreads) {
    const int member = item / A, column = 3 * H + item % A;
    p.gates[(step.row + member) * (4 * H + A) + H + column] = T(products[member * stride + column] + bias[column]);
  }
  for (int item = warp(); item < step.active * S; item += kScanWarps) {
    const int member = item / S, position = item % S, sequence = p.sequences.first() + member;
    if (position >= memory.used(sequence)) continue;
    const T* key = memory.keys + (memory.start(sequence) + position) * A;
    const float* query = products + member * stride + 3 * H;
    float energy = 0.0f;
#pragma unroll 8
    for (int a = lane(); a < A; a += kLanes) {
      energy += float(memory.score[a]) * Math<T>::tanh(float(key[a]) + (query[a] + bias[3 * H + a]));
    }
    energy = warp_sum(energy);
    if (lane() == 0) p.weights[step.row * S + item] = energy;
  }
  __syncthreads();
  if (warp() < step.active) {
    float* row = p.weights + (step.row + warp()) * S;
    const int used = memory.used(p.sequences.first() + warp());
    float peak = -INFINITY, mass = 0.0f;
    for (int s = lane(); s < used; s += kLanes) peak = fmaxf(peak, row[s]);
    peak = warp_max(peak);
    for (int s = lane(); s < used; s += kLanes) mass += expf(row[s] - peak);
    mass = warp_sum(mass);
    for (int s = lane(); s < S; s += kLanes) row[s] = s < used ? expf(row[s] - peak) / mass : 0.0f;
  }
  __syncthreads();
}

// Adds the weighted values to one unit's `projected`.
template <class T>
AELFAST_DEVICE void add_context(const Forward<T>& p, int sequence, int64_t row, int unit, Triple<float>& projected) {
  const int H = p.hidden, used = p.memory.used(sequence);
  const T* values = p.memory.values + p.memory.start(sequence) * 3 * H + unit;
  const float* weights = p.weights + row * p.memory.positions;
#pragma unroll 8
  for (int s = 0; s < used; ++s, values += 3 * H) {
    const Triple<float> value = widen(load_triple(values, H));
    projected.reset += weights[s] * value.reset;
    projected.update += weights[s] * value.update;
    projected.candidate += weights[s] * value.candidate;
  }
}

template <class T, bool kAttends>
__global__ void __launch_bounds__(kScanThreads, 1) scan_forward_kernel(const __grid_constant__ Forward<T> p) {
  const int H = p.hidden, A = kAttends ? p.memory.width : 0;
  const int first = p.sequences.first(), count = p.sequences.count(), length = p.sequences.length(first);
  const Shape<T> shape(3 * H + A, H);
  T* vectors = shared_at<T>(0);
  float* products = shared_at<float>(p.layout.products);
  float* bias = shared_at<float>(p.layout.floats);
  float* states = bias + 3 * H + A;  // Unrounded. Item i belongs to thread i % kScanThreads throughout.

  clear_shared(p.layout);
  for (int i = threadIdx.x; i < 3 * H + A; i += kScanThreads) bias[i] = float(p.bias[i]);
  for (int item = threadIdx.x; item < count * H; item += kScanThreads) {
    const T value = p.state[int64_t{first} * H + item];
    states[item] = float(value);
    vectors[item / H * shape.input_stride() + item % H] = value;
  }
  const Resident<T> matrix(p.packed, shape, shared_at<uint4>(p.layout.cache), p.layout.cap);
  __syncthreads();

  for (int index = 0; index < length; ++index) {
    const Step step = p.sequences.at(index, length);
    const auto load_input = [&](int item) {
      return load_triple(p.projected + (step.row + item / H) * 3 * H + item % H, H);
    };
    int item = threadIdx.x;
    Triple<T> input{};
    if (item < step.active * H) input = load_input(item);  // It arrives during the product.
    matrix.multiply(vectors, products, step.active);
    __syncthreads();
    if constexpr (kAttends) attend(p, step, products, shape.output_stride(), bias);

    while (item < step.active * H) {
      const int member = item / H, unit = item % H;
      const int64_t row = step.row + member;
      Triple<float> projected = widen(input);
      if (item + kScanThreads < step.active * H) input = load_input(item + kScanThreads);
      if constexpr (kAttends) add_context(p, first + member, row, unit, projected);
      const Triple<float> product = load_triple(products + member * shape.output_stride() + unit, H);
      const Triple<float> shift = load_triple(bias + unit, H);
      const Gates<float> gates = gru_gates<Math<T>>(
          projected, {product.reset + shift.reset, product.update + shift.update, product.candidate + shift.candidate});
      const float before = states[item], after = gru_state(gates, before);
      states[item] = after;
      vectors[member * shape.input_stride() + unit] = p.outputs[row * H + unit] = T(after);
      p.previous[row * H + unit] = T(before);
      store(p.gates + row * (4 * H + A) + unit, H, gates);
      item += kScanThreads;
    }
    __syncthreads();
  }
  for (int item = threadIdx.x; item < count * H; item += kScanThreads)
    p.last[int64_t{first} * H + item] = T(states[item]);
}

template <class T>
void run(const Arguments& a) {
  const Queue queue(a);
  const Memory<T> memory(a);
  const int H = a.size("hidden"), rows = 3 * H + memory.width;
  const auto [sequences, layout] = arrange(queue, a, Shape<T>(rows, H), H, rows);
  const uint4* packed = pack<T>(queue, {a.address("weight"), H, 1, 1, rows, H, a.address("packed")});
  const Forward<T> parameters{sequences,
                              layout,
                              memory,
                              H,
                              packed,
                              a.address("projected"),
                              a.address("state"),
                              a.address("bias"),
                              a.address("outputs"),
                              a.address("last"),
                              a.address("previous"),
                              a.address("gates"),
                              a.address("weights")};
  queue.launch("the GRU's forward pass", memory.width ? scan_forward_kernel<T, true> : scan_forward_kernel<T, false>,
               dim3(ceil_div(sequences.batch, sequences.group)), kScanThreads, layout.bytes, parameters);
}

}  // namespace

void scan_forward(const Arguments& arguments) {
  with_element(arguments, [&](auto element) { run<decltype(element)>(arguments); });
}

int64_t packed_bytes(int sections, int rows, int columns, int element_bytes) {
  return int64_t{sections} * ceil_div(rows, kTileRows) * ceil_div(columns * element_bytes, kChunkBytes) *
         kFragmentBytes;
}

}  // namespace aelfast
