// Small things that every kernel uses. Without nvcc, tests/gpu/host supplies what is written here in PTX.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "../gru_cell.h"

#define AELFAST_DEVICE __device__ __forceinline__

namespace aelfast {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

AELFAST_INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
AELFAST_INLINE constexpr int least(int a, int b) { return a < b ? a : b; }
AELFAST_INLINE constexpr int most(int a, int b) { return a > b ? a : b; }

AELFAST_DEVICE int lane() { return threadIdx.x % kLanes; }
AELFAST_DEVICE int warp() { return threadIdx.x / kLanes; }

#ifdef __CUDACC__
AELFAST_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

// sums (16 x 8) += a (16 x K) * b (K x 8) across a warp, where K is eight 32-bit words. float means tf32.
template <class T>
AELFAST_DEVICE void mma(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
#define AELFAST_MMA(shape, type)                                            \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type      \
               ".f32 "                                                      \
               "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"      \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float>) AELFAST_MMA("m16n8k8", "tf32");
  if constexpr (std::is_same_v<T, __nv_bfloat16>) AELFAST_MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<T, __half>) AELFAST_MMA("m16n8k16", "f16");
#undef AELFAST_MMA
}

// Hides a value's history, so that what follows from it is not computed once and kept in registers.
AELFAST_DEVICE unsigned opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Starts a copy from global to shared memory, which this thread may read after `await_copies`.
AELFAST_DEVICE void start_copy(uint4* target, const uint4* source) {
  const unsigned address = __cvta_generic_to_shared(target);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
}
AELFAST_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// 1 / (1 + 2^x), without the care for subnormals that more than doubles the instructions.
AELFAST_DEVICE float falling_logistic(float x) {
  asm("{ ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0; }" : "+f"(x));
  return x;
}
#endif

template <class V, class Join>
AELFAST_DEVICE V warp_reduce(V value, Join join) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = join(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}
AELFAST_DEVICE float warp_sum(float value) {
  return warp_reduce(value, [](float a, float b) { return a + b; });
}
AELFAST_DEVICE float warp_max(float value) {
  return warp_reduce(value, [](float a, float b) { return fmaxf(a, b); });
}

// The fast forms err by about 1e-7 absolutely, which only float32 results would show.
template <class T>
struct Math {
  static constexpr bool kExact = std::is_same_v<T, float>;
  static constexpr float kLog2E = 1.44269504f;
  static AELFAST_DEVICE float sigmoid(float x) {
    return kExact ? 1.0f / (1.0f + expf(-x)) : falling_logistic(-kLog2E * x);
  }
  static AELFAST_DEVICE float tanh(float x) {
    return kExact ? tanhf(x) : 1.0f - 2.0f * falling_logistic(2.0f * kLog2E * x);
  }
};

// One unit's entries in a row of gates, which are `width` apart. Loads keep the stored type, so that a
// thread does not wait for them until it widens them.
template <class T>
AELFAST_DEVICE Triple<T> load_triple(const T* unit, int width) {
  return {unit[0], unit[width], unit[2 * width]};
}
template <class T>
AELFAST_DEVICE Gates<T> load_gates(const T* unit, int width) {
  return {unit[0], unit[width], unit[2 * width], unit[3 * width]};
}
template <class T>
AELFAST_DEVICE Triple<float> widen(const Triple<T>& v) {
  return {float(v.reset), float(v.update), float(v.candidate)};
}
template <class T>
AELFAST_DEVICE Gates<float> widen(const Gates<T>& v) {
  return {float(v.reset), float(v.update), float(v.candidate), float(v.recurrent_candidate)};
}
template <class T>
AELFAST_DEVICE void store(T* unit, int width, const Triple<float>& v) {
  unit[0] = T(v.reset), unit[width] = T(v.update), unit[2 * width] = T(v.candidate);
}
template <class T>
AELFAST_DEVICE void store(T* unit, int width, const Gates<float>& v) {
  store(unit, width, Triple<float>{v.reset, v.update, v.candidate});
  unit[3 * width] = T(v.recurrent_candidate);
}

}  // namespace aelfast
