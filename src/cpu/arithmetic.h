// The ways to multiply, in float32 or in pairs of BF16, with their decoders of the cache's formats.
#pragma once

#include <type_traits>

#include "cpu/simd.h"
#include "formats/plane.h"

namespace latens::cpu::LATENS_ISA {

template <class T, int kSize>
struct alignas(64) Table {
  T at[kSize];
};

template <class T, int kSize, class Entry>
constexpr Table<T, kSize> tabulate(Entry entry) {
  Table<T, kSize> table{};
  for (int i = 0; i < kSize; ++i) table.at[i] = entry(i);
  return table;
}

inline constexpr auto kE4M3Values = tabulate<float, 256>([](uint8_t code) { return E4M3::decode(code); });
inline constexpr auto kE2M1Values = tabulate<float, 16>([](uint8_t code) { return E2M1::decode(code); });

// Serves every format and query type. Each decoder gives one vector.
struct FloatArithmetic {
  using Number = FP32;
  using Element = float;  // of queries and probabilities
  using Stored = float;   // of a tile's rows, which are in kFormat
  static constexpr Format kFormat = Format::kFP32;
  static constexpr int kDepth = 1;  // elements in a lane

  LATENS_HD static Floats dot(Floats a, Floats b, Floats sum) { return multiply_add(a, b, sum); }

  // 2 * kLanes columns of kDepth rows. Column `c` of them lands at `position(c)`.
  LATENS_HD static void load_columns(const Stored* const* rows, int column, Floats* to) {
    to[0] = load(rows[0] + column);
    to[1] = load(rows[0] + column + kLanes);
  }

  LATENS_HD static int position(int column) { return column; }

  // Stores `values` as elements, and returns what they became.
  LATENS_HD static Floats round(Floats values, Element* to) {
    store(to, values);
    return values;
  }

  LATENS_HD static bool scales_exactly(float /*scale*/) { return true; }
  LATENS_HD static Floats scaled(Floats values, float scale) { return values * scale; }

  LATENS_HD static Floats bf16(const std::byte* from) {
#if defined(__AVX512F__)
    return as_floats(as_words(_mm512_castsi512_ps(_mm512_cvtepu16_epi32(load<__m256i>(from)))) << 16);
#elif defined(__AVX2__)
    return as_floats(as_words(_mm256_castsi256_ps(_mm256_cvtepu16_epi32(load<__m128i>(from)))) << 16);
#else
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
    return as_floats(__builtin_convertvector(load<Halves>(from), Words) << 16);
#endif
  }

