// What a teacher-forced scan's two directions share. One block runs a group of sequences through all their
// steps, so blocks never wait for each other. A step is short, so nothing in it may wait for global memory.
#pragma once

#include <utility>

#include "resident.cuh"

namespace aelfast {

// With one sequence to a block, half the warps do the cells, and their registers hold more of the weights.
enum Kind { kSingle, kGrouped, kAttending };

template <class V>
AELFAST_DEVICE V* row_of(V* matrix, int row, int width) {
  return matrix + int64_t{row} * width;
}

struct Sequences {
  const int64_t* offsets;  // (steps + 1,): each step's first packed row. Null if every sequence runs every step.
  int batch, steps, group;
  bool reverse;

  AELFAST_DEVICE int first() const { return blockIdx.x * group; }
  AELFAST_DEVICE int count() const { return least(group, batch - first()); }
  AELFAST_DEVICE int offset(int time) const { return offsets ? static_cast<int>(offsets[time]) : time * batch; }

  // The steps of a sequence. A block's first is its longest.
  AELFAST_DEVICE int length(int sequence) const {
    int low = offsets ? 0 : steps, high = steps;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (offsets[middle + 1] - offsets[middle] > sequence) low = middle + 1;
      else high = middle;
    }
    return low;
  }
};

// The sequences of a block that run at one step, and the packed row of the first.
struct Step {
  int active, row;
};

// A block's steps, from its first or from its last. It reads each one's offsets a step early.
class Walk {
 public:
  AELFAST_DEVICE Walk(const Sequences& sequences, bool backwards) : sequences_(sequences), backwards_(backwards) {
    time_ = backwards ? sequences.length(sequences.first()) - 1 : 0;
    read();
  }

  // After the last, none is active.
  AELFAST_DEVICE Step next() {
    const Step step{least(end_ - begin_ - sequences_.first(), sequences_.group), begin_ + sequences_.first()};
    time_ += backwards_ ? -1 : 1;
    read();
    return step;
  }

 private:
  AELFAST_DEVICE void read() {
    begin_ = end_ = 0;
    if (time_ >= 0 && time_ < sequences_.steps) begin_ = sequences_.offset(time_), end_ = sequences_.offset(time_ + 1);
  }

  const Sequences& sequences_;
  bool backwards_;
  int time_, begin_, end_;
};

// A thread's share of the cells: one unit, of the block's sequences `first`, `first + stride` and so on.
template <Kind kKind>
struct Units {
  int unit, first, stride;  // `first` is kVectors in the threads that are left over.

  AELFAST_DEVICE explicit Units(int hidden) {
    if constexpr (kKind == kSingle) {
      unit = threadIdx.x, first = unit < hidden ? 0 : kVectors, stride = kVectors;
    } else {
      unit = threadIdx.x % hidden, first = threadIdx.x / hidden, stride = kScanThreads / hidden;
      if (first == stride) first = kVectors;
    }
  }

