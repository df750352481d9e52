// What the Python module and the per-instruction-set kernels share. The arguments' meanings are those of
// aelfast/kernels/interface.py. No function here may be emitted out of line: the linker could then keep a copy
// that was compiled for an instruction set that the processor lacks.
#pragma once

#include <stdint.h>

#include "../gru_cell.h"

namespace aelfast {

using Index = int64_t;

enum class DType { f32, bf16, f16, eight_bytes };

AELFAST_INLINE Index size_of(DType dtype) { return dtype == DType::f32 ? 4 : dtype == DType::eight_bytes ? 8 : 2; }

// Rows of adjacent elements. A vector is one row, or one column if it has an entry per row of something else.
struct Matrix {
  char* data = nullptr;
  DType dtype = DType::f32;
  Index rows = 0, cols = 0, stride = 0;
  const Index* picked = nullptr;  // If set, row r lies at picked[r].

  AELFAST_INLINE explicit operator bool() const { return data != nullptr; }
  AELFAST_INLINE char* address(Index row) const {
    return data + (picked ? picked[row] : row) * stride * size_of(dtype);
  }
  template <class T>
  AELFAST_INLINE T& at(Index row, Index col = 0) const {
    return reinterpret_cast<T*>(address(row))[col];
  }
  AELFAST_INLINE Matrix slice(Index first, Index count) const {
    if (picked) return {data, dtype, count, cols, stride, picked + first};
    return {data ? address(first) : nullptr, dtype, count, cols, stride};
  }
  AELFAST_INLINE Matrix columns(Index first, Index count) const {
    return {data + first * size_of(dtype), dtype, rows, count, stride, picked};
  }
  AELFAST_INLINE Matrix pick(const Index* which, Index count) const {
    return {data, dtype, count, cols, stride, which};
  }
};

// With the `Options` but top_p. `seeds` and `banned` have a row for each hidden row, or are absent.
struct Projection {
  Matrix weight, bias;
  float scale, softcap = 0;
  Matrix seeds = {}, banned = {};

  // For the hidden rows that select(matrix) takes.
  template <class F>
  AELFAST_INLINE Projection for_rows(F select) const {
    return {weight, bias, scale, softcap, select(seeds), select(banned)};
  }
};

struct Tables {
  Projection projection;
  Matrix embedding;
};

struct Soft {
  Matrix expected, offset, top, lse;
};

struct LogProbs {
  Matrix of_target, entropy, lse, top, of_top;
};

// An absent matrix is a gradient that nobody asked for.
struct Gradients {
  Matrix hidden, weight, bias;
};

struct Attention {
  Matrix keys, values, score, lengths, order;  // keys and values have B × S rows.
};

struct Scan {
  Matrix outputs, last, weights, previous, gates;
};

struct ScanGradients {
  Matrix projected, recurrent, state, keys, score;  // keys is float32, and starts as zeros, as does score.
};

struct Cell {
  Matrix weight_ih, weight_hh, bias_ih, bias_hh;
};

// T × B rows, which start as zeros. lengths starts as each row's limit.
struct Trace {
  Matrix outputs, top, lengths, states, noisy, gates, expected, offset, lse;
};

struct TraceGradients {
  Matrix projected, recurrent, outputs, first_input, state;
};

// A table, and Adam's running means of its gradient and of that gradient's square.
struct Moments {
  Matrix weight, mean, square;
};

// A frozen table in 8 bits, with a row for each tile of words: see packed/quantize.h.
struct QuantizedTable {
  Matrix centroids, stats, by_word, by_column;
};

// What packing adds to frozen tables: `Pack` in aelfast/kernels/interface.py. Absent for plain tables.
struct Pack {
  QuantizedTable weight, embedding;
  Matrix transposed, priorities, weight_mean, embedding_mean;  // Only for importance sampling.
  Matrix tolerances;

  AELFAST_INLINE float tolerance() const { return tolerances.at<float>(0); }
  AELFAST_INLINE float gradient_tolerance() const { return tolerances.at<float>(1); }
  AELFAST_INLINE float slack() const { return tolerances.at<float>(2); }
};

// How much of a call's work took the 8-bit path, and how much fell back to the exact one. The unit is a row, or in
// cross_entropy and log_probs_backward a tile of words against a block of rows. Both are 0 where that path does
// not apply.
struct Paths {
  Index int8 = 0, fallback = 0;

