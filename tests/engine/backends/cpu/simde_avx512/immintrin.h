// Stands in for the compiler's header, so that the AVX-512 kernels run on any CPU.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cstring>

// SIMDe 0.7 has these conversions for half a vector only.
template <class Out, class In, class HalfIn, class Convert>
Out by_halves(In in, Convert convert) {
  HalfIn halves[2];
  std::memcpy(halves, &in, sizeof in);
  const decltype(convert(halves[0])) converted[] = {convert(halves[0]), convert(halves[1])};
  Out out;
  std::memcpy(&out, converted, sizeof out);
  return out;
}

#undef _mm512_madd_epi16
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#define _mm512_madd_epi16 simde_mm512_madd_epi16  // its own alias has the wrong arguments
#define _mm512_cvtph_ps(x) by_halves<__m512, __m256i, __m128i>(x, [](auto h) { return _mm256_cvtph_ps(h); })
#define _mm512_cvtps_ph(x, mode) \
  by_halves<__m256i, __m512, __m256>(x, [](auto h) { return _mm256_cvtps_ph(h, mode); })
#define _mm512_cvtepu16_epi32(x) \
  by_halves<__m512i, __m256i, __m128i>(x, [](auto h) { return _mm256_cvtepu16_epi32(h); })
