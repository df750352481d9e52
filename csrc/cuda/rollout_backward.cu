// The soft rollout, backward through time. Shapes are in aelfast/kernels/interface.py; gradients start as zeros.
#include "rollout.cuh"

namespace aelfast {
namespace {

template <class T>
struct Backward {
  Sweep<T> sweep;
  const uint4 *packed_ih, *packed_hh;  // Transposed.
  const T *state, *states, *gates, *grad;
  const int64_t* lengths;
  T *grad_projected, *grad_recurrent, *grad_first_input, *grad_state;
  float* carried;  // (B, H): the state's gradient from the later steps
};

// Takes the gates' gradients at step + 1 back through the cell's weights, to this step's output and state.
// Step -1 stands for the first input and the first state. One more block lists the running rows.
template <class T>
__global__ void __launch_bounds__(kProductThreads, 2)
    feedback_kernel(const Backward<T>* __restrict__ arguments, int step) {
  const Backward<T> p = *arguments;
  const int B = p.sweep.batch, H = p.sweep.hidden, D = p.sweep.width, job = blockIdx.y;
  const Shape<T> to_input(D, 3 * H), to_state(H, 3 * H);
  if (job == to_input.tiles + to_state.tiles) {
    if (blockIdx.x == 0 && warp() == 0) list_running(p.lengths, B, step, p.sweep.running);
    return;
  }
  const unsigned rows = running_rows(p.lengths, B, step);
  if (rows == 0) return;

  const bool gives_input = job < to_input.tiles;
  const int tile = gives_input ? job : job - to_input.tiles, stride = to_input.input_stride();
  const Share<T, 2> share(gives_input ? p.packed_ih : p.packed_hh, tile, to_input.chunks, warp(), kProductWarps);
  float* products = reinterpret_cast<float*>(shared_memory());
  T* vectors = reinterpret_cast<T*>(shared_memory() + kPartsBytes);
  const int64_t first = blockIdx.x * kVectors, next = (step + int64_t{1}) * B + first;
  const T* later = (gives_input ? p.grad_projected : p.grad_recurrent) + next * 3 * H;
  stage_vectors(vectors, stride, later, 3 * H, step + 1 < p.sweep.steps ? rows : 0);

  const int member = threadIdx.x / kTileRows, column = tile * kTileRows + threadIdx.x % kTileRows;
  const int64_t sequence = first + member, row = next - B + member;
  const bool writes = rows >> member & 1 && column < (gives_input ? D : H);
  float sum = 0.0f;
  if (writes && !gives_input) sum = p.carried[sequence * H + column];
  if (writes && gives_input && step >= 0) sum = float(p.grad[row * D + column]);
  __syncthreads();
  share.multiply(vectors, stride, products);
  __syncthreads();
  if (!writes) return;

#pragma unroll
  for (int w = 0; w < kProductWarps; ++w)
    sum += products[w * kPartFloats + member * kPartStride + threadIdx.x % kTileRows];
  if (gives_input)
    (step < 0 ? p.grad_first_input[sequence * D + column] : p.sweep.grad_outputs[row * D + column]) = T(sum);
  else if (step < 0)
    p.grad_state[sequence * H + column] = T(sum);
  else
    p.carried[sequence * H + column] = sum;
}

// Sums a row's records into its state's gradient, and takes that back through the gates.
template <class T, int kAhead>
__global__ void __launch_bounds__(kMergeThreads, merges_at_once(kAhead))
    merge_backward_kernel(const Backward<T>* __restrict__ arguments, int step) {
  const Backward<T> p = *arguments;
  const Sweep<T>& sweep = p.sweep;
  const int count = sweep.running[0];
  if (static_cast<int>(blockIdx.x) >= count) return;
  const Records<kAhead> records(sweep, count);
  const int H = sweep.hidden, unit = blockIdx.y * kMergeColumns + threadIdx.x;
  const int64_t sequence = sweep.running[1 + blockIdx.x], row = step * sweep.batch + sequence;
  const bool writes = threadIdx.x < kMergeColumns && unit < H;
  Gates<T> gates{};
  T previous{}, top_weight{};
  if (writes) {
    gates = load_gates(p.gates + row * 4 * H + unit, H);
    previous = step ? p.states[(row - sweep.batch) * H + unit] : p.state[sequence * H + unit];
    top_weight = sweep.weight[sweep.top[row] * sweep.weight_stride + unit];
  }

  // The sweep leaves the top word out. Its logit's gradient is minus the sum of the others'.
  float others = 0.0f;
  records.each([&](float4 own) { others += own.x; });
  const float sum = records.sum([](float) { return 1.0f; });
  others = warp_sum(others);
  if (!writes) return;

  const float scale = __int_as_float(static_cast<int>(sweep.scale_bits));
  float& carried = p.carried[sequence * H + unit];
  const CellGradients<float> grads =
      gru_backward(widen(gates), float(previous), carried + scale * (sum - others * float(top_weight)));
  store(p.grad_projected + row * 3 * H + unit, H, grads.projected);
  store(p.grad_recurrent + row * 3 * H + unit, H, grads.recurrent);
  carried = grads.previous;
}

template <class T>
void run(const Arguments& a) {
  const Queue queue(a);
  const Sweep<T> sweep(a);
  const int B = sweep.batch, H = sweep.hidden, D = sweep.width;
  const Backward<T> arguments{sweep,
                              pack<T>(queue, {a.address("weight_ih"), 1, D, 1, D, 3 * H, a.address("packed_ih")}),
                              pack<T>(queue, {a.address("weight_hh"), 1, H, 1, H, 3 * H, a.address("packed_hh")}),
                              a.address("state"),
                              a.address("states"),
                              a.address("gates"),
                              a.address("grad"),
                              a.address("lengths"),
                              a.address("grad_projected"),
                              a.address("grad_recurrent"),
                              a.address("grad_first_input"),
                              a.address("grad_state"),
                              a.address("carried")};

  const Shape<T> to_input(D, 3 * H), to_state(H, 3 * H);
  const int staged = kVectors * to_input.input_stride() * sizeof(T), jobs = to_input.tiles + to_state.tiles + 1;
  const Node feedback =
      make_node(queue, feedback_kernel<T>, ceil_div(B, kVectors), jobs, kProductThreads, kPartsBytes + staged);
  const auto merger =
      sweep.splits(B) > kFewSplits ? merge_backward_kernel<T, kManySplits> : merge_backward_kernel<T, kFewSplits>;
  const Node merge = make_node(queue, merger, B, ceil_div(H, kMergeColumns), kMergeThreads, kMergeBytes);
  Block<Backward<T>> block{arguments};
  const Node words = block.sweep_node(queue, a);
  std::vector<Node> nodes;
  for (int step = sweep.steps - 1; step >= 0; --step) append_step(nodes, {feedback, words, merge}, step);
  append_step(nodes, {feedback}, -1);
  run_chain(queue, nodes, &block, sizeof block, a.address("scratch"));
}

}  // namespace

void rollout_backward(const Arguments& arguments) {
  with_narrow_element(arguments, [&](auto element) { run<decltype(element)>(arguments); });
}

}  // namespace aelfast
