// exp, log, sigmoid and tanh on vectors, to a few units in the last place. NaN stays NaN, but in the logs.
#pragma once

#include "simd/simd.h"

namespace aelfast {
namespace {

constexpr float kLog2E = 1.44269504f;

// 2^x = power * (1 + excess), with `power` a power of two: 0 from x = -127 down. For x <= 127.
struct Split {
  Vec power, excess;
};

AELFAST_INLINE Split split_exp2(Vec x) {
  x = at_least(splat(-127), x);
  constexpr float kShift = 0x1.8p23f + 127;  // Adding it leaves round(x) + 127 in the low bits.
  const Vec shifted = x + kShift, f = x - (shifted - kShift);
  // A least-squares fit of (2^f - 1) / f at Chebyshev points of [-1/2, 1/2].
  const Vec ratio = (((1.3324005e-3f * f + 9.6662049e-3f) * f + 5.5505239e-2f) * f + 0.24022352f) * f + 0.69314714f;
  return {(Vec)((Bits)shifted << 23), ratio * f};
}

// For x <= 88.
AELFAST_INLINE Vec exp(Vec x) {
  const Split parts = split_exp2(x * kLog2E);
  return parts.power * parts.excess + parts.power;
}

// The power of 2 that lies within a factor of sqrt(2) of a positive normal number, as its bits less those of 1.
AELFAST_INLINE Mask nearest_octave(Vec x) { return ((Mask)x - 0x3f3504f3) & -0x800000; }

// log(2^octave * (1 + f)), for 1 + f within a factor of sqrt(2) of 1.
AELFAST_INLINE Vec log_of_parts(Mask octave, Vec f) {
  // A least-squares fit of (log(1 + f) - f) / f^2 at Chebyshev points.
  const Vec high = ((-0.10008562f * f + 0.16168773f) * f - 0.17263541f) * f + 0.19909054f;
  const Vec ratio = ((high * f - 0.24969497f) * f + 0.33334625f) * f - 0.5000037f;
  return __builtin_convertvector(octave, Vec) * (0x1p-23f / kLog2E) + (ratio * (f * f) + f);
}

// For positive normal numbers.
AELFAST_INLINE Vec log(Vec x) {
  const Mask octave = nearest_octave(x);
  return log_of_parts(octave, (Vec)((Mask)x - octave) - 1.0f);
}

// log(1 - x) for 0 <= x < 1. It keeps its digits near 0.
AELFAST_INLINE Vec log_one_minus(Vec x) {
  const Mask octave = nearest_octave(1.0f - x);
  const Vec inverse = (Vec)(0x3f800000 - octave);
  return log_of_parts(octave, (inverse - 1.0f) - inverse * x);
}

struct Math {
  static AELFAST_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(at_most(splat(88), -x))); }

  static AELFAST_INLINE Vec tanh(Vec x) {
    const Split parts = split_exp2(at_most(splat(10), x) * (2 * kLog2E));
    const Vec expm1 = parts.power * parts.excess + (parts.power - 1.0f);  // Keeps its digits near 0.
    return expm1 / (expm1 + 2.0f);
  }
};

}  // namespace
}  // namespace aelfast
