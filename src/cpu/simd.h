// Vectors of this build's width. isa.h says what a build is.
#pragma once

#ifdef __AVX2__
// GCC 12 warns of the values that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "formats/numbers.h"

namespace latens::cpu::LATENS_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

template <class Vector = Floats>
LATENS_HD Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <class Vector>
LATENS_HD void store(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof(vector));
}

// For a vector that several products share. GCC would otherwise load it again in each.
LATENS_HD Floats load_once(const void* from) {
  Floats vector = load(from);
#ifdef __AVX2__
  asm("" : "+v"(vector));
#endif
  return vector;
}

// Sixteen bytes, in every group of four lanes.
LATENS_HD Floats load_repeated(const void* from) {
#if defined(__AVX512F__)
  return _mm512_broadcast_f32x4(load<__m128>(from));
#elif defined(__AVX2__)
  return _mm256_broadcast_ps(static_cast<const __m128*>(from));
#else
  return load(from);
#endif
}

LATENS_HD Floats splat(float x) { return x - Floats{}; }
LATENS_HD Words as_words(Floats x) { return __builtin_bit_cast(Words, x); }
LATENS_HD Floats as_floats(Words x) { return __builtin_bit_cast(Floats, x); }

// Spelled out because the backend is built with -ffp-contract=off.
LATENS_HD Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__ARM_FEATURE_FMA)
  for (int i = 0; i < kLanes; ++i) sum[i] = __builtin_fmaf(a[i], b[i], sum[i]);
  return sum;
#else
  return a * b + sum;
#endif
}

// Combines a vector's groups of four lanes, lane by lane.
template <class Combine>
LATENS_HD Quad fold_quads(Floats x, Combine combine) {
#if defined(__AVX512F__)
  const auto half = combine(__builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7),
                            __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15));
#elif defined(__AVX2__)
  const Floats half = x;
#endif
#ifdef __AVX2__
  return combine(__builtin_shufflevector(half, half, 0, 1, 2, 3),
                 __builtin_shufflevector(half, half, 4, 5, 6, 7));
#else
  static_cast<void>(combine);
  return x;
#endif
}

inline constexpr auto kAdd = [](auto a, auto b) { return a + b; };
inline constexpr auto kLarger = [](auto a, auto b) { return a > b ? a : b; };

template <class Combine>
LATENS_HD float fold(Floats x, Combine combine) {
  const Quad quad = fold_quads(x, combine);
  return combine(combine(quad[0], quad[2]), combine(quad[1], quad[3]));
}

// Picks four of the eight lanes of `a` and `b`, alike in each group of four.
template <int... kPicks>
LATENS_HD Floats pick(Floats a, Floats b) {
  constexpr auto kLane = [](int from, int quad) { return from % 4 + 4 * quad + from / 4 * kLanes; };
#if defined(__AVX512F__)
  return __builtin_shufflevector(a, b, kLane(kPicks, 0)..., kLane(kPicks, 1)..., kLane(kPicks, 2)...,
                                 kLane(kPicks, 3)...);
#elif defined(__AVX2__)
  return __builtin_shufflevector(a, b, kLane(kPicks, 0)..., kLane(kPicks, 1)...);
#else
  return __builtin_shufflevector(a, b, kLane(kPicks, 0)...);
#endif
}

// In each group of four lanes, lane i of the result is the sum of that group of x[i].
LATENS_HD Floats sum_quads(const Floats (&x)[4]) {
  const Floats low = pick<0, 4, 1, 5>(x[0], x[1]) + pick<2, 6, 3, 7>(x[0], x[1]);
  const Floats high = pick<0, 4, 1, 5>(x[2], x[3]) + pick<2, 6, 3, 7>(x[2], x[3]);
  return pick<0, 1, 4, 5>(low, high) + pick<2, 3, 6, 7>(low, high);
}

// Lane i of the result is the sum of the lanes of x[i].
LATENS_HD Quad sum_each(const Floats (&x)[4]) { return fold_quads(sum_quads(x), kAdd); }

// e^x for x <= 0, within 3e-7 of the larger of the result and e^-1. It is 0 below -69, which keeps
// subnormals, slow on many processors, out of later products. NaN stays NaN.
LATENS_HD Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const Floats power = x * kLog2E;
  const Floats whole = power + kRounder;
  const Floats fraction = power - (whole - kRounder);
  Floats sum = splat(1.5403530e-4F);  // the series of 2^fraction
  for (const float term : {1.3333558e-3F, 9.6181291e-3F, 5.5504109e-2F, 2.4022651e-1F, kLn2, 1.0F}) {
    sum = multiply_add(sum, fraction, splat(term));
  }
  return x < -69.0F ? Floats{} : sum * as_floats((as_words(whole) + 127U) << 23);
}

// Near 0, where 1 - e^-2x would lose the digits that a large softcap multiplies, it takes the series.
LATENS_HD Floats tanh(Floats x) {
  const Words sign = as_words(x) & 0x80000000U;
  const Floats magnitude = as_floats(as_words(x) ^ sign);
  const Floats power = exp(magnitude * -2.0F);
  const Floats square = x * x;
  Floats series = splat(62.0F / 2835);
  for (const float term : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F}) {
    series = multiply_add(series, square, splat(term));
  }
  return magnitude < 0.35F ? x * series : as_floats(as_words((1.0F - power) / (1.0F + power)) | sign);
}

}  // namespace latens::cpu::LATENS_ISA
