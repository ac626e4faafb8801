// A few tokens times 4-bit weights, in integers: twice an E2M1 value is one, and each run of a token is
// rounded to 16 bits under a power of two of its own. That takes half the instructions of dequantizing codes
// to floats.
#pragma once

#include "cpu/arithmetic.h"
#include "problems/gemm/gemm.h"

namespace latens::cpu::LATENS_ISA {

#ifdef __AVX2__
inline constexpr bool kHasIntegerProducts = true;
#else
inline constexpr bool kHasIntegerProducts = false;
#endif

// Four runs of a token, laid out to meet 32 bytes of codes.
struct IntegerStep {
  static constexpr int kValues = 4 * kRun;

  std::int16_t values[4][kRun];  // [i][j] meets nibble i of the codes' 16-bit word j
  float scales[8];               // each run's, twice
};

inline void stage_integers(const MatrixView& x, int token, IntegerStep* steps) {
  for (int first = 0; first < x.columns; first += kRun) {
    const Run values = x.run(token, first);
    int largest = 0;
    LATENS_LANES
    for (const float value : values.at)
      largest = larger(largest, static_cast<int>(bits_of(magnitude_of(value))));
    const int exponent = larger((largest >> 23) - 127 - 14, -117);
    const bool finite = largest < static_cast<int>(bits_of(kInfinity));
    int rounded[kRun];
    LATENS_LANES
    for (int i = 0; i < kRun; ++i) {
      constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
      rounded[i] =
          static_cast<int>(bits_of(at_most(values.at[i] * power_of_two(-exponent), 32767.0F) + kRounder));
    }
    IntegerStep& step = steps[first / IntegerStep::kValues];
    const int run = first / kRun % 4;
    for (int i = 0; i < kRun; ++i)
      step.values[i % 4][4 * run + i / 4] = static_cast<std::int16_t>(rounded[i]);
    // A code is 512 times its value in the sums, and an NVFP4 scale 1 / 256 of its own.
    step.scales[2 * run] = step.scales[2 * run + 1] =
        finite ? power_of_two(exponent - 1) : float_of(largest) * 0.0F;
  }
}

// How far to prefetch: in whole groups of four rows, and enough to cover memory's latency.
LATENS_HD int64_t rows_ahead_in(const MatrixView& w) { return w.stride < 512 ? 32 : w.stride < 2048 ? 8 : 4; }

// sums[i] = the token . features[i].
template <Encoding kEncoding>
void integer_products(const MatrixView& w, const int* features, const IntegerStep* steps, float* sums);

#ifdef __AVX2__
// A vector holds one step of this many features, side by side.
inline constexpr int kAbreast = kLanes / 8;

using Shorts = std::int16_t __attribute__((vector_size(4 * kLanes)));
using Integers = int __attribute__((vector_size(4 * kLanes)));

// Joins the 32 bytes that `part(i)` gives for each of those features.
template <class Vector, class Part>
LATENS_HD Vector abreast(Part part) {
#ifdef __AVX512F__
  return __builtin_bit_cast(Vector, _mm512_insertf32x8(_mm512_castps256_ps512(part(0)), part(1), 1));
#else
  return __builtin_bit_cast(Vector, part(0));
#endif
}

// The same 32 bytes for each of them.
template <class Vector>
LATENS_HD Vector repeated(const void* from) {
#ifdef __AVX512F__
  return __builtin_bit_cast(Vector, _mm512_broadcast_f32x8(load<__m256>(from)));
#else
  return load<Vector>(from);
#endif
}

// 512 times the value of one nibble of each word.
LATENS_HD Shorts nibbles(Shorts words, int nibble) {
#ifdef __AVX512F__
  static constexpr auto kValues =
      tabulate<std::int16_t, 32>([](int i) { return static_cast<std::int16_t>(512 * E2M1::decode(i % 16)); });
  return Shorts(_mm512_permutexvar_epi16(__m512i(words >> (4 * nibble)), load<__m512i>(kValues.at)));
#else
  const __m128i doubled = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
  const Shorts codes = words >> (nibble % 2 * 4) & 0x0F0F;
  const auto bytes = Shorts(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(doubled), __m256i(codes)));
  return nibble < 2 ? bytes << 8 : bytes & -256;
#endif
}

