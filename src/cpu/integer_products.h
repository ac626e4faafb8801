// A few tokens times 4-bit weights, in integers: twice an E2M1 value is one, and each run of a token is
// rounded to 16 bits under a power of two of its own. That takes half the instructions of expanding codes to
// floats.
#pragma once

#include "cpu/arithmetic.h"
#include "schedule/product.h"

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

// sums[i] = the token . features[i].
template <Encoding kEncoding>
void integer_products(const MatrixView& w, const int* features, const IntegerStep* steps, float* sums);

#ifdef __AVX2__
// The scales of step `index`, each twice and divided by 256.
template <Encoding kEncoding>
LATENS_HD __m256 step_scales(const uint8_t* scales, int index) {
  if constexpr (kEncoding == Encoding::kNVFP4) {
    const __m128i high_bytes = _mm_setr_epi8(-1, 0, -1, 0, -1, 1, -1, 1, -1, 2, -1, 2, -1, 3, -1, 3);
    const __m128i moved = _mm_srai_epi16(_mm_shuffle_epi8(_mm_loadu_si32(scales + 4 * index), high_bytes), 1);
    return _mm256_cvtph_ps(moved & _mm_set1_epi16(~0x4000));
  } else {
    static constexpr auto kScales = tabulate<float, 256>([](uint8_t code) {
      const float scale = mxfp4::decode_scale(code);
      return is_nan(scale) ? scale : scale / 256;
    });
    return _mm256_blend_ps(_mm256_set1_ps(kScales.at[scales[2 * index]]),
                           _mm256_set1_ps(kScales.at[scales[2 * index + 1]]), 0xF0);
  }
}

template <Encoding kEncoding>
void integer_products(const MatrixView& w, const int* features, const IntegerStep* steps, float* sums) {
  using Sums = int __attribute__((vector_size(32)));
  const __m256i doubled =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
  const __m256i low_nibbles = _mm256_set1_epi8(0x0F);
  const __m256i high_bytes = _mm256_set1_epi16(~0xFF);
  const std::byte* codes[4];
  const uint8_t* scales[4];
  for (int i = 0; i < 4; ++i) {
    codes[i] = w.codes_of(features[i]);
    scales[i] = w.scales_of(features[i]);
  }
  // Rows are too short for the processor to see that the next ones follow.
  const int64_t rows_ahead = w.stride < 1024 ? 16 : 4;
  const std::byte* next_codes = codes[0] + rows_ahead * w.stride;
  const uint8_t* next_scales = scales[0] + rows_ahead * w.scale_stride;
  __m256 totals[4]{};
  for (int index = 0; index < w.columns / IntegerStep::kValues; ++index) {
    const IntegerStep& step = steps[index];
    const auto times = [&](__m256i weights, int nibble) {
      return __builtin_bit_cast(Sums, _mm256_madd_epi16(weights, load<__m256i>(step.values[nibble])));
    };
    __builtin_prefetch(next_codes + 128 * index);
    __builtin_prefetch(next_codes + 128 * index + 64);
    __builtin_prefetch(next_scales + 4 * IntegerStep::kValues / block_of(kEncoding) * index);
    for (int i = 0; i < 4; ++i) {
      const auto bytes = load<__m256i>(codes[i] + 32 * index);
      const __m256i even = _mm256_shuffle_epi8(doubled, bytes & low_nibbles);
      const __m256i odd = _mm256_shuffle_epi8(doubled, _mm256_srli_epi16(bytes, 4) & low_nibbles);
      const Sums sum = times(_mm256_slli_epi16(even, 8), 0) + times(_mm256_slli_epi16(odd, 8), 1) +
                       times(even & high_bytes, 2) + times(odd & high_bytes, 3);
      totals[i] =
          _mm256_fmadd_ps(__builtin_convertvector(sum, __m256) * step_scales<kEncoding>(scales[i], index),
                          load<__m256>(step.scales), totals[i]);
    }
  }
  const __m256 halves =
      _mm256_hadd_ps(_mm256_hadd_ps(totals[0], totals[1]), _mm256_hadd_ps(totals[2], totals[3]));
  store(sums, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}
#endif

}  // namespace latens::cpu::LATENS_ISA
