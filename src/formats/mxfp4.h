// One MXFP4 block: 32 E2M1 codes and an E8M0 scale, which is a power of two.
#pragma once

#include "formats/nvfp4.h"

namespace latens::mxfp4 {

inline constexpr int kBlock = 2 * kRun;
static_assert(kBlock == traits_of(Format::kMXFP4).block);
inline constexpr uint8_t kNaNScale = 0xFF;
// NVFP4's codec serves each half of a block, given this scale byte.
inline constexpr uint8_t kUnitScale = E4M3::encode(1.0F);

LATENS_HD constexpr float decode_scale(uint8_t scale) {
  if (scale == kNaNScale) return float_of(0x7FC00000U);
  return scale == 0 ? 0x1p-127F : float_of(uint32_t{scale} << 23);
}

// Of an index key, by DeepSeek's rule: the least power of two from 2^-126 at which nothing passes 6.
LATENS_HD uint8_t key_scale(float largest) {
  if (is_nan(largest)) return kNaNScale;
  // 6 is 1.5 * 2^2, and the addition carries into the exponent from any mantissa above 1.5.
  return static_cast<uint8_t>(larger(static_cast<int>((bits_of(largest) + 0x3FFFFFU) >> 23) - 2, 1));
}

// Of weights.
LATENS_HD uint8_t choose_scale(const Run& first, const Run& second, Method method) {
  constexpr int kLargest = 252;  // above it, a code can pass float32's range
  const float largest = float_of(larger(largest_bits(first), largest_bits(second)));
  if (is_nan(largest)) return kNaNScale;
  // The OCP's rule: the largest magnitude lands from 4 up to 8.
  const int nearest = larger(static_cast<int>(bits_of(largest) >> 23) - 2, 0);
  if (method == Method::kNearest || nearest >= kLargest) return static_cast<uint8_t>(nearest);

  const float unit = decode_scale(static_cast<uint8_t>(nearest));
  Run halves[2] = {first / unit, second / unit};
  for (Run& half : halves) {
    LATENS_LANES
    for (float& value : half.at) value = magnitude_of(value);
  }
  int best = nearest;
  float least = kInfinity;
  for (int step = nearest > 0 ? -1 : 0; step <= 1; ++step) {
    const float scale = power_of_two(step);
    const float error = nvfp4::squared_error(halves[0], scale) + nvfp4::squared_error(halves[1], scale);
    if (error < least || (error == least && step == 0)) {
      best = nearest + step;
      least = error;
    }
  }
  return static_cast<uint8_t>(best);
}

}  // namespace latens::mxfp4