LATENS_HD Integers add_pair_products(Shorts a, Shorts b, Integers sums) {
#if defined(__AVX512VNNI__)
  return Integers(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVX512F__)
  return sums + Integers(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#else
  return sums + Integers(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#endif
}

// Their scales for step `index`, each twice and divided by 256.
template <Encoding kEncoding>
LATENS_HD Floats step_scales(const uint8_t* const* scales, int64_t index) {
  if constexpr (kEncoding == Encoding::kNVFP4) {
    const __m128i high_bytes = _mm_setr_epi8(-1, 0, -1, 0, -1, 1, -1, 1, -1, 2, -1, 2, -1, 3, -1, 3);
#ifdef __AVX512F__
    const auto four = [&](int i) { return _mm256_set1_epi32(load<int>(scales[i] + 4 * index)); };
    const __m256i codes = _mm256_shuffle_epi8(_mm256_blend_epi32(four(0), four(1), 0xF0),
                                              _mm256_broadcastsi128_si256(high_bytes));
    return _mm512_cvtph_ps(_mm256_srai_epi16(codes, 1) & _mm256_set1_epi16(~0x4000));
#else
    const __m128i codes = _mm_shuffle_epi8(_mm_loadu_si32(scales[0] + 4 * index), high_bytes);
    return _mm256_cvtph_ps(_mm_srai_epi16(codes, 1) & _mm_set1_epi16(~0x4000));
#endif
  } else {
    static constexpr auto kScales = tabulate<float, 256>([](uint8_t code) {
      const float scale = mxfp4::decode_scale(code);
      return is_nan(scale) ? scale : scale / 256;
    });
    return abreast<Floats>([&](int i) {
      return _mm256_blend_ps(_mm256_set1_ps(kScales.at[scales[i][2 * index]]),
                             _mm256_set1_ps(kScales.at[scales[i][2 * index + 1]]), 0xF0);
    });
  }
}

template <Encoding kEncoding>
void integer_products(const MatrixView& w, const int* features, const IntegerStep* steps, float* sums) {
  const std::byte* codes[4];
  const uint8_t* scales[4];
  for (int i = 0; i < 4; ++i) {
    codes[i] = w.codes_of(features[i]);
    scales[i] = w.scales_of(features[i]);
  }
  // Rows are too short for the processor to see that the next ones follow.
  const int64_t rows_ahead = rows_ahead_in(w);
  const std::byte* next_codes = codes[0] + rows_ahead * w.stride;
  const uint8_t* next_scales = scales[0] + rows_ahead * w.scale_stride;
  Floats totals[4 / kAbreast]{};
  for (int64_t index = 0; index < w.columns / IntegerStep::kValues; ++index) {
    const IntegerStep& step = steps[index];
    __builtin_prefetch(next_codes + 128 * index);
    __builtin_prefetch(next_codes + 128 * index + 64);
    __builtin_prefetch(next_scales + 4 * IntegerStep::kValues / block_of(kEncoding) * index);
    for (int first = 0; first < 4; first += kAbreast) {
      const auto words = abreast<Shorts>([&](int i) { return load<__m256>(codes[first + i] + 32 * index); });
      Integers sum{};
      for (int i = 0; i < 4; ++i)
        sum = add_pair_products(nibbles(words, i), repeated<Shorts>(step.values[i]), sum);
      Floats& total = totals[first / kAbreast];
      total =
          multiply_add(__builtin_convertvector(sum, Floats) * step_scales<kEncoding>(scales + first, index),
                       repeated<Floats>(step.scales), total);
    }
  }
#ifdef __AVX512F__
  store(sums, sum_each({_mm512_maskz_mov_ps(0x00FF, totals[0]), _mm512_maskz_mov_ps(0xFF00, totals[0]),
                        _mm512_maskz_mov_ps(0x00FF, totals[1]), _mm512_maskz_mov_ps(0xFF00, totals[1])}));
#else
  store(sums, sum_each(totals));
#endif
}
#endif

}  // namespace latens::cpu::LATENS_ISA
