// Graphs are built node by node. Capturing a stream would make a device-wide synchronisation fail on any
// other thread while it lasted.
#include "graph.cuh"

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <tuple>

namespace aelfast {

static bool operator==(const Node& a, const Node& b) {
  const auto fields = [](const Node& n) {
    return std::tie(n.function, n.blocks_x, n.blocks_y, n.threads, n.shared_bytes, n.step, n.offset);
  };
  return fields(a) == fields(b);
}

namespace {

constexpr size_t kMaxGraphs = 128;

// A kernel's parameters. Triton's go on with pointers to scratch memory, and Hopper's with a sweep by value.
struct Parameters {
  static inline char unused[kMaxArgumentBytes] = {};
  void* arguments;
  int step;
  void* list[4] = {&arguments, &step, unused, unused};

  Parameters(void* block, const Node& node) : arguments(static_cast<char*>(block) + node.offset), step(node.step) {}
};

using Executable = std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)>;

Executable instantiate(const std::vector<Node>& nodes, void* arguments) {
  static const auto add = driver_function<decltype(cuGraphAddKernelNode)>("cuGraphAddKernelNode");
  cudaGraph_t graph = nullptr;
  check(cudaGraphCreate(&graph, 0), "cudaGraphCreate");
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
  CUgraphNode last = nullptr;
  for (const Node& node : nodes) {
    Parameters parameters(arguments, node);
    CUDA_KERNEL_NODE_PARAMS kernel{};
    kernel.func = node.function;
    kernel.gridDimX = node.blocks_x, kernel.gridDimY = node.blocks_y, kernel.gridDimZ = 1;
    kernel.blockDimX = node.threads, kernel.blockDimY = 1, kernel.blockDimZ = 1;
    kernel.sharedMemBytes = node.shared_bytes;
    kernel.kernelParams = parameters.list;
    const CUgraphNode before = last;
    check_driver(add(&last, graph, before ? &before : nullptr, before ? 1 : 0, &kernel), "adding a graph's node");
  }
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiateWithFlags(&executable, graph, 0), "cudaGraphInstantiate");
  return {executable, cudaGraphExecDestroy};
}

struct Graph {
  std::vector<Node> nodes;
  void* arguments;
  Executable executable;
};

struct Cache {
  std::mutex mutex;
  // A block of arguments for each device and stream, whose order keeps one replay from spoiling the last's.
  std::map<std::pair<int, unsigned long long>, void*> blocks;
  std::list<Graph> graphs;  // The last used comes first.
};

Cache& cache() {
  static Cache* const instance = new Cache;  // Never destroyed: the driver may be gone by then.
  return *instance;
}

}  // namespace

void launch_node(const Node& node, void** parameters, cudaStream_t stream) {
  static const auto launch = driver_function<decltype(cuLaunchKernel)>("cuLaunchKernel");
  check_driver(launch(node.function, node.blocks_x, node.blocks_y, 1, node.threads, 1, 1, node.shared_bytes, stream,
                      parameters, nullptr),
               "launching a kernel");
}

void run_chain(const Queue& queue, const std::vector<Node>& nodes, const void* arguments, size_t bytes, void* scratch) {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(queue.stream, &capture), "cudaStreamIsCapturing");
  if (capture != cudaStreamCaptureStatusNone) {
    queue.upload(scratch, arguments, bytes);
    for (const Node& node : nodes) launch_node(node, Parameters(scratch, node).list, queue.stream);
    return;
  }

  unsigned long long stream = 0;
  check(cudaStreamGetId(queue.stream, &stream), "cudaStreamGetId");
  const std::lock_guard<std::mutex> lock(cache().mutex);
  void*& block = cache().blocks[{queue.device, stream}];
  if (block == nullptr) check(cudaMalloc(&block, kMaxArgumentBytes), "cudaMalloc");
  std::list<Graph>& graphs = cache().graphs;
  const auto found = std::find_if(graphs.begin(), graphs.end(),
                                  [&](const Graph& graph) { return graph.arguments == block && graph.nodes == nodes; });
  if (found != graphs.end())
    graphs.splice(graphs.begin(), graphs, found);
  else
    graphs.push_front({nodes, block, instantiate(nodes, block)});
  if (graphs.size() > kMaxGraphs) graphs.pop_back();  // If it is still running, the driver frees it afterwards.
  queue.upload(block, arguments, bytes);
  check(cudaGraphLaunch(graphs.front().executable.get(), queue.stream), "replaying a rollout");
}

int cached_graphs() {
  const std::lock_guard<std::mutex> lock(cache().mutex);
  return static_cast<int>(cache().graphs.size());
}

int64_t rollout_bytes() { return kMaxArgumentBytes; }

}  // namespace aelfast
