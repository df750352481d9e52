// Compiled once for each instruction set, with AELFAST_SET as its name. Nothing here or in the headers uses the
// C++ standard library, whose inline functions the linker would share between the sets.
#include "choose.h"
#include "cross_entropy.h"
#include "linear.h"
#include "rollout.h"
#include "scan.h"

namespace aelfast {
namespace {

template <class E>
constexpr Kernels kKernels = {
    soft_embed<E>, soft_embed_backward<E>, cross_entropy<E>, topk<E>, sample<E>, scan<E>, scan_backward<E>,
    rollout<E>,    rollout_backward<E>,    linear<E>,        scaled,
};

}  // namespace

#ifdef __AVX512BF16__
extern const InstructionSet AELFAST_SET = {kKernels<F32>, kKernels<BF16>};
#else
extern const InstructionSet AELFAST_SET = {kKernels<F32>, kKernels<F32>};
#endif

}  // namespace aelfast
