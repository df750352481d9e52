// The host's side of the Hopper sweeps. aelfast/kernels/gpu/hopper.py chooses the widths, and names the arguments.
#include <cstring>

#include "passes.cuh"

namespace aelfast::hopper {
namespace {

enum Kind { kEmbedding, kEmbeddingBackward, kLoss, kLossWeight };

float as_float(int64_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// The map of every `ways`-th row from row `way` on.
void encode(CUtensorMap& map, const Matrix& matrix, int rows, int ways, int way, int tile_rows) {
  static const auto encode_tiled = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const int shift = matrix.shift(way);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.width + shift),
                              static_cast<cuuint64_t>(ceil_div(rows - way, ways))};
  const cuuint64_t stride = ways * matrix.stride * sizeof(bfloat16);
  const cuuint32_t box[] = {kPanelColumns, static_cast<cuuint32_t>(tile_rows)}, steps[] = {1, 1};
  bfloat16* start = const_cast<bfloat16*>(matrix.data) + way * matrix.stride - shift;
  check_driver(encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, start, sizes, &stride, box, steps,
                            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
               "describing a table to the TMA");
}

template <class Pass>
Node node_of(const Queue& queue, Sweep& sweep) {
  for (int i = 0; i < 2 && Pass::kWidths[i] > 0; ++i) {
    const Matrix& matrix = sweep.streamed[i];
    if (matrix.width + matrix.shift(1) > Pass::kWidths[i])
      throw std::invalid_argument("a table is too wide for its kernel");
    for (int way = 0; way < Pass::kWays; ++way)
      encode(sweep.maps[way][i], matrix, sweep.streamed_count, Pass::kWays, way, Pass::kTile);
  }
  return make_node(queue, sweep_kernel<Pass>, least(sweep.shares, queue.processors), 1, kBlockThreads,
                   Ring<Pass>::kBytes);
}

template <int H, int D>
Node node_of(const Queue& queue, Sweep& sweep, int kind) {
  if constexpr (D > 0)
    return kind == kEmbedding ? node_of<Forward<H, D>>(queue, sweep) : node_of<Backward<H, D>>(queue, sweep);
  else
    return kind == kLoss ? node_of<Forward<H, 0>>(queue, sweep) : node_of<LossWeight<H>>(queue, sweep);
}

// The first kernel that is wide enough. Narrower matrices are padded with zeros as they are read.
Node choose(const Queue& queue, Sweep& sweep, int kind) {
  const int H = sweep.streamed[0].width, D = sweep.streamed[1].width;
  if (kind == kLoss || kind == kLossWeight) {
    if (H <= 128) return node_of<128, 0>(queue, sweep, kind);
    return H <= 208 ? node_of<208, 0>(queue, sweep, kind) : node_of<256, 0>(queue, sweep, kind);
  }
  if (H > 208) return node_of<256, 256>(queue, sweep, kind);
  return D <= 128 ? node_of<208, 128>(queue, sweep, kind) : node_of<208, 304>(queue, sweep, kind);
}

}  // namespace

Node prepare(const Queue& queue, const Arguments& a, Sweep& sweep) {
  const int kind = a.size("kind"), H = a.size("hidden"), D = a.size("width");
  const Matrix weight{a.address("weight"), a["weight_stride"], H}, rows{a.address("rows"), a["rows_stride"], H};
  sweep = {};
  sweep.held[0] = rows, sweep.streamed[0] = weight;
  sweep.held_count = a.size("batch"), sweep.streamed_count = a.size("words");
  sweep.shares = a.size("sweep_blocks");
  sweep.scale = as_float(a["scale_bits"]);
  sweep.biases = a.address("biases");
  if (kind == kLossWeight) {
    std::swap(sweep.held[0], sweep.streamed[0]), std::swap(sweep.held_count, sweep.streamed_count);
    sweep.spread = as_float(a["spread_bits"]), sweep.terms = a.address("terms");
    sweep.grad_weight = a.address("grad_weight"), sweep.narrow = a["narrow"], sweep.grad_bias = a.address("grad_bias");
    return choose(queue, sweep, kind);
  }
  sweep.records = a.address("records"), sweep.record_size = a.size("record_size");
  if (kind == kLoss)
    sweep.skipped = a.address("target");
  else
    sweep.streamed[1] = {a.address("embedding"), a["embedding_stride"], D}, sweep.running = a.address("running");
  if (kind == kEmbeddingBackward) {
    sweep.held[1] = {a.address("grad_outputs"), D, D};
    sweep.expected = a.address("expected"), sweep.skipped = a.address("top"), sweep.lse = a.address("lse");
    sweep.descending = 1;  // It starts on the words that the forward sweep left in L2.
  }
  return choose(queue, sweep, kind);
}

}  // namespace aelfast::hopper

void aelfast::hopper_sweep(const Arguments& arguments) {
  const Queue queue(arguments);
  hopper::Sweep sweep;
  const void* in_memory = nullptr;
  int step = 0;
  void* parameters[] = {&in_memory, &step, &sweep};
  launch_node(hopper::prepare(queue, arguments, sweep), parameters, queue.stream);
}
