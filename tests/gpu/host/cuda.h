// The driver's side of cuda_runtime.h.
#pragma once

#include "cuda_runtime.h"

using CUresult = int;
using CUfunction = CUfunc_st*;
using CUgraphNode = struct CUgraphNode_st*;

struct CUDA_KERNEL_NODE_PARAMS {
  CUfunction func;
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  void** kernelParams;
};

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, cudaStream_t,
                        void**, void**);
CUresult cuGraphAddKernelNode(CUgraphNode*, cudaGraph_t, const CUgraphNode*, size_t, const CUDA_KERNEL_NODE_PARAMS*);
