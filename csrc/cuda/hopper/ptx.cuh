// Hopper's instructions: mbarriers, asynchronous copies and wgmma. Without nvcc, tests/gpu/host supplies them.
// Shared memory is named by its 32-bit address.
#pragma once

#include <cuda.h>

#include "../device.cuh"

#ifndef __CUDACC__
#include <hopper_ptx.h>
#else
namespace aelfast::hopper {

AELFAST_DEVICE char* aligned_shared_memory() {
  extern __shared__ __align__(1024) char aligned_bytes[];
  return aligned_bytes;
}
AELFAST_DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <int kCount>
AELFAST_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
AELFAST_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
AELFAST_DEVICE void named_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
// A value that a warp agrees on. The compiler then keeps what follows from it in uniform registers.
AELFAST_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

AELFAST_DEVICE void mbarrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
AELFAST_DEVICE void mbarrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// The phase then also waits for `bytes` of bulk copies.
AELFAST_DEVICE void mbarrier_arrive_expecting(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
AELFAST_DEVICE void mbarrier_wait(unsigned barrier, int parity) {
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Writes zeros unless `live`.
AELFAST_DEVICE void copy_8_bytes(unsigned target, const void* source, bool live) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(target), "l"(source), "r"(live ? 8 : 0) : "memory");
}
AELFAST_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
AELFAST_DEVICE void bulk_copy(unsigned target, const void* source, int bytes, unsigned barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}
// A box of a matrix, by the tensor memory accelerator (TMA). What lies outside the matrix is zero.
AELFAST_DEVICE void tensor_copy(unsigned target, const CUtensorMap* map, int row, int column, unsigned barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          target),
      "l"(map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}
// For a map in global memory, which an earlier kernel may have rewritten.
AELFAST_DEVICE void acquire_map(const CUtensorMap* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}
AELFAST_DEVICE void prefetch_to_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }
// Orders ordinary writes to shared memory before the reads of wgmma and of the TMA.
AELFAST_DEVICE void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

AELFAST_DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
AELFAST_DEVICE unsigned to_bfloat16_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

AELFAST_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
AELFAST_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
AELFAST_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}
// Keeps the compiler from moving a register's uses across a fence or a wait.
AELFAST_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
AELFAST_DEVICE void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }

// d (64 x N) = a (64 x 16) * b (16 x N), plus d if `add`, across a warpgroup. `a` is four registers or a
// descriptor's low word. With kRowMajor, b's rows are contiguous in shared memory; otherwise its columns are.
template <int N>
struct Wgmma;

#define AELFAST_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define AELFAST_NAMES_24 AELFAST_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define AELFAST_NAMES_32 AELFAST_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define AELFAST_DECADE(n) ",%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9"
#define AELFAST_NAMES_64 \
  AELFAST_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39" AELFAST_DECADE(4) AELFAST_DECADE(5) ",%60,%61,%62,%63"
#define AELFAST_NAMES_104                                                         \
  AELFAST_NAMES_64 ",%64,%65,%66,%67,%68,%69" AELFAST_DECADE(7) AELFAST_DECADE(8) \
      AELFAST_DECADE(9) ",%100,%101,%102,%103"
#define AELFAST_NAMES_128 \
  AELFAST_NAMES_104 ",%104,%105,%106,%107,%108,%109" AELFAST_DECADE(11) ",%120,%121,%122,%123,%124,%125,%126,%127"
#define AELFAST_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define AELFAST_8(i) AELFAST_4(i), AELFAST_4(i + 4)
#define AELFAST_16(i) AELFAST_8(i), AELFAST_8(i + 8)
#define AELFAST_24(i) AELFAST_16(i), AELFAST_8(i + 16)
#define AELFAST_32(i) AELFAST_16(i), AELFAST_16(i + 16)
#define AELFAST_64(i) AELFAST_32(i), AELFAST_32(i + 32)
#define AELFAST_104(i) AELFAST_64(i), AELFAST_32(i + 64), AELFAST_8(i + 96)
#define AELFAST_128(i) AELFAST_64(i), AELFAST_64(i + 64)
#define AELFAST_INSTRUCTION(N, count) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" AELFAST_NAMES_##count "}, "
// Every descriptor has this high word: the 128-byte swizzle, and 1,024 bytes from eight rows to the next.
#define AELFAST_DESCRIPTOR(name, i) ".reg .b64 " #name "; mov.b64 " #name ", {%" #i ", 0x40000040};"
// i0 to i6 number the operands that follow the N / 2 accumulators.
#define AELFAST_WGMMA(N, i0, i1, i2, i3, i4, i5, i6)                                                                 \
  template <>                                                                                                        \
  struct Wgmma<N> {                                                                                                  \
    template <bool kRowMajor>                                                                                        \
    static AELFAST_DEVICE void run(float* d, const unsigned* a, unsigned b, bool add) {                              \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i5 ", 0;" AELFAST_DESCRIPTOR(b, i4)                           \
                       AELFAST_INSTRUCTION(N, i0) "{%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "}, b, p, 1, 1, %" #i6 "; }"   \
                   : AELFAST_##i0(0)                                                                                 \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(int{add}), "n"(int{kRowMajor}));        \
    }                                                                                                                \
    template <bool kRowMajor>                                                                                        \
    static AELFAST_DEVICE void run(float* d, unsigned a, unsigned b, bool add) {                                     \
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i2 ", 0;" AELFAST_DESCRIPTOR(a, i0) AELFAST_DESCRIPTOR(b, i1) \
                       AELFAST_INSTRUCTION(N, i0) "a, b, p, 1, 1, 0, %" #i3 "; }"                                    \
                   : AELFAST_##i0(0)                                                                                 \
                   : "r"(a), "r"(b), "r"(int{add}), "n"(int{kRowMajor}));                                            \
    }                                                                                                                \
  }
AELFAST_WGMMA(32, 16, 17, 18, 19, 20, 21, 22);
AELFAST_WGMMA(48, 24, 25, 26, 27, 28, 29, 30);
AELFAST_WGMMA(64, 32, 33, 34, 35, 36, 37, 38);
AELFAST_WGMMA(128, 64, 65, 66, 67, 68, 69, 70);
AELFAST_WGMMA(208, 104, 105, 106, 107, 108, 109, 110);
AELFAST_WGMMA(256, 128, 129, 130, 131, 132, 133, 134);

}  // namespace aelfast::hopper
#endif
