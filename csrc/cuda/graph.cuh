// A chain of kernels, ours and Triton's, replayed as one CUDA graph.
//
// Every kernel takes the address of one block of arguments on the device, and a step. So a graph holds no
// tensor's address: it cannot go stale, keeps no tensor alive, and nothing is copied in or out of it.
#pragma once

#include <cuda.h>

#include "launch.cuh"

namespace aelfast {

constexpr size_t kMaxArgumentBytes = 2048;

// Triton's kernels are the driver's objects. Asking the runtime for its functions avoids linking to it.
template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr), name);
  if (address == nullptr) throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name);
  return reinterpret_cast<Function*>(address);
}

inline void check_driver(CUresult status, const char* what) {
  check(static_cast<cudaError_t>(status), what);  // The two share their codes.
}

struct Node {
  CUfunction function;
  int blocks_x, blocks_y, threads, shared_bytes;
  int step = 0, offset = 0;  // Its arguments start `offset` bytes into the block.
};

template <class Kernel>
Node make_node(const Queue& queue, Kernel* kernel, int blocks_x, int blocks_y, int threads, int shared_bytes) {
  queue.allow_shared_memory(kernel);
  Node node{nullptr, blocks_x, blocks_y, threads, shared_bytes};
  check(cudaGetFuncBySymbol(&node.function, reinterpret_cast<const void*>(kernel)), "loading a kernel");
  return node;
}

void launch_node(const Node& node, void** parameters, cudaStream_t stream);

// Runs `nodes` in order on `arguments`. If the caller is capturing a graph of its own, they join that one,
// with their arguments in `scratch`.
void run_chain(const Queue& queue, const std::vector<Node>& nodes, const void* arguments, size_t bytes, void* scratch);

}  // namespace aelfast
