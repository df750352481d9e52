// One vector type, as wide as the instruction set that this file is compiled for, and rows of any dtype.
#pragma once

#include <string.h>

#include "api.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

// Whether this instruction set multiplies bytes faster than floats.
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
#define AELFAST_INT8
#endif

// For a hot loop: all that it calls, lambdas included, is inlined into it.
#define AELFAST_FLAT __attribute__((flatten, noinline))

namespace aelfast {
namespace {

// ZIP(i) lists the lanes that interleave two vectors, from lane i of each.
#define AELFAST_ZIP2(i) i, i + kLanes, i + 1, i + 1 + kLanes
#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#define AELFAST_ZIP(i) AELFAST_ZIP2(i), AELFAST_ZIP2(i + 2), AELFAST_ZIP2(i + 4), AELFAST_ZIP2(i + 6)
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#define AELFAST_ZIP(i) AELFAST_ZIP2(i), AELFAST_ZIP2(i + 2)
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#define AELFAST_ZIP(i) AELFAST_ZIP2(i)
#else
constexpr int kLanes = 4, kRegisters = 16;
#define AELFAST_ZIP(i) AELFAST_ZIP2(i)
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Mask __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff(), kNaN = __builtin_nanf(""), kLowest = -__FLT_MAX__;

AELFAST_INLINE constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
AELFAST_INLINE constexpr Index larger(Index a, Index b) { return a > b ? a : b; }
AELFAST_INLINE constexpr Index chunks(Index count, Index size) { return (count + size - 1) / size; }
AELFAST_INLINE constexpr Index round_up(Index count, Index size) { return chunks(count, size) * size; }

template <class T = Vec>
AELFAST_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
AELFAST_INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

// The first `bytes` of a vector, and zeros after them.
template <class T>
AELFAST_INLINE T load_part(const void* from, Index bytes) {
  if (bytes >= Index(sizeof(T))) return load<T>(from);
#ifdef __AVX512F__
  const __m512i value = _mm512_maskz_loadu_epi8((1ull << bytes) - 1, from);
  return load<T>(&value);
#else
  T value = {};
  memcpy(&value, from, bytes);
  return value;
#endif
}

template <class T>
AELFAST_INLINE void store_part(void* to, Index bytes, T value) {
  if (bytes >= Index(sizeof(T))) return store(to, value);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 64) _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, (__m512i)value);
  if constexpr (sizeof(T) == 32) _mm256_mask_storeu_epi8(to, (1u << bytes) - 1, (__m256i)value);
#else
  memcpy(to, &value, bytes);
#endif
}

AELFAST_INLINE Vec splat(float value) { return value - Vec{}; }

// These two return `value` where it is NaN.
AELFAST_INLINE Vec at_least(Vec floor, Vec value) {
#if defined(__AVX512F__)
  return _mm512_max_ps(floor, value);
#elif defined(__AVX2__)
  return _mm256_max_ps(floor, value);
#else
  return floor > value ? floor : value;
#endif
}
AELFAST_INLINE Vec at_most(Vec ceiling, Vec value) {
#if defined(__AVX512F__)
  return _mm512_min_ps(ceiling, value);
#elif defined(__AVX2__)
  return _mm256_min_ps(ceiling, value);
#else
  return ceiling < value ? ceiling : value;
#endif
}

AELFAST_INLINE Vec absolute(Vec value) { return (Vec)((Bits)value & 0x7fffffff); }

// A bit for each lane in which `value` is above `limit`.
AELFAST_INLINE unsigned lanes_above(Vec value, Vec limit) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(value, limit, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(value > limit));
#else
  const Bits bits = (Bits)(value > limit) & Bits{1, 2, 4, 8};
  return bits[0] + bits[1] + bits[2] + bits[3];
#endif
}

AELFAST_INLINE float sum(Vec value) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(value);
#elif defined(__AVX2__)
  __m128 half = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
#else
  for (int half = kLanes / 2; half; half /= 2)
    for (int lane = 0; lane < half; ++lane) value[lane] += value[lane + half];
  return value[0];
#endif
}

template <int First>
AELFAST_INLINE Vec zip(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, AELFAST_ZIP(First));
#else
  return __builtin_shuffle(a, b, Mask{AELFAST_ZIP(First)});
#endif
}

AELFAST_INLINE void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int done = 1; done < kLanes; done *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2]);
      next[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

AELFAST_INLINE Bits extend(Shorts value) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)value);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)value);
#else
  return __builtin_convertvector(value, Bits);
#endif
}

AELFAST_INLINE Vec from_bf16(Shorts value) { return (Vec)(extend(value) << 16); }

AELFAST_INLINE Shorts to_bf16(Vec value) {
#ifdef __AVX512BF16__
  return (Shorts)_mm512_cvtneps_pbh(value);
#else
  const Bits bits = (Bits)value, nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(value == value ? nearest_even : Bits{} + 0x7fc0, Shorts);
#endif
}

