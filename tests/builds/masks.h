// GCC's AddressSanitizer does not see AVX-512's masked loads and stores, which is how the kernels reach the ends
// of rows. Included before everything else, this makes each of them touch its first and last byte in plain sight.
#pragma once

#ifdef __AVX512F__
#include <immintrin.h>

template <class T>
__attribute__((noinline)) static T* touched(T* at, unsigned long long mask) {
  const volatile char* const bytes = (const char*)at;
  if (mask) (void)bytes[__builtin_ctzll(mask)], (void)bytes[63 - __builtin_clzll(mask)];
  return at;
}

#define _mm512_maskz_loadu_epi8(mask, from) _mm512_maskz_loadu_epi8(mask, touched(from, mask))
#define _mm512_mask_storeu_epi8(to, mask, value) _mm512_mask_storeu_epi8(touched(to, mask), mask, value)
#define _mm256_mask_storeu_epi8(to, mask, value) _mm256_mask_storeu_epi8(touched(to, mask), mask, value)
#endif