  // Calls body(member) for this thread's sequences among the first `count`.
  template <class Body>
  AELFAST_DEVICE void each(int count, Body body) const {
    if constexpr (kKind == kSingle) {
      if (first == 0) body(0);
    } else {
#pragma unroll 1
      for (int member = first; member < count; member += stride) body(member);
    }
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

// Byte offsets in a block's shared memory. The vectors to multiply come first, and the weights last.
struct Layout : Residence {
  int products, floats, score, sources, bytes;
  int energies, copies;  // Both are 0 if the memory is too long for them.
};

// One sequence's memory, in shared or in global memory.
template <class T>
struct Source {
  const T *keys, *values;
  int used;
};

// What a block keeps of the attention in shared memory.
template <class T>
struct Attended {
  const Layout& layout;
  float* score;
  Source<T>* sources;

  AELFAST_DEVICE explicit Attended(const Layout& layout)
      : layout(layout), score(shared_at<float>(layout.score)), sources(shared_at<Source<T>>(layout.sources)) {}

  // Room for a step's rows of energies: here, or else `global`.
  AELFAST_DEVICE float* energies(float* global) const {
    return layout.energies ? shared_at<float>(layout.energies) : global;
  }

  AELFAST_DEVICE void stage(const Memory<T>& memory, const Sequences& sequences, int hidden) const {
    const int A = memory.width, S = memory.positions, G = 3 * hidden;
    const auto original = [&](int member) -> Source<T> {
      const int64_t start = memory.start(sequences.first() + member);
      return {memory.keys + start * A, memory.values + start * G, memory.used(sequences.first() + member)};
    };
    for (int a = threadIdx.x; a < A; a += kScanThreads) score[a] = float(memory.score[a]);
    if (!layout.copies) {
      if (threadIdx.x < sequences.count()) sources[threadIdx.x] = original(threadIdx.x);
      return;
    }
    for (int member = 0; member < sequences.count(); ++member) {
      const Source<T> source = original(member);
      T *keys = shared_at<T>(layout.copies) + member * S * (A + G), *values = keys + S * A;
      copy(keys, source.keys, source.used * A);
      copy(values, source.values, source.used * G);
      if (threadIdx.x == 0) sources[member] = {keys, values, source.used};
    }
  }

 private:
  static AELFAST_DEVICE void copy(T* __restrict__ target, const T* __restrict__ source, int count) {
#pragma unroll 12
    for (int i = threadIdx.x; i < count; i += kScanThreads) target[i] = source[i];
  }
};

// Uploads the steps' offsets, unless they are multiples of the batch.
inline Sequences read_sequences(const Queue& queue, const Arguments& a) {
  Sequences sequences{nullptr, a.size("batch"), a.size("steps"), 0, a["reverse"] != 0};
  const int64_t* sizes = a.address("sizes");  // On the host.
  std::vector<int64_t> offsets(sequences.steps + 1, 0);
  for (int time = 0; time < sequences.steps; ++time) offsets[time + 1] = offsets[time] + sizes[time];
  if (offsets.back() > INT32_MAX) throw std::invalid_argument("the sequences have too many steps in all");
  if (sizes[sequences.steps - 1] < sequences.batch) {
    queue.upload(a.address("offsets"), offsets.data(), offsets.size() * sizeof(int64_t));
    sequences.offsets = a.address("offsets");
  }
  return sequences;
}

// Spreads the sequences over the processors. A block needs `floats` floats for each sequence and `common` more,
// besides the product's and the attention's; the rest of its shared memory holds weights.
template <class Matrix, class T>
std::pair<Sequences, Layout> arrange(const Queue& queue, const Arguments& a, Shape<T> shape, int floats, int common) {
  Sequences sequences = read_sequences(queue, a);
  const int64_t H = a.size("hidden"), A = a.size("attention_width"), S = a.size("positions");
  if (H > kScanThreads) throw std::invalid_argument("the recurrence has more units than a block has threads");
  for (int group = least(ceil_div(sequences.batch, queue.processors), kVectors); group > 0; --group) {
    Layout layout{Matrix::describe(shape)};
    int end = 0;
    const auto take = [&](int bytes) { return std::exchange(end, end + ceil_div(bytes, 16) * 16); };
    const auto take_if_it_fits = [&](int64_t bytes) { return end + bytes <= queue.shared_bytes ? take(bytes) : 0; };
    take(group * layout.input_stride * sizeof(T));
    layout.products = take(group * layout.output_stride * sizeof(float));
    layout.floats = take((group * floats + common) * sizeof(float));
    layout.score = take(A * sizeof(float));
    layout.sources = take(group * sizeof(Source<T>));
    if (end > queue.shared_bytes) continue;
    layout.energies = take_if_it_fits(group * S * sizeof(float));
    // Copies pay only if they are read again. The memory goes before the weights, which stream better.
    const bool again = sequences.steps > 1;
    if (again) layout.copies = take_if_it_fits(group * S * (A + 3 * H) * sizeof(T));
    layout.bytes = Matrix::fill(layout, end, again ? queue.shared_bytes : end);
    sequences.group = group;
    return {sequences, layout};
  }
  throw std::invalid_argument("the recurrence is too wide for this GPU's shared memory");
}

// Calls function(T{}, kind, queue), with the Kind that suits the arguments as an integral_constant.
template <class Function>
void with_kind(const Arguments& a, Function function) {
  constexpr int kWidestSingle = 213;  // Its gates are a strip for each warp.
  const Queue queue(a);
  with_element(a, [&](auto element) {
    if (a["attention_width"]) return function(element, std::integral_constant<Kind, kAttending>{}, queue);
    if constexpr (sizeof element == 2) {
      if (a["batch"] <= queue.processors && a["hidden"] <= kWidestSingle) {
        return function(element, std::integral_constant<Kind, kSingle>{}, queue);
      }
    }
    function(element, std::integral_constant<Kind, kGrouped>{}, queue);
  });
}

// Zeros the vectors with their padding, the products and the floats.
AELFAST_DEVICE void clear_shared(const Layout& layout) {
  for (int i = threadIdx.x; i < layout.score / 16; i += blockDim.x) shared_at<uint4>(0)[i] = uint4{};
  __syncthreads();
}

}  // namespace aelfast
