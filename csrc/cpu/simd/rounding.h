// What the 8-bit kernels need beyond simd.h, for each instruction set that has them.
#pragma once

#include "simd/simd.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace aelfast {
namespace {

// value - floor(value).
AELFAST_INLINE Vec fraction(Vec value) {
#if defined(__AVX512F__)
  return _mm512_reduce_ps(value, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return value - _mm256_floor_ps(value);
#else
  return value - vrndmq_f32(value);
#endif
}

// Unlike a cast, this is defined for NaN.
AELFAST_INLINE Bits truncated(Vec value) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvttps_epi32(value);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvttps_epi32(value);
#else
  return (Bits)vcvtq_s32_f32(value);
#endif
}

// Stores a byte for each lane, with saturation: unsigned on x86 and signed on Arm, as their dot products need.
AELFAST_INLINE void store_bytes(void* to, Bits value) {
#if defined(__AVX512F__)
  store(to, _mm512_cvtusepi32_epi8((__m512i)value));
#elif defined(__AVX2__)
  const __m256i whole = (__m256i)value;
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  store(to, _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
#else
  const int16x4_t shorts = vqmovn_s32((int32x4_t)value);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vqmovn_s16(vcombine_s16(shorts, shorts))), 0));
#endif
}

AELFAST_INLINE float maximum(Vec value) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(value);
#elif defined(__AVX2__)
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(value), _mm256_extractf128_ps(value, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
#else
  return vmaxvq_f32(value);
#endif
}

// 2^x to 1e-4, which is far finer than an 8-bit logit. Minus infinity gives zero, and x from 127 on at least 2^127.
AELFAST_INLINE Vec rough_exp2(Vec x) {
#ifndef __AVX512F__
  x = at_most(splat(127), at_least(splat(-127), x));
#endif
  const Vec f = fraction(x), mantissa = ((0.0780245f * f + 0.2260672f) * f + 0.6958335f) * f + 0.9999252f;
#ifdef __AVX512F__
  return _mm512_scalef_ps(mantissa, x);
#else
  return mantissa * (Vec)((Bits)((x - f) + (0x1.8p23f + 127)) << 23);
#endif
}

}  // namespace
}  // namespace aelfast
