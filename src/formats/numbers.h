// Each number format, as its bits and two conversions. Host and device round alike: to nearest even.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "core/common.h"

namespace latens {

LATENS_HD constexpr uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
LATENS_HD constexpr float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }
LATENS_HD constexpr float magnitude_of(float x) { return float_of(bits_of(x) & 0x7FFFFFFFU); }
LATENS_HD constexpr bool is_nan(float x) { return (bits_of(x) & 0x7FFFFFFFU) > 0x7F800000U; }
LATENS_HD constexpr float power_of_two(int exponent) {
  return float_of(static_cast<uint32_t>(exponent + 127) << 23);
}

// Both give `bound` where x is NaN.
LATENS_HD constexpr float at_most(float x, float bound) { return x < bound ? x : bound; }
LATENS_HD constexpr float at_least(float x, float bound) { return x > bound ? x : bound; }

// A product that is never fused with a later sum, so that host and device choose the same bytes. Host code
// that encodes must be built with -ffp-contract=off.
LATENS_HD float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// The finite, unsigned part of a small float. It has no branches, so that loops over it vectorize.
template <int kMantissaBits, int kBias>
struct Magnitude {
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (127U - kBias) << kMantissaBits;
  static constexpr int kSubnormalExponent = 1 - kBias - kMantissaBits;

  LATENS_HD static constexpr uint32_t encode(float x) {
    // Floats near this one are a subnormal's step apart, so adding it does the rounding.
    const float rounder = power_of_two(kSubnormalExponent + 23);
    const uint32_t subnormal = bits_of(x + rounder) - bits_of(rounder);
    const uint32_t odd = (bits_of(x) >> kDropped) & 1U;
    const uint32_t normal = ((bits_of(x) + (1U << (kDropped - 1)) - 1 + odd) >> kDropped) - kRebias;
    return bits_of(x) < bits_of(power_of_two(1 - kBias)) ? subnormal : normal;
  }

  LATENS_HD static constexpr float decode(uint32_t code) {
    const float subnormal = static_cast<float>(static_cast<int>(code)) * power_of_two(kSubnormalExponent);
    return code < (1U << kMantissaBits) ? subnormal : float_of((code + kRebias) << kDropped);
  }
};

struct FP32 {
  using Bits = float;
  LATENS_HD static float encode(float x) { return x; }
  LATENS_HD static float decode(float x) { return x; }
};

struct BF16 {
  using Bits = uint16_t;

  LATENS_HD static constexpr Bits encode(float x) {
    const uint32_t rounded = bits_of(x) + 0x7FFFU + ((bits_of(x) >> 16) & 1U);
    return static_cast<Bits>(is_nan(x) ? 0x7FFFU : rounded >> 16);
  }

  LATENS_HD static constexpr float decode(Bits code) { return float_of(uint32_t{code} << 16); }
};

struct FP16 {
  using Bits = uint16_t;

  LATENS_HD static Bits encode(float x) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(x));
#else
    // 65,536 comes out as infinity's code.
    const uint32_t code = Magnitude<10, 15>::encode(at_most(magnitude_of(x), 65536.0F));
    return static_cast<Bits>(is_nan(x) ? 0x7FFFU : code | (bits_of(x) >> 31 << 15));
#endif
  }

  LATENS_HD static float decode(Bits code) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(code));
#else
    const uint32_t low = code & 0x7FFFU;
    const uint32_t value = low < 0x7C00U ? bits_of(Magnitude<10, 15>::decode(low)) : 0x7F800000U | low << 13;
    return float_of(value | (uint32_t{code} >> 15 << 31));
#endif
  }
};

// It has no infinity, and saturates.
struct E4M3 {
  using Bits = uint8_t;
  static constexpr float kMax = 448.0F;
  static constexpr Bits kMaxCode = 0x7E;
  static constexpr Bits kNaN = 0x7F;

  LATENS_HD static constexpr Bits encode(float x) {
    const uint32_t code = Magnitude<3, 7>::encode(at_most(magnitude_of(x), kMax));
    return static_cast<Bits>(is_nan(x) ? kNaN : code | (bits_of(x) >> 31 << 7));
  }

  LATENS_HD static constexpr float decode(Bits code) {
    const uint32_t low = code & 0x7FU;
    const uint32_t value = low == kNaN ? 0x7FC00000U : bits_of(Magnitude<3, 7>::decode(low));
    return float_of(value | (uint32_t{code} >> 7 << 31));
  }
};

// A nibble. It saturates, and NaN becomes 0.
struct E2M1 {
  static constexpr float kMax = 6.0F;

  LATENS_HD static constexpr uint32_t encode(float x) {
    const uint32_t code = Magnitude<1, 1>::encode(at_most(magnitude_of(x), kMax));
    return is_nan(x) ? 0 : code | (bits_of(x) >> 31 << 3);
  }

  LATENS_HD static constexpr float decode(uint32_t code) {
    return float_of(bits_of(Magnitude<1, 1>::decode(code & 7U)) | (code >> 3 << 31));
  }

  // decode(encode(x)) for x from 0 to kMax, in fewer steps.
  LATENS_HD static constexpr float round(float x) {
    // Floats near this one are a code's step apart, and its last bit is 0 wherever x is a tie.
    const float rounder = at_least(x, 1.5F) * power_of_two(22);
    return rounder - (rounder - x);
  }
};

}  // namespace latens
