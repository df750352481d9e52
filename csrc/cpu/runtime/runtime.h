// Scratch memory and threads. All memory is taken before a parallel region, where it is safe to throw.
#pragma once

#include "runtime/allocator.h"
#include "runtime/thread_pool.h"
#include "simd/simd.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace aelfast {
namespace {

// Faulting in a table-sized result 4 KB at a time would cost as much as a sweep.
inline void prefer_huge_pages([[maybe_unused]] const Matrix& m) {
#ifdef MADV_HUGEPAGE
  const Index bytes = m.rows * m.stride * size_of(m.dtype);
  if (bytes >= 8 << 20) madvise((void*)round_up((Index)m.data, 4096), (bytes - 4096) / 4096 * 4096, MADV_HUGEPAGE);
#endif
}

// `count` uninitialised arrays of `size` elements. Each starts a cache line. If there are few enough for threads to own
// one each, they lie well apart: a core prefetches past the end of its own, and would take lines from its neighbour.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index size, Index count = 1)
      : step_(round_up(size * sizeof(T), 64) + (count > 1 && count <= 256 ? 4096 : 0)),
        block_(allocate(step_ * count)) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { release(block_); }

  T* operator()(Index which = 0) const { return (T*)((char*)block_.data + which * step_); }

 private:
  Index step_;
  Block block_;
};

// Room for a row of `cols` floats and a spare vector. An odd number of vectors spreads rows over the cache's sets.
constexpr Index padded(Index cols) { return round_up(cols, 2 * kLanes) + kLanes; }

// `count` float32 matrices with padded rows.
class Floats {
 public:
  Floats(Index rows, Index cols, Index count = 1) : rows_(rows), cols_(cols), buffer_(rows * padded(cols), count) {}

  Matrix operator()(Index which = 0) const { return {(char*)buffer_(which), DType::f32, rows_, cols_, padded(cols_)}; }

 private:
  Index rows_, cols_;
  Buffer<float> buffer_;
};

inline void clear(const Matrix& m) { memset(m.data, 0, m.rows * m.stride * size_of(m.dtype)); }

struct Range {
  Index first, count;
  Index end() const { return first + count; }
};

// The share that `part` takes when `total` is cut into `parts`, in multiples of `unit`.
inline Range share(Index total, Index part, Index parts, Index unit = 1) {
  const Index units = chunks(total, unit), first = smaller(total, units * part / parts * unit);
  return {first, smaller(total, units * (part + 1) / parts * unit) - first};
}

// Subnormal results, which a softmax's tail is full of, are a hundred times slower on some processors.
struct FlushToZero {
#ifdef __SSE2__
  const unsigned saved = _mm_getcsr();
  FlushToZero() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved); }
#endif
};

// Runs work(part) for every part. Results depend on the number of parts, never on the threads that turn up.
template <class F>
void parallel(int threads, Index parts, F work) {
  const auto run = [&](Index part) {
    [[maybe_unused]] const FlushToZero flush;
    work(part);
  };
#ifdef _OPENMP
  // The team always has torch's size: libgomp ends and restarts threads whenever the size changes.
#pragma omp parallel for schedule(static, 1) num_threads(threads) if (parts > 1)
  for (Index part = 0; part < parts; ++part) run(part);
#else
  run_in_pool(threads, parts, [](const void* task, Index part) { (*(decltype(run)*)task)(part); }, &run);
#endif
}

}  // namespace
}  // namespace aelfast
