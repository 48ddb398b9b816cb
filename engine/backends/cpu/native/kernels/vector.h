// The thin layer under the kernels: all that differs between instruction sets.
// Plain arithmetic comes from the compiler's vector types. The build forbids implicit fused
// multiply-adds, so a formula gives the same bits wherever it is inlined.
#pragma once

#include <cstring>

#include "../kernels.h"

#if defined(VECTOR_AVX512) || defined(VECTOR_AVX2)
#include <immintrin.h>
#elif defined(VECTOR_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// Everything has internal linkage, or the linker could give one CPU another's copy of a function.
namespace rushlight {
namespace {

// A tile takes two accumulators a row, and leaves a few registers for operands.
#if defined(VECTOR_AVX512)
constexpr int LANES = 16, TILE = 12;
#elif defined(VECTOR_AVX2)
constexpr int LANES = 8, TILE = 6;
#elif defined(VECTOR_NEON)
constexpr int LANES = 4, TILE = 8;
#else
constexpr int LANES = 4, TILE = 4;
#endif
constexpr int PANEL = 2 * LANES;

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Each set defines:
//   mul_add(a, b, c)       a × b + c
//   from_halves, to_halves float16 conversions
//   from_bfloats(p)        bfloat16 to float32
//   widen(p)               LANES pairs of int8 weights, as `Weights`
//   load_pairs(p)          LANES pairs of int16, likewise
//   repeat(p)              one pair of int16 activations, as `Pair`
//   dot(sum, w, x)         sum + w.first × x.first + w.second × x.second, in each lane
#if defined(VECTOR_AVX512)

using Weights = __m512i;
using Pair = __m512i;
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats from_halves(const Half* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
INLINE Shorts to_halves(Floats x) { return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Floats from_bfloats(const uint16_t* p) {
  return (Floats)((Bits)_mm512_cvtepu16_epi32(read<__m256i>(p)) << 16);
}
INLINE Weights widen(const int8_t* p) { return _mm512_cvtepi8_epi16(read<__m256i>(p)); }
INLINE Weights load_pairs(const int16_t* p) { return read<Weights>(p); }
INLINE Pair repeat(const int16_t* p) { return _mm512_set1_epi32(read<int32_t>(p)); }
// In assembly, because given intrinsics GCC reorders the sums and spills the accumulators.
INLINE Ints dot(Ints sum, Weights w, Pair x) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
#elif defined(__AVX512BW__)
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(w), "v"(x));
#else  // emulated
  sum += (Ints)_mm512_madd_epi16(w, x);
#endif
  return sum;
}

#elif defined(VECTOR_AVX2)

using Weights = __m256i;
using Pair = __m256i;
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats from_halves(const Half* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
INLINE Shorts to_halves(Floats x) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE Floats from_bfloats(const uint16_t* p) {
  return (Floats)((Bits)_mm256_cvtepu16_epi32(read<__m128i>(p)) << 16);
}
INLINE Weights widen(const int8_t* p) { return _mm256_cvtepi8_epi16(read<__m128i>(p)); }
INLINE Weights load_pairs(const int16_t* p) { return read<Weights>(p); }
INLINE Pair repeat(const int16_t* p) { return _mm256_set1_epi32(read<int32_t>(p)); }
// In assembly, because given intrinsics GCC reorders the sums and spills the accumulators.
INLINE Ints dot(Ints sum, Weights w, Pair x) {
#if defined(__AVXVNNI__)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
#else
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(w), "x"(x));
#endif
  return sum;
}

#elif defined(VECTOR_NEON)

using Weights = int16x8_t;  // the pairs' first halves, then their second
using Pair = int16x4_t;
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats from_halves(const Half* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE Shorts to_halves(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
INLINE Floats from_bfloats(const uint16_t* p) { return (Floats)vshll_n_u16(vld1_u16(p), 16); }
INLINE Weights widen(const int8_t* p) {
  return vmovl_s8(vtbl1_s8(vld1_s8(p), int8x8_t{0, 2, 4, 6, 1, 3, 5, 7}));
}
INLINE Weights load_pairs(const int16_t* p) {
  const int16x4x2_t halves = vld2_s16(p);
  return vcombine_s16(halves.val[0], halves.val[1]);
}
INLINE Pair repeat(const int16_t* p) { return vreinterpret_s16_s32(vdup_n_s32(read<int32_t>(p))); }
INLINE Ints dot(Ints sum, Weights w, Pair x) {
  return vmlal_high_lane_s16(vmlal_lane_s16(sum, vget_low_s16(w), x, 0), w, x, 1);
}

#else

// Small integers multiply exactly as floats, which every vector unit can do.
struct Weights {
  Floats first, second;
};
struct Pair {
  float first, second;
};
INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
// Scaling by 2^112 moves the exponent between the two formats, subnormals included.
// Infinities and NaNs are never stored.
INLINE Floats from_halves(const Half* p) {
  Bits bits = __builtin_convertvector(read<Shorts>(p), Bits);
  return (Floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}
INLINE Shorts to_halves(Floats x) {
  Bits bits = (Bits)(x * 0x1p-112f);
  return __builtin_convertvector((bits >> 16 & 0x8000) | ((bits & 0x7fffffff) + 0x1000) >> 13, Shorts);
}
INLINE Floats from_bfloats(const uint16_t* p) {
  return (Floats)(__builtin_convertvector(read<Shorts>(p), Bits) << 16);
}
INLINE Weights widen(const int8_t* p) {
  return {__builtin_convertvector((Ints{p[0], p[2], p[4], p[6]}), Floats),
          __builtin_convertvector((Ints{p[1], p[3], p[5], p[7]}), Floats)};
}
INLINE Weights load_pairs(const int16_t* p) {
  return {__builtin_convertvector((Ints{p[0], p[2], p[4], p[6]}), Floats),
          __builtin_convertvector((Ints{p[1], p[3], p[5], p[7]}), Floats)};
}
INLINE Pair repeat(const int16_t* p) { return {float(p[0]), float(p[1])}; }
INLINE Ints dot(Ints sum, Weights w, Pair x) {
  return sum + __builtin_convertvector(w.first * x.first + w.second * x.second, Ints);
}

#endif

}  // namespace
}  // namespace rushlight
