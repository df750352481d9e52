// Compiled once for each instruction set, with AELFAST_SET as its name. Nothing here or in the headers uses the
// C++ standard library, whose inline functions the linker would share between the sets.
#include "adam.h"
#include "matmul/linear.h"
#include "recurrences/rollout.h"
#include "recurrences/scan.h"
#include "sweeps/choose.h"
#include "sweeps/cross_entropy.h"
#include "sweeps/few_rows.h"
#include "sweeps/log_probs.h"

namespace aelfast {
namespace {

// clang-format off
template <class E>
constexpr Kernels kKernels = {
    soft_embed<E>, soft_embed_backward<E>, cross_entropy<E>, log_probs<E>, log_probs_backward<E>, topk<E>, sample<E>,
    sample_nucleus<E>, scan<E>, scan_backward<E>, rollout<E>, rollout_backward<E>, linear<E>, scaled, adam_rows,
    few_soft_embed, few_soft_embed_backward, few_cross_entropy,
#ifdef AELFAST_INT8
    pack_layout, quantize, packed_embed, packed_embed_backward, packed_loss, packed_topk, packed_sample,
#endif
};
// clang-format on

}  // namespace

#ifdef __AVX512BF16__
extern const InstructionSet AELFAST_SET = {kKernels<F32>, kKernels<BF16>};
#else
extern const InstructionSet AELFAST_SET = {kKernels<F32>, kKernels<F32>};
#endif

}  // namespace aelfast
