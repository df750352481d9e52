// What a teacher-forced scan's two directions share. One block runs a group of sequences through all their
// steps, so blocks never wait for each other.
#pragma once

#include "resident.cuh"

namespace aelfast {

// The sequences of a block that run at one step, and the packed row of the first.
struct Step {
  int active;
  int64_t row;
};

struct Sequences {
  const int64_t* offsets;  // (steps + 1,): each step's first packed row
  int batch, steps, group;
  bool reverse;

  AELFAST_DEVICE int first() const { return blockIdx.x * group; }
  AELFAST_DEVICE int count() const { return least(group, batch - first()); }

  // The steps of a sequence. A block's first is its longest.
  AELFAST_DEVICE int length(int sequence) const {
    int low = 0, high = steps;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (offsets[middle + 1] - offsets[middle] > sequence) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  // The step that the forward pass runs `index`-th, of `length`.
  AELFAST_DEVICE Step at(int index, int length) const {
    const int time = reverse ? length - 1 - index : index;
    return {least(static_cast<int>(offsets[time + 1] - offsets[time]) - first(), group), offsets[time] + first()};
  }
};

// What is attended to. `width` is 0 without attention.
template <class T>
struct Memory {
  const T *keys, *values, *score;
  const int64_t *lengths, *order;
  int positions, width;

  explicit Memory(const Arguments& a)
      : keys(a.address("keys")), values(a.address("values")), score(a.address("score")), lengths(a.address("lengths")),
        order(a.address("order")), positions(a.size("positions")), width(a.size("attention_width")) {}

  // A sequence's row here, counted in positions, and the positions that it uses.
  AELFAST_DEVICE int64_t start(int sequence) const { return order[sequence] * positions; }
  AELFAST_DEVICE int used(int sequence) const {
    const int64_t length = lengths[order[sequence]];
    return length < 1 ? 1 : length > positions ? positions : static_cast<int>(length);
  }
};

// Byte offsets in a block's shared memory. The vectors to multiply come first.
struct Layout {
  int products, floats, cache, bytes, cap;
};

// Spreads the sequences over the processors and uploads the steps' offsets. A block needs `floats` floats
// for each sequence and `common` more, besides the product's; the rest of its shared memory holds weights.
template <class T>
std::pair<Sequences, Layout> arrange(const Queue& queue, const Arguments& a, Shape<T> shape, int floats, int common) {
  Sequences sequences{a.address("offsets"), a.size("batch"), a.size("steps"), 0, a["reverse"] != 0};
  const int64_t* sizes = a.address("sizes");  // On the host.
  std::vector<int64_t> offsets(sequences.steps + 1, 0);
  for (int time = 0; time < sequences.steps; ++time) offsets[time + 1] = offsets[time] + sizes[time];
  queue.upload(a.address("offsets"), offsets.data(), offsets.size() * sizeof(int64_t));

  for (int group = least(ceil_div(sequences.batch, queue.processors), kVectors); group > 0; --group) {
    Layout layout{};
    layout.products = group * shape.input_stride() * sizeof(T);
    layout.floats = layout.products + group * shape.output_stride() * sizeof(float);
    layout.cache = layout.floats + ceil_div(group * floats + common, 4) * sizeof(uint4);
    if (layout.cache > queue.shared_bytes) continue;
    layout.cap = Resident<T>::choose_cap(shape, queue.shared_bytes - layout.cache);
    layout.bytes = layout.cache + Resident<T>::cached_before(shape, layout.cap, kScanWarps) * kFragmentBytes;
    sequences.group = group;
    return {sequences, layout};
  }
  throw std::invalid_argument("the recurrence is too wide for this GPU's shared memory");
}

template <class V>
AELFAST_DEVICE V* shared_at(int offset) {
  return reinterpret_cast<V*>(shared_memory() + offset);
}

// Zeros everything before the weights, the vectors' padding above all.
AELFAST_DEVICE void clear_shared(const Layout& layout) {
  for (int i = threadIdx.x; i < layout.cache / 16; i += kScanThreads) shared_at<uint4>(0)[i] = uint4{};
  __syncthreads();
}

}  // namespace aelfast
