// A caching allocator for the kernels' large blocks. malloc returns such blocks to the system when they are freed, and
// faulting them in again on every call would cost a third of a GRU's time. They are mapped apart from malloc's heap,
// so that those which are cached do not keep the process from trimming it.
#include "runtime/allocator.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace aelfast {
namespace {

constexpr Index kSmallestMapped = 32 << 10, kHugePage = 2 << 20;
constexpr Index kMostBytes = 64 << 20, kMostBlocks = 128;  // In the cache.

// None of these has a destructor, so a tensor may still be freed while the process exits.
pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
Block cache[kMostBlocks];  // From the least recently used.
Index blocks = 0, bytes_cached = 0;

struct Lock {
  static void lock() { pthread_mutex_lock(&mutex); }
  static void unlock() { pthread_mutex_unlock(&mutex); }
  Lock() { lock(); }
  ~Lock() { unlock(); }
};

// A forked child must not inherit the mutex from a thread that holds it.
[[maybe_unused]] const int kForkHandlers = pthread_atfork(Lock::lock, Lock::unlock, Lock::unlock);

Block take(Index place) {
  const Block block = cache[place];
  std::copy(cache + place + 1, cache + blocks--, cache + place);
  bytes_cached -= block.bytes;
  return block;
}

void unmap(Block block) { munmap(block.data, block.bytes); }

// A large block starts on a huge page, or its two ends would be faulted in as 512 small ones.
Block map(Index bytes) {
  const Index spare = bytes < kHugePage ? 0 : kHugePage;
  char* data = (char*)mmap(nullptr, bytes + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  if (!spare) return {data, bytes};
  const Index before = -(uintptr_t)data % kHugePage;
  if (before) unmap({data, before});
  data += before;
  unmap({data + bytes, spare - before});
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return {data, bytes};
}

// Few distinct sizes, so that a block also serves the slightly larger tensor of a later batch.
Index size_class(Index bytes) {
  if (bytes >= kHugePage) return (bytes + kHugePage - 1) / kHugePage * kHugePage;
  Index size = kSmallestMapped;
  while (size < bytes) size *= 2;
  return size;
}

}  // namespace

Block allocate(Index bytes) {
  if (bytes < kSmallestMapped) {
    void* data;
    if (posix_memalign(&data, 64, bytes)) throw std::bad_alloc();
    return {data, bytes};
  }
  bytes = size_class(bytes);
  {
    const Lock lock;
    Index best = -1;
    for (Index i = 0; i < blocks; ++i)
      if (cache[i].bytes >= bytes && cache[i].bytes <= (best < 0 ? bytes + bytes / 2 : cache[best].bytes)) best = i;
    if (best >= 0) return take(best);
  }
  return map(bytes);
}

void release(Block block) {
  if (block.bytes < kSmallestMapped) return free(block.data);
  if (block.bytes > kMostBytes / 2) return unmap(block);  // It would evict most of the others.
  const Lock lock;
  while (blocks == kMostBlocks || bytes_cached + block.bytes > kMostBytes) unmap(take(0));
  cache[blocks++] = block, bytes_cached += block.bytes;
}

Index empty_cache() {
  const Lock lock;
  const Index bytes = bytes_cached;
  while (blocks) unmap(take(blocks - 1));
  return bytes;
}

}  // namespace aelfast