AELFAST_INLINE Vec from_f16(Shorts value) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)value);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)value);
#else
  const Bits bits = extend(value), size = bits & 0x7fff;
  const Bits subnormal = (Bits)(__builtin_convertvector((Mask)size, Vec) * 0x1p-24f);
  const Bits normal = (size << 13) + (size >= 0x7c00 ? Bits{} + (224u << 23) : Bits{} + (112u << 23));
  return (Vec)((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

AELFAST_INLINE Shorts to_f16(Vec value) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#else
  const Bits bits = (Bits)value, size = bits & 0x7fffffff;
  const Bits subnormal = (Bits)((Vec)size + 0.5f) & 0x7ff;  // A unit in the last place of 0.5 is 2^-24.
  const Bits normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const Bits beyond = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits half = size >= (143u << 23) ? beyond : size < (113u << 23) ? subnormal : normal;
  return __builtin_convertvector(half | ((bits >> 16) & 0x8000), Shorts);
#endif
}

// A constant, as the argument of a generic lambda.
template <Index N>
struct Count {
  static constexpr Index kValue = N;
};

// Calls work(first, count) on pieces of `Width` vectors. The compiler sees that all but the last are whole.
template <int Width = 1, class F>
void for_vectors(Index size, F work) {
  Index i = 0;
  for (; i + Width * kLanes <= size; i += Width * kLanes) work(i, Width * kLanes);
  if (i < size) work(i, size - i);
}

// Calls work(dtype) in a branch for each floating-point dtype, which takes the test of the dtype out of its loops.
template <class F>
void with_dtype(DType dtype, F work) {
  if (dtype == DType::f32) return work(DType::f32);
  dtype == DType::bf16 ? work(DType::bf16) : work(DType::f16);
}

// The same, as work(m).
template <class F>
void with_dtype(const Matrix& m, F work) {
  with_dtype(m.dtype, [&](DType dtype) { work(Matrix{m.data, dtype, m.rows, m.cols, m.stride, m.picked}); });
}

// Floating-point elements, read and written as float32 vectors. A vector may straddle the end.
struct Row {
  char* data;
  DType dtype;
  Index size;

  AELFAST_INLINE Row(float* values, Index count) : data((char*)values), dtype(DType::f32), size(count) {}
  AELFAST_INLINE Row(const Matrix& m, Index row) : data(m.address(row)), dtype(m.dtype), size(m.cols) {}

  AELFAST_INLINE Row part(Index first, Index count) const {
    Row row = *this;
    row.data += first * size_of(dtype);
    row.size = count;
    return row;
  }

  AELFAST_INLINE Row as(DType known) const {
    Row row = *this;
    row.dtype = known;
    return row;
  }

  AELFAST_INLINE Vec get(Index i) const {
    if (dtype == DType::f32) return load_part<Vec>(data + 4 * i, 4 * (size - i));
    const Shorts value = load_part<Shorts>(data + 2 * i, 2 * (size - i));
    return dtype == DType::bf16 ? from_bf16(value) : from_f16(value);
  }

  AELFAST_INLINE void set(Index i, Vec value) const {
    if (dtype == DType::f32) return store_part(data + 4 * i, 4 * (size - i), value);
    store_part(data + 2 * i, 2 * (size - i), dtype == DType::bf16 ? to_bf16(value) : to_f16(value));
  }

  // Sets the vector at each i to value(i).
  template <class F>
  AELFAST_INLINE void fill(F value) const {
    for (Index i = 0; i < size; i += kLanes) set(i, value(i));
  }
};

// Calls work(a, b) on matching vectors of two rows, with branches for the commonest dtypes outside the loop.
template <class F>
void for_pairs(const Row& a, const Row& b, F work) {
  const auto run = [&](DType first, DType second) {
    for_vectors(b.size, [&](Index i, Index count) { work(a.as(first).part(i, count), b.as(second).part(i, count)); });
  };
  if (a.dtype == DType::f32 && b.dtype == DType::f32) return run(DType::f32, DType::f32);
  if (a.dtype == DType::f32 && b.dtype == DType::bf16) return run(DType::f32, DType::bf16);
  a.dtype == DType::bf16&& b.dtype == DType::f32 ? run(DType::bf16, DType::f32) : run(a.dtype, b.dtype);
}

// In these three the second row sets the size.
AELFAST_FLAT void copy(const Row from, const Row to) {
  for_pairs(from, to, [](Row a, Row b) { b.set(0, a.get(0)); });
}

AELFAST_FLAT void add(const Row from, const Row to, float factor = 1) {
  for_pairs(from, to, [=](Row a, Row b) { b.set(0, b.get(0) + factor * a.get(0)); });
}

AELFAST_FLAT float dot(const Row first, const Row second) {
  Vec total = {};
  for_pairs(first, second, [&](Row a, Row b) { total += a.get(0) * b.get(0); });
  return sum(total);
}

}  // namespace
}  // namespace aelfast
