// The operands of a matmul. Its unit is a 32-bit word, typed as float: one float32, or two bfloat16 that are
// adjacent in the dimension that is summed over. An engine says which, and how to multiply words.
#pragma once

#include "runtime/runtime.h"

namespace aelfast {
namespace {

struct F32 {
  static constexpr int kPack = 1;
  static constexpr DType kDType = DType::f32;

  static AELFAST_INLINE Vec words(const Row& row, Index i) { return row.get(i); }
  static AELFAST_INLINE Vec dot(Vec total, const float* a, Vec b) { return total + *a * b; }
};

#ifdef __AVX512BF16__
struct BF16 {
  static constexpr int kPack = 2;
  static constexpr DType kDType = DType::bf16;

  static AELFAST_INLINE Vec words(const Row& row, Index i) {
    if (row.dtype == DType::bf16) return load_part<Vec>(row.data + 2 * i, 2 * (row.size - i));
    return (Vec)_mm512_cvtne2ps_pbh(i + kLanes < row.size ? row.get(i + kLanes) : Vec{}, row.get(i));
  }
  static AELFAST_INLINE Vec dot(Vec total, const float* a, Vec b) {
    return _mm512_dpbf16_ps(total, (__m512bh)_mm512_set1_epi32(load<int32_t>(a)), (__m512bh)b);
  }
  // Pairs element First + i of `a` with that of `b`.
  template <int First>
  static AELFAST_INLINE Vec pair(Vec a, Vec b) {
    const Mask lane = Mask{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + First;
    return (Vec)_mm512_permutex2var_epi16((__m512i)a, (__m512i)(lane | (lane + 32) << 16), (__m512i)b);
  }
};
#endif

#ifdef AELFAST_INT8
// Four bytes to a word, summed in 32-bit integers. The right operand's are signed. The left one's stand for the
// numbers from -kLevels to kLevels, with kZeroPoint added. With intrinsics, GCC would copy every sum to and fro.
struct I8 {
#if defined(__aarch64__)
  static constexpr int kLevels = 127, kZeroPoint = 0;
#elif defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  static constexpr int kLevels = 127, kZeroPoint = 128;
#else
  // vpmaddubsw adds two products in 16 bits, which leaves the left operand 7 bits.
  static constexpr int kLevels = 63, kZeroPoint = 64;
  static constexpr Bits kOnes = Bits{} + 0x10001;
#endif

  static AELFAST_INLINE Vec dot(Vec total, const float* a, Vec b) {
    const Bits word = Bits{} + load<uint32_t>(a);
#if defined(__aarch64__)
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(word), "w"(b));
#elif defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(word), "v"(b));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(word), "x"(b));
#else
    Bits pairs;
    asm("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
        : "+v"(total), "=&v"(pairs)
        : "v"(word), "v"(b), "m"(kOnes));
#endif
    return total;
  }
};
#endif

// The left operand, whose words are broadcast: word k of row m is data[m * row_step + k * depth_step].
struct Left {
  const float* data;
  Index row_step, depth_step;
};

// The right operand, whose words fill the lanes: `depth` rows of whole vectors.
struct Right {
  float* data;
  Index depth, cols, stride;