  AELFAST_INLINE void count(bool took_int8, Index units) { (took_int8 ? int8 : fallback) += units; }
};

// One instruction set's kernels for one compute dtype.
struct Kernels {
  void (*soft_embed)(int threads, Matrix hidden, Tables, Soft);
  void (*soft_embed_backward)(int threads, Matrix hidden, Tables, Soft, Matrix grad, Gradients, Matrix d_embedding);
  Paths (*cross_entropy)(int threads, Matrix hidden, Projection, Matrix target, Matrix row_weight, float smoothing,
                         bool int8, Matrix loss, Matrix lse, Gradients);
  void (*log_probs)(int threads, Matrix hidden, Projection, Matrix target, LogProbs, Matrix saved);
  // `upstream` holds the gradients of the first three fields.
  Paths (*log_probs_backward)(int threads, Matrix hidden, Projection, Matrix target, LogProbs, LogProbs upstream,
                              Matrix saved, bool int8, Gradients);
  void (*topk)(int threads, Matrix hidden, Projection, Matrix log_probs, Matrix ids);
  void (*sample)(int threads, Matrix hidden, Projection, Matrix uniform, Matrix log_probs, Matrix ids);
  void (*sample_nucleus)(int threads, Matrix hidden, Projection, double top_p, Matrix uniform, Matrix log_probs,
                         Matrix ids);
  void (*scan)(int threads, Matrix projected, Matrix sizes, Matrix state, Matrix weight, Matrix bias, bool reverse,
               Attention, Scan);
  // `upstream` holds the gradients of outputs, last and weights.
  void (*scan_backward)(int threads, Scan, Matrix sizes, Matrix weight, bool reverse, Attention, Scan upstream,
                        ScanGradients);
  // With a pack, `record` has a row of floats for each row of the Trace, for what the backward pass needs.
  Paths (*rollout)(int threads, Matrix first_input, Matrix state, Cell, Tables, Pack, Matrix record, Matrix noise,
                   bool straight_through, Index end_id, Trace);
  Paths (*rollout_backward)(int threads, Trace, Matrix state, Cell, Tables, Pack, Matrix record, Matrix grad,
                            TraceGradients);
  // out = input @ weight.T + bias. A flipped operand is passed as its transpose.
  void (*linear)(int threads, Matrix input, bool input_flipped, Matrix weight, bool weight_flipped, Matrix bias,
                 Matrix out);
  void (*scaled)(int threads, Matrix from, float factor, Matrix to);
  void (*adam_rows)(int threads, Moments, Matrix ids, Matrix missed, Matrix grad, float step_size, float rate1,
                    float rate2, float eps, float grad_factor);
  // The first three again, for at most 8 rows and tables in their dtype.
  void (*few_soft_embed)(int threads, Matrix hidden, Tables, Soft);
  void (*few_soft_embed_backward)(int threads, Matrix hidden, Tables, Soft, Matrix grad, Gradients, Matrix d_embedding);
  Paths (*few_cross_entropy)(int threads, Matrix hidden, Projection, Matrix target, Matrix row_weight, float smoothing,
                             bool int8, Matrix loss, Matrix lse, Gradients);
  // The rest are only where there is an 8-bit dot product. `sizes` gets the words of a tile, and the columns of
  // `stats`, `by_word` and `by_column`. `head` is the likeliest words, whether or not `words` has them.
  void (*pack_layout)(int threads, Index width, Matrix sizes);
  void (*quantize)(int threads, Matrix words, Matrix head, QuantizedTable);
  Paths (*packed_embed)(int threads, Matrix hidden, Tables, Pack, Soft, Matrix record);
  Paths (*packed_embed_backward)(int threads, Matrix hidden, Tables, Pack, Soft, Matrix record, Matrix grad,
                                 Matrix d_hidden);
  // Gives each row's own gradient, and ignores no row.
  Paths (*packed_loss)(int threads, Matrix hidden, Projection, Pack, Index record_size, Matrix target, Matrix loss,
                       Matrix d_hidden);
  Paths (*packed_topk)(int threads, Matrix hidden, Projection, Pack, Matrix log_probs, Matrix ids);
  Paths (*packed_sample)(int threads, Matrix hidden, Projection, Pack, Matrix uniform, Matrix log_probs, Matrix ids);
};

struct InstructionSet {
  Kernels widened;  // Multiplies in float32, whatever it reads.
  Kernels bf16;     // The same, unless the set has a bfloat16 dot product.
};

}  // namespace aelfast
