// The host's side of a launch: the device, the stream, the element type, and errors.
#pragma once

#include <vector>

#include "api.h"
#include "device.cuh"

namespace aelfast {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  throw std::runtime_error(std::string("CUDA error in ") + what + ": " + cudaGetErrorString(status));
}

// Where work is queued. The caller restores its own current device.
struct Queue {
  int device, processors, shared_bytes;
  cudaStream_t stream;

  explicit Queue(const Arguments& arguments) : device(arguments.size("device")), stream(arguments.address("stream")) {
    check(cudaSetDevice(device), "cudaSetDevice");
    check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device), "reading the device");
    check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "reading the device");
  }

  // Always the device's limit, so that a call on another thread cannot lower it.
  template <class Kernel>
  void allow_shared_memory(Kernel* kernel) const {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "raising the shared memory limit");
  }

  template <class Parameters>
  void launch(const char* name, void (*kernel)(Parameters), dim3 grid, int threads, int shared,
              const Parameters& parameters) const {
    if (shared > 0) allow_shared_memory(kernel);
    cudaLaunchConfig_t config{};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared;
    config.stream = stream;
    check(cudaLaunchKernelEx(&config, kernel, parameters), name);
  }

  // Copies a multiple of 8 bytes to the device as kernel parameters. Unlike a copy from pageable memory,
  // that never waits, and a graph that captures it keeps the values.
  void upload(void* target, const void* source, size_t bytes) const;
};

// Calls function(T{}) with the element type that the arguments name.
template <class Function>
void with_element(const Arguments& arguments, Function function) {
  switch (arguments["dtype"]) {
    case kFloat32: return function(float{});
    case kBFloat16: return function(__nv_bfloat16{});
    case kFloat16: return function(__half{});
    default: throw std::invalid_argument("unknown dtype");
  }
}

}  // namespace aelfast
