// As much of CUDA as csrc/cuda uses, on the host: see runtime.cpp. Device memory is host memory.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
inline float __uint_as_float(unsigned v) { return bit_cast<float>(v); }
inline float __int_as_float(int v) { return bit_cast<float>(v); }
inline unsigned __float_as_uint(float v) { return bit_cast<unsigned>(v); }
inline int __float_as_int(float v) { return bit_cast<int>(v); }
inline int __popc(unsigned v) { return __builtin_popcount(v); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf

struct __nv_bfloat16 {
  uint16_t bits;
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float v) {
    const unsigned wide = __float_as_uint(v);
    bits = v != v ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __uint_as_float(unsigned{bits} << 16); }
};
struct __half {
  _Float16 value;
  __half() = default;
  explicit __half(float v) : value(v) {}
  explicit operator float() const { return value; }
};

namespace host {
enum Operands { kTf32, kBFloat16, kFloat16 };
char* shared_memory();
void barrier();
// Collectives over a whole warp. Like the real ones, they do not order memory.
unsigned shuffle(unsigned value, int lane);
unsigned ballot(bool vote);
void mma(Operands operands, float* sums, uint4 a, unsigned b0, unsigned b1);
}  // namespace host

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

inline void __syncthreads() { host::barrier(); }
inline unsigned __ballot_sync(unsigned, bool vote) { return host::ballot(vote); }
inline bool __any_sync(unsigned, bool vote) { return host::ballot(vote); }
inline void __syncwarp() { host::ballot(false); }
template <class V>
V __shfl_sync(unsigned, V value, int lane) {
  return bit_cast<V>(host::shuffle(bit_cast<unsigned>(value), lane));
}
template <class V>
V __shfl_xor_sync(unsigned mask, V value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

namespace aelfast {
using host::shared_memory;
inline unsigned opaque(unsigned value) { return value; }
inline void start_copy(uint4* target, const uint4* source) { *target = *source; }
inline void await_copies() {}
inline float falling_logistic(float x) { return 1.0f / (1.0f + exp2f(x)); }
template <class T>
void mma(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
  host::mma(sizeof(T) == 4              ? host::kTf32
            : std::is_same_v<T, __half> ? host::kFloat16
                                        : host::kBFloat16,
            sums, a, b0, b1);
}
}  // namespace aelfast

enum cudaError_t { cudaSuccess = 0, cudaErrorInvalidValue = 1 };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
constexpr int cudaEnableDefault = 0;

// A kernel of a rollout. Tests make the ones that run Triton's interpreter.
struct CUfunc_st {
  void (*kernel)(void* arguments, int step);
  void (*whole_grid)(void* arguments, int step, int blocks);
};
using cudaStream_t = struct CUstream_st*;
using cudaGraph_t = struct CUgraph_st*;
using cudaGraphExec_t = struct CUgraphExec_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace host {
cudaError_t allow_shared(const void* kernel, int bytes);
cudaError_t launch(const void* kernel, const cudaLaunchConfig_t& config, std::function<void()> thread);
}  // namespace host

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return host::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}
template <class Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters), Parameters parameters) {
  static_assert(sizeof parameters <= 4096);
  return host::launch(reinterpret_cast<const void*>(kernel), *config, [=] { kernel(parameters); });
}
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaSetDevice(int);
cudaError_t cudaDeviceGetAttribute(int*, cudaDeviceAttr, int);
cudaError_t cudaMalloc(void**, size_t);
cudaError_t cudaGetFuncBySymbol(CUfunc_st**, const void*);
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void**, unsigned, unsigned long long, void*);
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus*);
cudaError_t cudaStreamGetId(cudaStream_t, unsigned long long*);
cudaError_t cudaGraphCreate(cudaGraph_t*, unsigned);
cudaError_t cudaGraphDestroy(cudaGraph_t);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t*, cudaGraph_t, unsigned long long);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t);
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t);