  Right rows(Index first, Index count) const { return {data + first * stride, count, cols, stride}; }
  Right columns(Index first, Index count) const { return {data + first, depth, count, stride}; }
  Left transposed() const { return {data, 1, stride}; }
};

template <class E>
constexpr Index depth_of(Index elements) {
  return chunks(elements, E::kPack);
}

// Each row of `m` as words, in rows of whole vectors `stride` apart.
template <class E>
AELFAST_FLAT void pack_along(const Matrix m, float* to, Index stride) {
  with_dtype(m, [&](const Matrix& known) {
    for (Index r = 0; r < m.rows; ++r) {
      const Row row(known, r);
      for_vectors<E::kPack>(m.cols, [&](Index i, Index count) {
        store(to + r * stride + i / E::kPack, E::words(row.part(i, count), 0));
      });
    }
  });
}

template <class E>
constexpr Index left_size(Index rows, Index cols) {
  return rows * padded(depth_of<E>(cols));
}

// `m` as a left operand that is summed along its rows: in place if it can be, else in `scratch` of left_size.
template <class E>
Left as_left(const Matrix& m, float* scratch) {
  if (m.dtype == E::kDType && !m.picked && m.cols % E::kPack == 0 && m.stride % E::kPack == 0 && (Index)m.data % 4 == 0)
    return {(const float*)m.data, m.stride / E::kPack, 1};
  pack_along<E>(m, scratch, padded(depth_of<E>(m.cols)));
  return {scratch, padded(depth_of<E>(m.cols)), 1};
}

// For x @ m: sums run down the columns of `m`.
template <class E>
AELFAST_FLAT Right pack_down(const Matrix m, float* to, Index stride) {
  if constexpr (E::kPack == 1) {
    pack_along<E>(m, to, stride);
  } else {
    with_dtype(m, [&](const Matrix& known) {
      for (Index r = 0; r < m.rows; r += 2) {
        const bool paired = r + 1 < m.rows;
        const Row even(known, r), odd(known, r + paired);
        float* const words = to + r / 2 * stride;
        for_vectors<2>(m.cols, [&](Index i, Index count) {
          const Vec a = E::words(even.part(i, count), 0), b = paired ? E::words(odd.part(i, count), 0) : Vec{};
          store(words + i, E::template pair<0>(a, b));
          store(words + i + kLanes, E::template pair<kLanes>(a, b));
        });
      }
    });
  }
  return {to, depth_of<E>(m.rows), m.cols, stride};
}

// For x @ m.T: sums run across the rows of `m`, and each of its rows gets a lane.
template <class E>
Right pack_across(const Matrix m, float* to, Index stride) {
  const Index depth = depth_of<E>(m.cols);
  for (Index r = 0; r < m.rows; r += kLanes)
    for (Index k = 0; k < depth; k += kLanes) {
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) block[i] = r + i < m.rows ? E::words(Row(m, r + i), k * E::kPack) : Vec{};
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        if (k + i < depth) store(to + (k + i) * stride + r, block[i]);
    }
  return {to, depth, m.rows, stride};
}

// The lanes that one register tile spans.
constexpr Index kPanel = kLanes * kRegisters / 8;

enum class Sum { down, across };

// A whole right operand, as panels of kPanel lanes that each lie in one piece. An absent matrix gives none.
template <class E>
class Panels {
 public:
  Panels(int threads, const Matrix& m, Sum sum)
      : depth(depth_of<E>(sum == Sum::down ? m.rows : m.cols)),
        cols(!m                 ? 0
             : sum == Sum::down ? m.cols
                                : m.rows),
        count(chunks(cols, kPanel)),
        buffer_(depth * kPanel, count) {
    const Index parts = depth * cols < 1 << 14 ? 1 : threads;
    parallel(threads, parts, [&](Index part) {
      if (sum == Sum::across) {
        const Range mine = share(count, part, parts);
        for (Index p = mine.first; p < mine.end(); ++p)
          pack_across<E>(m.slice(p * kPanel, width(p)), buffer_(p), kPanel);
        return;
      }
      const Range mine = share(m.rows, part, parts, kStrip);
      for (Index r = mine.first; r < mine.end(); r += kStrip)
        for (Index p = 0; p < count; ++p)
          pack_down<E>(m.slice(r, smaller(kStrip, mine.end() - r)).columns(p * kPanel, width(p)),
                       buffer_(p) + r / E::kPack * kPanel, kPanel);
    });
  }

  Right operator[](Index panel) const { return {buffer_(panel), depth, width(panel), kPanel}; }

  const Index depth, cols, count;

 private:
  static constexpr Index kStrip = 16;  // Rows packed at a time, so that `m` is read nearly in order.
  Index width(Index panel) const { return smaller(kPanel, cols - panel * kPanel); }
  Buffer<float> buffer_;
};

}  // namespace
}  // namespace aelfast
