// The vocabulary sweeps in bfloat16 on Hopper. They stand in for Triton's in aelfast/kernels/gpu, with the same
// inputs and the same records, so the merges serve both.
#pragma once

#include "../graph.cuh"

namespace aelfast::hopper {

using bfloat16 = __nv_bfloat16;

// A matrix whose rows are aligned to 8 bytes.
struct Matrix {
  const bfloat16* data;
  int64_t stride;
  int width;

  // The TMA reads from multiples of 16 bytes. If the odd rows start between them, they are read from four
  // elements earlier, and so lie that many columns to the right.
  AELFAST_INLINE int shift(int way) const { return way * static_cast<int>(stride) & 4; }
};

// A block holds some rows of one side and streams the other side in tiles: as in attention, the scores are
// held[0] * streamed[0]^T. The held side is the hidden rows or, for the weight's gradient, the words.
struct Sweep {
  CUtensorMap maps[2][2];  // By way, and then by matrix.
  Matrix held[2], streamed[2];
  int held_count, streamed_count;
  int shares;      // Held blocks times splits of the streamed side.
  int descending;  // Whether step 0 takes its tiles from the last to the first. Steps alternate.
  float scale, spread;
  const int* running;  // In a rollout: the number of rows that run this step, then their indices.
  const float *biases, *terms, *lse, *expected;
  const int64_t* skipped;  // Each row's target or top word.
  float* records;
  int record_size;
  void* grad_weight;
  bool narrow;  // Whether that is in bfloat16, and not in float32.
  float* grad_bias;
};

// Fills in `sweep`, and gives the kernel that takes its address and a step.
Node prepare(const Queue& queue, const Arguments& arguments, Sweep& sweep);

}  // namespace aelfast::hopper
