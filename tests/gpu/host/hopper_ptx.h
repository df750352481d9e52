// csrc/cuda/hopper/ptx.cuh on the host: see hopper.cpp.
#pragma once

#include <array>

#include "cuda.h"

namespace aelfast::hopper {

constexpr unsigned kSharedStart = 1024;  // The address of a block's first byte, as on a card.
inline char* aligned_shared_memory() { return host::shared_memory(); }
inline unsigned shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - host::shared_memory() + kSharedStart;
}
// Here, so that AddressSanitizer sees the accesses.
inline char* at_address(unsigned address) { return host::shared_memory() + (address - kSharedStart); }

template <int>
void release_registers() {}
template <int>
void claim_registers() {}
void named_barrier(int id, int threads);
int uniform(int value);

void mbarrier_init(unsigned barrier, int arrivals);
void mbarrier_arrive_expecting(unsigned barrier, int bytes);
void mbarrier_wait(unsigned barrier, int parity);
inline void mbarrier_arrive(unsigned barrier) { mbarrier_arrive_expecting(barrier, 0); }

inline void copy_8_bytes(unsigned target, const void* source, bool live) {
  *reinterpret_cast<uint64_t*>(at_address(target)) = live ? *static_cast<const uint64_t*>(source) : 0;
}
inline void wait_for_copies() {}
void bulk_copy(unsigned target, const void* source, int bytes, unsigned barrier);
void tensor_copy(unsigned target, const CUtensorMap* map, int row, int column, unsigned barrier);
inline void acquire_map(const CUtensorMap*) {}
inline void prefetch_to_l2(const void*) {}
inline void async_proxy_fence() {}

inline float exp2_approx(float x) { return exp2f(x); }
inline unsigned to_bfloat16_pair(float low, float high) {
  return __nv_bfloat16(low).bits | unsigned{__nv_bfloat16(high).bits} << 16;
}

inline void wgmma_fence() {}
void wgmma_commit();
void wgmma_finish(size_t pending);
template <int kPending>
void wgmma_wait() {
  wgmma_finish(kPending);
}
template <class V>
void pin(V&) {}

// `a` is a descriptor if `registers` is null.
void wgmma(int columns, bool row_major, float* d, const unsigned* registers, unsigned a, unsigned b, bool add);
template <int N>
struct Wgmma {
  template <bool kRowMajor>
  static void run(float* d, const unsigned* a, unsigned b, bool add) {
    wgmma(N, kRowMajor, d, a, 0, b, add);
  }
  template <bool kRowMajor>
  static void run(float* d, unsigned a, unsigned b, bool add) {
    wgmma(N, kRowMajor, d, nullptr, a, b, add);
  }
};

}  // namespace aelfast::hopper
