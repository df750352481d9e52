// Compiled once for each instruction set, with AELFAST_SET as its name. Nothing here or in the headers uses the
// C++ standard library, whose inline functions the linker would share between the sets.
#include "adam.h"
#include "choose.h"
#include "cross_entropy.h"
#include "linear.h"
#include "rollout.h"
#include "scan.h"

#ifdef __AVX512BF16__
#include "tail_choice.h"
#endif

namespace aelfast {
namespace {

template <class E>
constexpr Kernels kKernels = {
    soft_embed<E>, soft_embed_backward<E>, cross_entropy<E>, topk<E>, sample<E>, scan<E>, scan_backward<E>,
    rollout<E>,    rollout_backward<E>,    linear<E>,        scaled,  adam_rows,
};

#ifdef __AVX512BF16__
constexpr Kernels with_packs(Kernels kernels) {
  kernels.packed_loss = packed_loss, kernels.packed_topk = packed_topk, kernels.packed_sample = packed_sample;
  return kernels;
}
#endif

}  // namespace

#ifdef __AVX512BF16__
extern const InstructionSet AELFAST_SET = {kKernels<F32>, with_packs(kKernels<BF16>)};
#else
extern const InstructionSet AELFAST_SET = {kKernels<F32>, kKernels<F32>};
#endif

}  // namespace aelfast
