// The float32 scales of fp8_block, each chosen from its block's largest magnitude.
#pragma once

#include "formats/numbers.h"
#include "formats/traits.h"

namespace latens::fp8_block {

inline constexpr int kMlaBlock = traits_of(Format::kFP8Block).record.block;
inline constexpr float kFloor = 1e-4F;
inline constexpr float kLargestFloat = 0x1.fffffep127F;

LATENS_HD float raised_to_power(float scale) { return float_of((bits_of(scale) + 0x7FFFFFU) & 0x7F800000U); }

// A power of two, because FlashMLA's Blackwell reader keeps only the exponent.
LATENS_HD float mla_scale(float largest) {
  return raised_to_power(at_least(at_most(largest, kLargestFloat) / E4M3::kMax, kFloor));
}

// As in DeepSeek-V3.2's index cache, where a block is a whole key.
LATENS_HD float key_scale(float largest) {
  return at_least(at_most(largest, kLargestFloat), kFloor) / E4M3::kMax;
}

}  // namespace latens::fp8_block
