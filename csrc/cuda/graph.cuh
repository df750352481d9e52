// A chain of kernels, ours and Triton's, replayed as one CUDA graph.
//
// Every kernel takes the address of one block of arguments on the device, and a step. So a graph holds no
// tensor's address: it cannot go stale, keeps no tensor alive, and nothing is copied in or out of it.
#pragma once

#include <cuda.h>

#include "launch.cuh"

namespace aelfast {

constexpr size_t kMaxArgumentBytes = 512;

struct Node {
  CUfunction function;
  int blocks_x, blocks_y, threads, shared_bytes, step;
};

template <class Parameters>
Node make_node(const Queue& queue, void (*kernel)(const Parameters*, int), int blocks_x, int blocks_y, int threads,
               int shared_bytes) {
  queue.allow_shared_memory(kernel);
  Node node{nullptr, blocks_x, blocks_y, threads, shared_bytes, 0};
  check(cudaGetFuncBySymbol(&node.function, reinterpret_cast<const void*>(kernel)), "loading a kernel");
  return node;
}

// Runs `nodes` in order on `arguments`. If the caller is capturing a graph of its own, they join that one,
// with their arguments in `scratch`.
void run_chain(const Queue& queue, const std::vector<Node>& nodes, const void* arguments, size_t bytes, void* scratch);

}  // namespace aelfast
