// CUDA's host API. Work runs at once, unless a test is capturing it, and launches that a GPU would refuse fail.
#include <map>
#include <string>

#include "../../../csrc/cuda/hopper/sweep.h"
#include "blocks.h"
#include "cuda.h"

using Work = std::vector<std::function<void()>>;

struct CUgraph_st {
  Work nodes;
};
struct CUgraphExec_st {
  Work nodes;
};

namespace {

int processors = 1, shared_limit = 0, instantiated = 0;
bool capturing = false;
Work captured;
std::map<const void*, size_t> allowed_shared;
std::map<const void*, CUfunc_st> functions;

bool valid(const void* kernel, const cudaLaunchConfig_t& c) {
  const auto allowed = allowed_shared.find(kernel);
  return c.gridDim.x > 0 && c.gridDim.y > 0 && c.gridDim.y < 65536 && c.blockDim.x > 0 && c.blockDim.x <= 1024 &&
         c.dynamicSmemBytes <= (allowed == allowed_shared.end() ? 48 << 10 : allowed->second);
}

cudaError_t submit(std::function<void()> work) {
  if (capturing)
    captured.push_back(work);
  else
    work();
  return cudaSuccess;
}

// Empty if the launch is invalid.
std::function<void()> bind(const CUDA_KERNEL_NODE_PARAMS& p) {
  const cudaLaunchConfig_t config{{p.gridDimX, p.gridDimY}, {p.blockDimX}, p.sharedMemBytes, nullptr};
  const CUfunc_st function = *p.func;
  void* arguments = *static_cast<void**>(p.kernelParams[0]);
  const int step = *static_cast<int*>(p.kernelParams[1]);
  if (!valid(reinterpret_cast<const void*>(function.kernel), config)) return {};
  if (function.whole_grid) return [=] { function.whole_grid(arguments, step, config.gridDim.x); };
  // Hopper's sweeps have a third parameter, which the others ignore.
  const auto kernel = reinterpret_cast<void (*)(void*, int, aelfast::hopper::Sweep)>(function.kernel);
  aelfast::hopper::Sweep sweep;
  std::memcpy(&sweep, p.kernelParams[2], sizeof sweep);
  return [=] { host::run_grid(config, [=] { kernel(arguments, step, sweep); }); };
}

}  // namespace

// For the tests, through ctypes.
extern "C" {
void host_set_device(int count, int shared_bytes) { processors = count, shared_limit = shared_bytes; }
int host_instantiated() { return instantiated; }
void host_capture(bool active) {
  capturing = active;
  if (active) captured.clear();
}
void host_replay() {
  for (const auto& work : captured) work();
}
}

cudaError_t host::allow_shared(const void* kernel, int bytes) {
  allowed_shared[kernel] = bytes;
  return bytes <= shared_limit ? cudaSuccess : cudaErrorInvalidValue;
}
cudaError_t host::launch(const void* kernel, const cudaLaunchConfig_t& config, std::function<void()> thread) {
  return valid(kernel, config) ? submit([=] { run_grid(config, thread); }) : cudaErrorInvalidValue;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
                        unsigned shared, cudaStream_t, void** parameters, void**) {
  const auto work = bind({function, x, y, z, threads, 1, 1, shared, parameters});
  return work ? submit(work) : cudaErrorInvalidValue;
}
// Only chains: a node must follow the one before it.
CUresult cuGraphAddKernelNode(CUgraphNode* node, cudaGraph_t graph, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* parameters) {
  const size_t index = graph->nodes.size();
  if (count != (index > 0) || (count && reinterpret_cast<size_t>(*after) != index)) return cudaErrorInvalidValue;
  *node = reinterpret_cast<CUgraphNode>(index + 1);
  return graph->nodes.emplace_back(bind(*parameters)) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidValue; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? processors : shared_limit;
  return cudaSuccess;
}
cudaError_t cudaMalloc(void** address, size_t bytes) {
  *address = aligned_alloc(256, bytes);
  return capturing ? cudaErrorInvalidValue : cudaSuccess;
}
cudaError_t cudaGetFuncBySymbol(CUfunc_st** function, const void* kernel) {
  *function = &(functions[kernel] = {reinterpret_cast<void (*)(void*, int)>(kernel), nullptr});
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned, unsigned long long, void*) {
  *address =
      std::map<std::string, void*>{{"cuLaunchKernel", reinterpret_cast<void*>(cuLaunchKernel)},
                                   {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(cuTensorMapEncodeTiled)},
                                   {"cuGraphAddKernelNode", reinterpret_cast<void*>(cuGraphAddKernelNode)}}[name];
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  *id = reinterpret_cast<size_t>(stream);
  return cudaSuccess;
}
cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned) {
  *graph = new CUgraph_st;
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  ++instantiated;
  *executable = new CUgraphExec_st{graph->nodes};
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
  if (capturing) return cudaErrorInvalidValue;
  return submit([=] {
    for (const auto& node : executable->nodes) node();
  });
}
