// The bfloat16 and 8-bit matmuls on Intel's tile registers: 32 × 32 results at a time, in tiles 0 to 3, from two left
// tiles (4, 5) and two right tiles (6, 7). Included by matmul.h.
#pragma once

namespace aelfast {
namespace {

constexpr Index kSide = 16;  // Every tile is 16 × 16 words.

#ifdef AELFAST_TILE_INSTRUCTIONS
#include AELFAST_TILE_INSTRUCTIONS  // The tests' plain loops, for processors without AMX.
#else
// GCC's intrinsics do not tell the optimiser that they touch memory.
inline void tile_configure(const void* config) { asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory"); }
inline void tile_release() { asm volatile("tilerelease"); }
template <int T>
AELFAST_INLINE void tile_zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(T));
}
template <int T>
AELFAST_INLINE void tile_load(const float* from, Index bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(bytes), "i"(T) : "memory");
}
template <int T>
AELFAST_INLINE void tile_store(float* to, Index bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(bytes), "i"(T) : "memory");
}
template <int C, int A, int B>
AELFAST_INLINE void tile_dot() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
}
template <int C, int A, int B>
AELFAST_INLINE void tile_dot_bytes() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
}
#endif

// torch's own kernels configure the tiles differently, so ours hold them for one matmul only.
struct TileSession {
  TileSession() {
    alignas(64) static const struct {
      uint8_t palette, start_row, reserved[14];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    } config = {1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    tile_configure(&config);
  }
  ~TileSession() { tile_release(); }
};

struct TileSource {
  const float* data;
  Index bytes;  // Between rows.
};

// 16 × 16 words of `a`, of which rows × depth exist: in place if all do, else zero-padded in `staging`.
AELFAST_INLINE TileSource left_tile(const Left& a, Index row, Index rows, Index k, Index depth, Vec (&staging)[kSide]) {
  const float* const from = a.data + row * a.row_step + k * a.depth_step;
  if (a.depth_step == 1 && rows >= kSide && depth >= kSide) return {from, 4 * a.row_step};
  if (a.depth_step == 1) {
    for (Index r = 0; r < kSide; ++r) staging[r] = r < rows ? load_part<Vec>(from + r * a.row_step, 4 * depth) : Vec{};
  } else {
    for (Index i = 0; i < kSide; ++i)
      staging[i] = i < depth ? load_part<Vec>(from + i * a.depth_step, 4 * rows) : Vec{};
    transpose(staging);
  }
  return {(const float*)staging, 64};
}

AELFAST_INLINE TileSource right_tile(const Right& b, Index k, Index col, Vec (&staging)[kSide]) {
  const float* const from = b.data + k * b.stride + col;
  if (k + kSide <= b.depth) return {from, 4 * b.stride};
  for (Index i = 0; i < kSide; ++i) staging[i] = k + i < b.depth ? load(from + i * b.stride) : Vec{};
  return {(const float*)staging, 64};
}

template <int T>
AELFAST_INLINE void tile_load(const TileSource& source) {
  tile_load<T>(source.data, source.bytes);
}

template <bool Bytes, int C, int A, int B>
AELFAST_INLINE void tile_dot() {
  Bytes ? tile_dot_bytes<C, A, B>() : tile_dot<C, A, B>();
}

template <bool Bytes>
void tile_matmul(Index rows, const Left& a, const Right& b, const Product& c, Prefetcher& prefetcher, Index calls) {
  constexpr Index kSteps = 16;  // Tiles of depth that are staged at a time.
  const TileSession session;
  Vec left_staging[kSteps][2][kSide], right_staging[2][kSide], result[2 * kSide][2];
  TileSource left[kSteps][2] = {};
  const Index blocks = larger(1, chunks(rows, 2 * kSide) * chunks(b.cols, 2 * kSide) * chunks(b.depth, kSide) * calls);
  const Index pace = smaller(1024, round_up(chunks(prefetcher.pending(), blocks), 64));

  for (Index first = 0; first < b.depth; first += kSteps * kSide) {
    const Index steps = smaller(kSteps, chunks(b.depth - first, kSide));
    const Product to = first ? Product{c.data, c.stride, true} : c;
    for (Index row = 0; row < rows; row += 2 * kSide) {
      const bool tall = row + kSide < rows;
      for (Index s = 0, k = first; s < steps; ++s, k += kSide)
        for (Index i = 0, r = row; i <= tall; ++i, r += kSide)
          left[s][i] = left_tile(a, r, rows - r, k, b.depth - k, left_staging[s][i]);

      for (Index col = 0; col < b.cols; col += 2 * kSide) {
        const bool broad = col + kSide < b.cols;
        tile_zero<0>(), tile_zero<1>(), tile_zero<2>(), tile_zero<3>();
        for (Index s = 0, k = first; s < steps; ++s, k += kSide) {
          tile_load<4>(left[s][0]), tile_load<6>(right_tile(b, k, col, right_staging[0])), tile_dot<Bytes, 0, 4, 6>();
          if (broad) tile_load<7>(right_tile(b, k, col + kSide, right_staging[1])), tile_dot<Bytes, 1, 4, 7>();
          if (tall) tile_load<5>(left[s][1]), tile_dot<Bytes, 2, 5, 6>();
          if (tall && broad) tile_dot<Bytes, 3, 5, 7>();
          if (const Index wanted = prefetcher.take(pace))
            for (Index i = 0; i < pace; i += 64) fetch(wanted + i);
        }
        tile_store<0>((float*)&result[0][0], 128), tile_store<1>((float*)&result[0][1], 128);
        if (tall) tile_store<2>((float*)&result[kSide][0], 128), tile_store<3>((float*)&result[kSide][1], 128);
        for (Index r = 0; r < smaller(2 * kSide, rows - row); ++r)
          for (Index v = 0; v <= broad; ++v) {
            float* const sum = c.from(row + r, col + v * kSide).data;
            if (Bytes && first) store(sum, load<Bits>(sum) + (Bits)result[r][v]);
            if (!Bytes || !first) to.put(row + r, col + v * kSide, result[r][v]);
          }
      }
    }
  }
}

template <>
void matmul<BF16>(Index rows, const Left& a, const Right& b, const Product& c, Prefetcher& prefetcher, Index calls) {
  tile_matmul<false>(rows, a, b, c, prefetcher, calls);
}

template <>
void matmul<I8>(Index rows, const Left& a, const Right& b, const Product& c, Prefetcher& prefetcher, Index calls) {
  tile_matmul<true>(rows, a, b, c, prefetcher, calls);
}

}  // namespace
}  // namespace aelfast