  LATENS_HD static Floats fp16(const std::byte* from) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(from));
#else
    Floats values;
    for (int i = 0; i < kLanes; ++i) values[i] = FP16::decode(load<uint16_t>(from + sizeof(uint16_t) * i));
    return values;
#endif
  }

  LATENS_HD static Floats e4m3(const std::byte* from) {
#ifdef __AVX2__
    // Moved into an FP16's bits, a code is its value / 256, subnormals included.
    using Codes = std::int16_t __attribute__((vector_size(2 * kLanes)));
#ifdef __AVX512F__
    const auto codes = __builtin_bit_cast(Codes, _mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
    const auto codes = __builtin_bit_cast(Codes, _mm_cvtepi8_epi16(_mm_loadu_si64(from)));
#endif
    const Codes halves = ((codes << 7) & ~0x4000) | ((codes & 0x7F) == E4M3::kNaN);
    return fp16(reinterpret_cast<const std::byte*>(&halves)) * 256.0F;
#else
    Floats values;
    for (int i = 0; i < kLanes; ++i) values[i] = kE4M3Values.at[static_cast<uint8_t>(from[i])];
    return values;
#endif
  }

  // `scale(i)` gives the scale byte of the vector's block i.
  template <class Scale>
  LATENS_HD static Floats nvfp4(const std::byte* from, Scale scale) {
#if defined(__AVX512F__)
    const Words halves = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
    const Words shifts = {0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
    const Words codes = (halves == 0 ? Words{} + load<uint32_t>(from) : load<uint32_t>(from + 4)) >> shifts;
    const Floats values = _mm512_permutexvar_ps(__builtin_bit_cast(__m512i, codes), load(kE2M1Values.at));
#elif defined(__AVX2__)
    const Words codes = load<uint32_t>(from) >> Words{0, 4, 8, 12, 16, 20, 24, 28};
    const Floats magnitudes =
        _mm256_permutevar8x32_ps(load(kE2M1Values.at), __builtin_bit_cast(__m256i, codes));
    const Floats values = as_floats(as_words(magnitudes) | (codes >> 3 << 31));
#else
    Floats values;
    for (int i = 0; i < kLanes; ++i)
      values[i] = kE2M1Values.at[(load<uint8_t>(from + i / 2) >> (i % 2 * 4)) & 0xF];
#endif
    return values * kE4M3Values.at[scale(0)];
  }
};

// Widens BF16 rows in registers, the even columns apart from the odd. For a few queries that beats staging.
struct WideningArithmetic : FloatArithmetic {
  using Stored = uint16_t;
  static constexpr Format kFormat = Format::kBF16;

  LATENS_HD static Floats widen(Floats pairs, int parity) {
    return as_floats(parity == 0 ? as_words(pairs) << 16 : as_words(pairs) & 0xFFFF0000U);
  }

  LATENS_HD static void load_columns(const Stored* const* rows, int column, Floats* to) {
    const Floats pairs = load_once(rows[0] + column);
    for (int parity = 0; parity < 2; ++parity) to[parity] = widen(pairs, parity);
  }

  LATENS_HD static int position(int column) {
    return column / (2 * kLanes) * 2 * kLanes + column % 2 * kLanes + column / 2 % kLanes;
  }
};

template <class Arithmetic>
inline constexpr bool kWidens = std::is_same_v<Arithmetic, WideningArithmetic>;

#ifdef __AVX512BF16__
// Twice as fast, where the queries are BF16 and BF16 holds the cache's values exactly.
struct PairArithmetic {
  using Number = BF16;
  using Element = uint16_t;
  using Stored = uint16_t;
  using Pairs = uint16_t __attribute__((vector_size(64)));
  static constexpr Format kFormat = Format::kBF16;
  static constexpr int kDepth = 2;

  static constexpr auto kE4M3Bits =
      tabulate<uint16_t, 128>([](uint8_t code) { return BF16::encode(E4M3::decode(code)); });
  // For each scale byte, the 16 values of a block.
  static constexpr auto kNVFP4Bits = tabulate<uint16_t, 256 * 16>([](int i) {
    const auto scale = static_cast<uint8_t>(i / 16);
    return BF16::encode(scale % 128 == E4M3::kNaN ? E4M3::decode(scale)
                                                  : E2M1::decode(i % 16) * E4M3::decode(scale));
  });

  template <class Vector>
  LATENS_HD static __m512i raw(Vector x) {
    return __builtin_bit_cast(__m512i, x);
  }

  LATENS_HD static Floats dot(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
  }

  LATENS_HD static void load_columns(const Stored* const* rows, int column, Floats* to) {
    const auto even = load<__m512i>(rows[0] + column);
    const auto odd = load<__m512i>(rows[1] + column);
    to[0] = _mm512_castsi512_ps(_mm512_unpacklo_epi16(even, odd));
    to[1] = _mm512_castsi512_ps(_mm512_unpackhi_epi16(even, odd));
  }

  // Unpacking works within 128-bit lanes.
  LATENS_HD static int position(int column) {
    return (column & ~0x1C) | (column & 4) << 2 | (column & 0x18) >> 1;
  }

  LATENS_HD static Floats round(Floats values, Element* to) {
    const __m256bh rounded = _mm512_cvtneps_pbh(values);
    store(to, rounded);
    return FloatArithmetic::bf16(reinterpret_cast<const std::byte*>(&rounded));
  }

  LATENS_HD static bool scales_exactly(float scale) {
    return (bits_of(scale) & 0x7FFFFFU) == 0 && scale >= power_of_two(-100);
  }

  LATENS_HD static Floats scaled(Floats pairs, float scale) {
    const Words even = as_words(as_floats(as_words(pairs) << 16) * scale);
    const Words odd = as_words(as_floats(as_words(pairs) & 0xFFFF0000U) * scale);
    return as_floats(even >> 16 | odd);
  }

  LATENS_HD static Floats bf16(const std::byte* from) { return load(from); }

  LATENS_HD static Floats e4m3(const std::byte* from) {
    const __m512i codes = _mm512_cvtepi8_epi16(load<__m256i>(from));
    const auto look_up = [&](const uint16_t* table) {
      return _mm512_permutex2var_epi16(load<__m512i>(table), codes, load<__m512i>(table + 32));
    };
    const __m512i magnitudes = _mm512_mask_blend_epi16(_mm512_test_epi16_mask(codes, _mm512_set1_epi16(64)),
                                                       look_up(kE4M3Bits.at), look_up(kE4M3Bits.at + 64));
    return _mm512_castsi512_ps(magnitudes | (codes & raw(Pairs{} + 0x8000)));
  }

  template <class Scale>
  LATENS_HD static Floats nvfp4(const std::byte* from, Scale scale) {
    const auto values = [&](int block) { return load<__m256i>(&kNVFP4Bits.at[16 * scale(block)]); };
    const __m512i table = _mm512_inserti64x4(_mm512_castsi256_si512(values(0)), values(1), 1);
    const auto bytes = __builtin_bit_cast(Words, _mm512_cvtepu8_epi32(load<__m128i>(from)));
    const Words second_block = Words{0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1} * 0x100010U;
    const Words indices = ((bytes | bytes << 12) & 0xF000FU) | second_block;
    return _mm512_castsi512_ps(_mm512_permutexvar_epi16(raw(indices), table));
  }
};
#endif

}  // namespace latens::cpu::LATENS_ISA
