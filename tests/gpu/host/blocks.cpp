// Runs a grid with a fiber for each thread. This file is not instrumented; it tells the sanitizers what
// CUDA promises. Only __syncthreads and the end of a kernel order memory, so ThreadSanitizer sees races
// within a warp, within a block and between neighbouring blocks.
#include "blocks.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

extern "C" {
#define WEAK __attribute__((weak))
WEAK void* __tsan_get_current_fiber();
WEAK void* __tsan_create_fiber(unsigned);
WEAK void __tsan_switch_to_fiber(void*, unsigned);
WEAK void __tsan_acquire(void*);
WEAK void __tsan_release(void*);
WEAK void __sanitizer_start_switch_fiber(void**, const void*, size_t);
WEAK void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);
}

dim3 threadIdx(0, 0, 0), blockIdx, blockDim, gridDim;

namespace host {
namespace {

constexpr int kLanes = 32, kMaxThreads = 512;
constexpr size_t kStackBytes = 64 << 10;
enum Wait { kNothing, kWarp, kBarrier, kCondition, kDone };

struct Fiber {
  ucontext_t context;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  void* tsan = nullptr;
  Wait wait = kNothing;
  int collectives = 0;
  const std::function<bool()>* ready = nullptr;
};

// Two pools, which blocks take in turn: a fiber's own past is always ordered before it.
Fiber scheduler, pools[2][kMaxThreads], *current = &scheduler;
char launched, finished, barriers[2][2];  // Addresses that stand for points in time.

struct {
  const std::function<void()>* body;
  int pool, barriers;
  char* shared;
  // Twice, since a lane may reach the next collective before others leave this.
  unsigned offers[kMaxThreads / kLanes][2][kLanes][6];
} block;

void acquire(void* point) {
  if (__tsan_acquire) __tsan_acquire(point);
}
void release(void* point) {
  if (__tsan_release) __tsan_release(point);
}

void arrive() {
  if (!__sanitizer_finish_switch_fiber) return;
  if (current == &scheduler)
    __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
  else
    __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
}

void switch_to(Fiber& next) {
  Fiber& self = *current;
  current = &next;
  void* fake_stack;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&fake_stack, next.stack, next.stack_bytes);
  // swapcontext would do, but AddressSanitizer wraps it in a slow clearing of the whole stack.
  volatile bool resumed = false;
  getcontext(&self.context);
  if (!resumed) {
    resumed = true;
    if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(next.tsan, 1 /* without ordering */);
    setcontext(&next.context);
  }
  arrive();
}

void wait_for(Wait wait) {
  current->wait = wait;
  switch_to(scheduler);
}

void serve() {
  for (arrive();; wait_for(kDone)) {
    acquire(&launched);
    (*block.body)();
    release(&finished);
  }
}

void start(Fiber& fiber) {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  fiber.stack = stack, fiber.stack_bytes = kStackBytes;
  fiber.tsan = __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr;
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = stack, fiber.context.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.context, serve, 0);
}

// Runs a warp until all its lanes are at a barrier, wait for other warps or are done. Says whether any ran.
bool run_warp(int first, int count) {
  Fiber* lanes = pools[block.pool] + first;
  for (bool ran = false;; ran = true) {
    int gathered = 0, resumed = 0;
    for (int lane = 0; lane < count; ++lane) {
      Fiber& fiber = lanes[lane];
      threadIdx.x = first + lane;
      if (fiber.wait == kNothing || (fiber.wait == kCondition && (*fiber.ready)())) switch_to(fiber), ++resumed;
      gathered += fiber.wait == kWarp;
    }
    for (int lane = 0; lane < count && gathered == kLanes; ++lane) lanes[lane].wait = kNothing;
    if (resumed == 0) return ran;
  }
}

