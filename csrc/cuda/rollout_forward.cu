// The soft rollout, forward. Shapes are in aelfast/kernels/interface.py; the trace starts as zeros.
#include "rollout.cuh"

namespace aelfast {
namespace {

template <class T>
struct Forward {
  Sweep<T> sweep;
  const uint4 *packed_ih, *packed_hh;
  const T *bias_ih, *bias_hh, *first_input, *state, *noise;
  T *outputs, *states, *gates;
  float* offset;
  float* unrounded;  // (B, H): the state, so that its rounding does not add up over the steps
  int64_t* lengths;
  int64_t end_id;
  bool straight_through;
};

// The GRU cell. Warp w multiplies gate w % 3, of the input if w % 6 < 3 and else of the state, over half
// of the columns. One more block lists the running rows for the sweep.
template <class T>
__global__ void __launch_bounds__(kProductThreads, 2) cell_kernel(const Forward<T>* __restrict__ arguments, int step) {
  const Forward<T> p = *arguments;
  const int B = p.sweep.batch, H = p.sweep.hidden, D = p.sweep.width, tile = blockIdx.y;
  const Shape<T> of_input(H, D), of_state(H, H);
  if (tile == of_state.tiles) {
    if (blockIdx.x == 0 && warp() == 0) list_running(p.lengths, B, step, p.sweep.running);
    return;
  }
  const unsigned rows = running_rows(p.lengths, B, step);
  if (rows == 0) return;

  const bool takes_input = warp() % 6 < 3;
  const Shape<T> own = takes_input ? of_input : of_state;
  const Share<T, 5> share(takes_input ? p.packed_ih : p.packed_hh, warp() % 3 * own.tiles + tile, own.chunks,
                          warp() / 6, 2);
  float* products = reinterpret_cast<float*>(shared_memory());
  T* inputs = reinterpret_cast<T*>(shared_memory() + kPartsBytes);
  T* states = inputs + kVectors * of_input.input_stride();
  const int64_t first = blockIdx.x * kVectors, now = int64_t{step} * B + first;
  stage_vectors(inputs, of_input.input_stride(), step ? p.outputs + (now - B) * D : p.first_input + first * D, D, rows);
  stage_vectors(states, of_state.input_stride(), step ? p.states + (now - B) * H : p.state + first * H, H, rows);

  const int member = threadIdx.x / kTileRows, unit = tile * kTileRows + threadIdx.x % kTileRows;
  const int64_t row = now + member;
  const bool writes = rows >> member & 1 && unit < H;
  Triple<T> bias_ih{}, bias_hh{};
  T noise{};
  float before = 0.0f;
  if (writes) {
    bias_ih = load_triple(p.bias_ih + unit, H), bias_hh = load_triple(p.bias_hh + unit, H);
    noise = p.noise[row * H + unit], before = p.unrounded[(first + member) * H + unit];
  }
  __syncthreads();
  share.multiply(takes_input ? inputs : states, own.input_stride(), products);
  __syncthreads();
  if (!writes) return;

  const float* parts = products + member * kPartStride + threadIdx.x % kTileRows;
  const auto total = [&](int w, T bias) { return parts[w * kPartFloats] + parts[(w + 6) * kPartFloats] + float(bias); };
  const Gates<float> gates =
      gru_gates<Math<T>, float>({total(0, bias_ih.reset), total(1, bias_ih.update), total(2, bias_ih.candidate)},
                                {total(3, bias_hh.reset), total(4, bias_hh.update), total(5, bias_hh.candidate)});
  const float after = p.unrounded[(first + member) * H + unit] = gru_state(gates, before);
  p.states[row * H + unit] = T(after);
  p.sweep.noisy[row * H + unit] = T(after + float(noise));
  store(p.gates + row * 4 * H + unit, H, gates);
}

// Joins a row's records by log-sum-exp into the next input, and ends the row at its end word.
template <class T, int kAhead>
__global__ void __launch_bounds__(kMergeThreads, merges_at_once(kAhead))
    merge_kernel(const Forward<T>* __restrict__ arguments, int step) {
  const Forward<T> p = *arguments;
  const Sweep<T>& sweep = p.sweep;
  const int count = sweep.running[0];
  if (static_cast<int>(blockIdx.x) >= count) return;
  const int sequence = sweep.running[1 + blockIdx.x];
  const Records<kAhead> records(sweep, count);

  float peak = -INFINITY, mass = 0.0f;
  records.each([&](float4 own) { peak = fmaxf(peak, own.x); });
  peak = warp_max(peak);
  int top = sweep.words - 1;
  records.each([&](float4 own) {
    mass += own.y * exp2f(own.x - peak);
    if (own.x == peak) top = least(top, __float_as_int(own.z));
  });
  mass = warp_sum(mass);
  top = warp_reduce(top, [](int a, int b) { return least(a, b); });

  const int D = sweep.width, column = blockIdx.y * kMergeColumns + threadIdx.x;
  const bool writes = threadIdx.x < kMergeColumns && column < D;
  const T likeliest = writes ? sweep.embedding[top * sweep.embedding_stride + column] : T(0.0f);
  const float mean = records.sum([&](float own) { return exp2f(own - peak); }) / mass;
  if (!writes) return;
  const int64_t row = step * sweep.batch + sequence;
  sweep.expected[row * D + column] = mean;
  p.offset[row * D + column] = mean - float(likeliest);
  // As in likeliest + (mean - mean), a NaN shows even when the word goes straight through.
  p.outputs[row * D + column] = p.straight_through && mean == mean ? likeliest : T(mean);
  if (column > 0) return;
  sweep.top[row] = top;
  sweep.lse[row] = (peak + log2f(mass)) * 0.6931471805599453f;
  if (top == p.end_id) p.lengths[sequence] = step + 1;
}

template <class T>
void run(const Arguments& a) {
  const Queue queue(a);
  const Sweep<T> sweep(a);
  const int B = sweep.batch, H = sweep.hidden, D = sweep.width;
  const Forward<T> arguments{sweep,
                             pack<T>(queue, {a.address("weight_ih"), D, 1, 3, H, D, a.address("packed_ih")}),
                             pack<T>(queue, {a.address("weight_hh"), H, 1, 3, H, H, a.address("packed_hh")}),
                             a.address("bias_ih"),
                             a.address("bias_hh"),
                             a.address("first_input"),
                             a.address("state"),
                             a.address("noise"),
                             a.address("outputs"),
                             a.address("states"),
                             a.address("gates"),
                             a.address("offset"),
                             a.address("unrounded"),
                             a.address("lengths"),
                             a["end_id"],
                             a["straight_through"] != 0};

  const Shape<T> of_input(H, D), of_state(H, H);
  const int staged = kVectors * (of_input.input_stride() + of_state.input_stride()) * sizeof(T);
  const Node cell = make_node(queue, cell_kernel<T>, ceil_div(B, kVectors), of_state.tiles + 1, kProductThreads,
                              kPartsBytes + staged);
  const auto merger = sweep.splits(B) > kFewSplits ? merge_kernel<T, kManySplits> : merge_kernel<T, kFewSplits>;
  const Node merge = make_node(queue, merger, B, ceil_div(D, kMergeColumns), kMergeThreads, kMergeBytes);
  Block<Forward<T>> block{arguments};
  const Node words = block.sweep_node(queue, a);
  std::vector<Node> nodes;
  for (int step = 0; step < sweep.steps; ++step) append_step(nodes, {cell, words, merge}, step);
  run_chain(queue, nodes, &block, sizeof block, a.address("scratch"));
}

}  // namespace

void rollout_forward(const Arguments& arguments) {
  with_narrow_element(arguments, [&](auto element) { run<decltype(element)>(arguments); });
}

}  // namespace aelfast
