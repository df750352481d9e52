// The tile instructions that csrc/cpu/matmul/amx.h uses, as plain loops, after Intel's Software Developer's Manual.
// Where the processor would fault, these abort. They are stricter in one way: ldtilecfg zeroes the tiles, but
// here a tile holds NaNs until it is written. Included inside amx.h's namespace.

struct TileRegister {
  Index rows, bytes;
  uint32_t words[16][16];
};

struct TileUnit {
  bool configured;
  TileRegister tiles[8];
};

thread_local TileUnit tile_unit;

inline void or_fault(bool condition, const char* otherwise) {
  if (!condition) dprintf(2, "AMX fault: %s\n", otherwise), abort();
}

inline void tile_release() { tile_unit.configured = false; }

inline void tile_configure(const void* config) {
  uint8_t bytes[64];
  memcpy(bytes, config, 64);
  if (bytes[0] == 0) return tile_release();
  or_fault(bytes[0] == 1, "no such palette");
  or_fault(bytes[1] == 0, "start_row is not zero, so the next load or store would skip rows");
  for (int i = 2; i < 64; ++i) or_fault(!bytes[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56), "a reserved byte is set");
  for (int t = 0; t < 8; ++t) {
    TileRegister& tile = tile_unit.tiles[t];
    tile.bytes = bytes[16 + 2 * t] | bytes[17 + 2 * t] << 8, tile.rows = bytes[48 + t];
    or_fault(tile.bytes <= 64 && tile.rows <= 16, "a tile is too large");
    or_fault(!tile.bytes == !tile.rows, "a tile has rows or columns, but not both");
    memset(tile.words, 0xff, sizeof tile.words);
  }
  tile_unit.configured = true;
}

inline TileRegister& valid_tile(unsigned number) {
  or_fault(tile_unit.configured, "the tiles are not configured");
  or_fault(number < 8 && tile_unit.tiles[number].rows, "no such tile");
  or_fault(tile_unit.tiles[number].bytes % 4 == 0, "a tile's rows are not whole words");
  return tile_unit.tiles[number];
}

template <int T>
void tile_zero() {
  memset(valid_tile(T).words, 0, sizeof TileRegister::words);
}

template <int T>
void tile_load(const void* from, Index stride) {
  TileRegister& tile = valid_tile(T);
  tile_zero<T>();
  for (Index r = 0; r < tile.rows; ++r) memcpy(tile.words[r], (const char*)from + r * stride, tile.bytes);
}

template <int T>
void tile_store(void* to, Index stride) {
  const TileRegister& tile = valid_tile(T);
  for (Index r = 0; r < tile.rows; ++r) memcpy((char*)to + r * stride, tile.words[r], tile.bytes);
}

// Rounds to nearest and takes subnormals as zero, whatever the caller's MXCSR. The even and the odd elements are
// summed apart, then added to each other, then to `c`. It touches only the tiles, so it needs no sanitiser.
__attribute__((noinline, no_sanitize("address", "undefined"))) inline void multiply_bf16(TileRegister& c, const TileRegister& a,
                                                                                         const TileRegister& b) {
  typedef uint32_t Words __attribute__((vector_size(64), aligned(4)));
  const unsigned saved = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  for (Index m = 0; m < c.rows; ++m) {
    Vec even = {}, odd = {};
    for (Index k = 0; k < b.rows; ++k) {
      const Words left = Words{} + a.words[m][k], right = *(const Words*)b.words[k];
      even = _mm512_fmadd_ps((Vec)(left << 16), (Vec)(right << 16), even);
      odd = _mm512_fmadd_ps((Vec)(left & 0xffff0000), (Vec)(right & 0xffff0000), odd);
    }
    Words* const row = (Words*)c.words[m];
    *row = (Words)((Vec)*row + (even + odd));
  }
  _mm_setcsr(saved);
}

__attribute__((noinline, no_sanitize("address", "undefined"))) inline void multiply_bytes(TileRegister& c, const TileRegister& a,
                                                                                          const TileRegister& b) {
  typedef int32_t Words __attribute__((vector_size(64), aligned(4)));
  for (Index m = 0; m < c.rows; ++m)
    for (Index k = 0; k < b.rows; ++k)
      for (int byte = 0; byte < 4; ++byte)
        *(Words*)c.words[m] += int32_t(a.words[m][k] >> 8 * byte & 0xff) * (*(const Words*)b.words[k] << (24 - 8 * byte) >> 24);
}

template <int C, int A, int B>
void tile_product(void (*multiply)(TileRegister&, const TileRegister&, const TileRegister&)) {
  or_fault(C != A && C != B && A != B, "a product names one tile twice");
  TileRegister &c = valid_tile(C), &a = valid_tile(A), &b = valid_tile(B);
  or_fault(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows, "the tiles' shapes do not match");
  multiply(c, a, b);
}

template <int C, int A, int B>
void tile_dot() {
  tile_product<C, A, B>(multiply_bf16);
}

template <int C, int A, int B>
void tile_dot_bytes() {
  tile_product<C, A, B>(multiply_bytes);
}