void run_block(int threads) {
  Fiber* fibers = pools[block.pool];
  const auto count = [&](Wait wait) {
    return std::count_if(fibers, fibers + threads, [&](const Fiber& fiber) { return fiber.wait == wait; });
  };
  for (int i = 0; i < threads; ++i) fibers[i].wait = kNothing, fibers[i].collectives = 0;
  while (count(kDone) < threads) {
    bool ran = false;
    for (int first = 0; first < threads; first += kLanes) ran |= run_warp(first, std::min(kLanes, threads - first));
    if (count(kBarrier) == threads) {
      for (int i = 0; i < threads; ++i) fibers[i].wait = kNothing;
      ++block.barriers;
    } else if (!ran) {
      fail(count(kWarp)      ? "only part of a warp reached a collective"
           : count(kBarrier) ? "only part of a block reached a barrier"
                             : "a deadlock");
    }
  }
}

float word_product(Operands operands, unsigned a, unsigned b) {
  if (operands == kTf32) return __uint_as_float(a & 0xffffe000) * __uint_as_float(b & 0xffffe000);
  const auto widen = [&](uint16_t v) {
    return operands == kFloat16 ? float(bit_cast<__half>(v)) : float(bit_cast<__nv_bfloat16>(v));
  };
  return widen(a) * widen(b) + widen(a >> 16) * widen(b >> 16);
}

}  // namespace

void fail(const char* reason) {
  std::fprintf(stderr, "block (%u, %u): %s\n", blockIdx.x, blockIdx.y, reason);
  std::abort();
}

void wait_until(const std::function<bool()>& ready) {
  current->ready = &ready;
  if (!ready()) wait_for(kCondition);
}

const unsigned (*exchange(unsigned a, unsigned b, unsigned c, unsigned d, unsigned e, unsigned f))[6] {
  auto* offers = block.offers[threadIdx.x / kLanes][current->collectives++ % 2];
  unsigned* own = offers[threadIdx.x % kLanes];
  own[0] = a, own[1] = b, own[2] = c, own[3] = d, own[4] = e, own[5] = f;
  wait_for(kWarp);
  return offers;
}

char* shared_memory() { return block.shared; }

void barrier() {
  char* point = &barriers[block.pool][block.barriers % 2];
  release(point);
  wait_for(kBarrier);
  acquire(point);
}

unsigned shuffle(unsigned value, int lane) { return exchange(value)[lane % kLanes][0]; }

unsigned ballot(bool vote) {
  const auto* offers = exchange(vote);
  unsigned votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) votes |= offers[lane][0] << lane;
  return votes;
}

// Lane 4g + t holds words t and t + 4 of a's rows g and g + 8 (as x, y, then z, w) and of b's column g,
// and columns 2t and 2t + 1 of the sums' rows g and g + 8. Like a tensor core, this rounds toward zero.
void mma(Operands operands, float* sums, uint4 a, unsigned b0, unsigned b1) {
  const auto* offers = exchange(a.x, a.y, a.z, a.w, b0, b1);
  const int g = threadIdx.x % kLanes / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    double exact = sums[i];
    for (int word = 0; word < 8; ++word) {
      exact += word_product(operands, offers[4 * g + word % 4][word / 4 * 2 + i / 2],
                            offers[4 * (2 * t + i % 2) + word % 4][4 + word / 4]);
    }
    const float nearest = exact;
    sums[i] = std::fabs(nearest) > std::fabs(exact) ? std::nextafter(nearest, 0.0f) : nearest;
  }
}

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& body) {
  const int threads = config.blockDim.x;
  if (threads > kMaxThreads) fail("more threads than the pools have");
  if (__tsan_get_current_fiber) scheduler.tsan = __tsan_get_current_fiber();
  block.body = &body, blockDim = config.blockDim, gridDim = config.gridDim;
  for (Fiber* pool : pools) {
    for (int i = 0; i < threads; ++i) {
      if (pool[i].stack == nullptr) start(pool[i]);
    }
  }
  // Each block's shared memory is its own allocation, of exactly the size asked for, and starts as NaNs.
  std::vector<std::vector<char>> shared(config.gridDim.x * config.gridDim.y,
                                        std::vector<char>(config.dynamicSmemBytes, -1));
  release(&launched);
  for (unsigned y = 0; y < config.gridDim.y; ++y) {
    for (unsigned x = 0; x < config.gridDim.x; ++x) {
      blockIdx = dim3(x, y, 0), block.pool = (x + y) % 2, block.shared = shared[y * config.gridDim.x + x].data();
      run_block(threads);
    }
  }
  acquire(&finished);
}

}  // namespace host
