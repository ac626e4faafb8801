// Quantizes (`encode`) and dequantizes (`decode`) one NVFP4 block: 16 E2M1 codes and an E4M3 scale. A value
// is code * scale * global scale.
#pragma once

#include "formats/run.h"
#include "formats/traits.h"

namespace latens::nvfp4 {

inline constexpr int kBlock = traits_of(Format::kNVFP4).block;
static_assert(kBlock == kRun && kBlock == traits_of(Format::kNVFP4).record.block);

// The even element of a pair sits in the low nibble.
using Codes = Pack<uint8_t, kBlock / 2>;

// How many scale bytes the search tries on each side of the nearest.
inline constexpr int kSearchBelow = 2;
inline constexpr int kSearchAbove = 6;

// E2M1 has no NaN, so a block that holds one says so in its scale.
LATENS_HD uint8_t nearest_scale(float largest, float global) {
  if (is_nan(largest)) return E4M3::kNaN;
  if (largest == 0.0F) return 0;
  const uint8_t scale = E4M3::encode(at_most(magnitude_of(largest / (E2M1::kMax * global)), E4M3::kMax));
  return scale > 0 ? scale : 1;
}

// `magnitudes` are in units of the global scale. There code * scale is exact, so two scales that give the
// same values tie exactly.
LATENS_HD float squared_error(const Run& magnitudes, float scale) {
  // A reciprocal can pick another code only where two are equally far.
  const float inverse = 1.0F / scale;
  Run errors;
  LATENS_LANES
  for (int i = 0; i < kBlock; ++i) {
    const float code = E2M1::round(at_most(magnitudes.at[i] * inverse, E2M1::kMax));
    const float error = magnitudes.at[i] - code * scale;
    errors.at[i] = rounded_product(error, error);
  }
  float quarters[4];  // one order of summing for host and device, and one that vectorizes
  for (int i = 0; i < 4; ++i) {
    quarters[i] = (errors.at[i] + errors.at[i + 8]) + (errors.at[i + 4] + errors.at[i + 12]);
  }
  return (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
}

LATENS_HD uint8_t choose_scale(const Run& values, float global, Method method) {
  const int nearest = nearest_scale(float_of(largest_bits(values)), global);
  if (method == Method::kNearest || nearest == 0 || nearest == E4M3::kNaN)
    return static_cast<uint8_t>(nearest);

  Run magnitudes = values / global;
  LATENS_LANES
  for (float& value : magnitudes.at) value = at_least(magnitude_of(value), 0.0F);
  int best = nearest;
  float least = kInfinity;
  for (int scale = nearest - kSearchBelow; scale <= nearest + kSearchAbove; ++scale) {
    if (scale < 1 || scale > E4M3::kMaxCode) continue;
    const float error = squared_error(magnitudes, E4M3::decode(static_cast<uint8_t>(scale)));
    if (error < least || (error == least && scale == nearest)) {
      best = scale;
      least = error;
    }
  }
  return static_cast<uint8_t>(best);
}

LATENS_HD Codes encode(const Run& values, uint8_t scale, float global) {
  const Run scaled = values / (E4M3::decode(scale) * global);
  uint32_t nibbles[kBlock];
  LATENS_LANES
  for (int i = 0; i < kBlock; ++i) nibbles[i] = E2M1::encode(scaled.at[i]);
  Codes codes;
  for (int i = 0; i < kBlock; i += 2)
    codes.at[i / 2] = static_cast<uint8_t>(nibbles[i] | nibbles[i + 1] << 4);
  return codes;
}

// code * scale, which BF16 and FP16 both hold exactly.
LATENS_HD Run decode(const Codes& codes, uint8_t scale) {
  Run values;
  LATENS_LANES
  for (int i = 0; i < kBlock; ++i) values.at[i] = E2M1::decode((codes.at[i / 2] >> (i % 2 * 4)) & 0xFU);
  return values * E4M3::decode(scale);
}

}  // namespace latens::nvfp4
