// The driver's side of cuda_runtime.h.
#pragma once

#include "cuda_runtime.h"

using CUresult = int;
using CUfunction = CUfunc_st*;
using CUgraphNode = struct CUgraphNode_st*;

// Of a matrix of bfloat16, in boxes of 64 columns with the 128-byte swizzle.
struct alignas(128) CUtensorMap {
  const uint16_t* data;
  int64_t rows, columns, stride;
  int box_rows;
};
using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
enum {
  CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
  CU_TENSOR_MAP_INTERLEAVE_NONE,
  CU_TENSOR_MAP_SWIZZLE_128B,
  CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
};
CUresult cuTensorMapEncodeTiled(CUtensorMap*, int, unsigned, void*, const cuuint64_t*, const cuuint64_t*,
                                const cuuint32_t*, const cuuint32_t*, int, int, int, int);

struct CUDA_KERNEL_NODE_PARAMS {
  CUfunction func;
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  void** kernelParams;
};

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, cudaStream_t,
                        void**, void**);
CUresult cuGraphAddKernelNode(CUgraphNode*, cudaGraph_t, const CUgraphNode*, size_t, const CUDA_KERNEL_NODE_PARAMS*);
