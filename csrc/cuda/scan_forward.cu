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

// At the usual widths, a strip for each warp.
template <class T, Kind kKind>
using Matrix = std::conditional_t<kKind == kSingle, Resident<T, 8, 5, 4>,
                                  Resident<T, kScanWarps, kKind == kAttending ? 4 : 3, sizeof(T) == 4 ? 1 : 2>>;

// Turns the queries, which follow the gates in `products`, into this step's rows of weights, and returns those.
template <class T>
AELFAST_DEVICE const float* attend(const Forward<T>& p, Step step, const float* products, const float* bias) {
  const int H = p.hidden, A = p.memory.width, S = p.memory.positions, stride = p.layout.output_stride;
  const Attended<T> attended(p.layout);
  float* energies = attended.energies(row_of(p.weights, step.row, S));
  for (int item = warp(); item < step.active * S; item += kScanWarps) {
    const int member = item / S, position = item % S;
    const Source<T> source = attended.sources[member];
    if (position >= source.used) continue;
    const T* key = source.keys + int64_t{position} * A;
    const float* query = products + member * stride + 3 * H;
    float energy = 0.0f;
#pragma unroll 8
    for (int a = lane(); a < A; a += kLanes) {
      energy += attended.score[a] * Math<T>::tanh(float(key[a]) + (query[a] + bias[3 * H + a]));
    }
    energy = warp_sum(energy);
    if (lane() == 0) energies[item] = energy;
  }
  __syncthreads();
  if (warp() < step.active) {
    float *row = energies + warp() * S, *kept = row_of(p.weights, step.row + warp(), S);
    const int used = attended.sources[warp()].used;
    float peak = -INFINITY, mass = 0.0f;
#pragma unroll 1
    for (int s = lane(); s < used; s += kLanes) peak = fmaxf(peak, row[s]);
    peak = warp_max(peak);
#pragma unroll 1
    for (int s = lane(); s < used; s += kLanes) mass += row[s] = expf(row[s] - peak);
    mass = warp_sum(mass);
#pragma unroll 1
    for (int s = lane(); s < S; s += kLanes) kept[s] = row[s] = s < used ? row[s] / mass : 0.0f;
  } else if (const int member = warp() - kVectors; member >= 0 && member < step.active) {
    T* query = row_of(p.gates, step.row + member, 4 * H + A) + 4 * H;
#pragma unroll 4
    for (int a = lane(); a < A; a += kLanes) query[a] = T(products[member * stride + 3 * H + a] + bias[3 * H + a]);
  }
  __syncthreads();
  return energies;
}

// Adds the weighted values to one unit's `projected`.
template <class T>
AELFAST_DEVICE void add_context(Source<T> source, const float* weights, int unit, int H, Triple<float>& projected) {
  const T* values = source.values + unit;
#pragma unroll 6
  for (int s = 0; s < source.used; ++s, values += 3 * H) {
    const Triple<float> value = widen(load_triple(values, H));
    projected.reset += weights[s] * value.reset;
    projected.update += weights[s] * value.update;
    projected.candidate += weights[s] * value.candidate;
  }
}

template <class T, Kind kKind>
__global__ void __launch_bounds__(Matrix<T, kKind>::kThreads, 1)
    scan_forward_kernel(const __grid_constant__ Forward<T> p) {
  constexpr bool kAttends = kKind == kAttending;
  const Layout& layout = p.layout;
  const int H = p.hidden, A = kAttends ? p.memory.width : 0;
  const int first = p.sequences.first(), count = kKind == kSingle ? 1 : p.sequences.count();
  const Units<kKind> own(H);
  T* vectors = shared_at<T>(0);
  float* products = shared_at<float>(layout.products);
  float* bias = shared_at<float>(layout.floats);
  float* states = bias + 3 * H + A;  // Unrounded.

  const Matrix<T, kKind> matrix(p.packed, layout);
  clear_shared(layout);
  for (int i = threadIdx.x; i < 3 * H + A; i += blockDim.x) bias[i] = float(p.bias[i]);
  for (int item = threadIdx.x; item < count * H; item += blockDim.x) {
    const T value = p.state[int64_t{first} * H + item];
    states[item] = float(value);
    vectors[item / H * layout.input_stride + item % H] = value;
  }
  if constexpr (kAttends) Attended<T>(layout).stage(p.memory, p.sequences, H);
  Walk walk(p.sequences, p.sequences.reverse);
  await_copies();
  __syncthreads();

  for (Step step = walk.next(); step.active > 0; step = walk.next()) {
    if constexpr (kKind == kSingle) step.active = 1;
    const auto load_input = [&](int member) -> Triple<T> {
      if (member >= step.active) return {};
      return load_triple(row_of(p.projected + own.unit, step.row + member, 3 * H), H);
    };
    Triple<T> input = load_input(own.first);  // It arrives during the product.
    matrix.multiply(vectors, products, step.active);
    __syncthreads();
    const float* weights = nullptr;
    if constexpr (kAttends) weights = attend(p, step, products, bias);

    own.each(step.active, [&](int member) {
      const int item = member * H + own.unit, row = step.row + member;
      Triple<float> projected = widen(input);
      input = load_input(member + own.stride);
      if constexpr (kAttends) {
        add_context(Attended<T>(layout).sources[member], weights + member * p.memory.positions, own.unit, H, projected);
      }
      const Triple<float> product = load_triple(products + member * layout.output_stride + own.unit, H);
      const Triple<float> shift = load_triple(bias + own.unit, H);
      const Gates<float> gates = gru_gates<Math<T>>(
          projected, {product.reset + shift.reset, product.update + shift.update, product.candidate + shift.candidate});
      const float before = states[item], after = gru_state(gates, before);
      states[item] = after;
      vectors[member * layout.input_stride + own.unit] = *row_of(p.outputs + own.unit, row, H) = T(after);
      *row_of(p.previous + own.unit, row, H) = T(before);
      store(row_of(p.gates + own.unit, row, 4 * H + A), H, gates);
    });
    __syncthreads();
  }
  for (int item = threadIdx.x; item < count * H; item += blockDim.x)
    p.last[int64_t{first} * H + item] = T(states[item]);
}

template <class T, Kind kKind>
void run(const Queue& queue, const Arguments& a) {
  const Memory<T> memory(a);
  const int H = a.size("hidden"), rows = 3 * H + memory.width;
  const auto [sequences, layout] = arrange<Matrix<T, kKind>>(queue, a, Shape<T>(rows, H), H, rows);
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
  queue.launch("the GRU's forward pass", scan_forward_kernel<T, kKind>,
               dim3(ceil_div(sequences.batch, sequences.group)), Matrix<T, kKind>::kThreads, layout.bytes, parameters);
}

}  // namespace

void scan_forward(const Arguments& arguments) {
  with_kind(arguments, [&](auto element, auto kind, const Queue& queue) {
    run<decltype(element), decltype(kind)::value>(queue, arguments);
  });
}

int64_t packed_bytes(int sections, int rows, int columns, int element_bytes) {
  return int64_t{sections} * ceil_div(rows, kTileRows) * ceil_div(columns * element_bytes, kChunkBytes) *
         kFragmentBytes;
}

}  // namespace aelfast
