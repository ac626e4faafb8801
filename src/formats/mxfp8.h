// The scales of E4M3 blocks with an E8M0 exponent, as DeepSeek-V4's entries have them.
#pragma once

#include "formats/fp8_block.h"
#include "formats/mxfp4.h"

namespace latens::mxfp8 {

using mxfp4::decode_scale;

// The least power of two that brings the block's largest magnitude within E4M3.
LATENS_HD float choose_scale(float largest) {
  return fp8_block::raised_to_power(fp8_block::key_scale(largest));
}

LATENS_HD uint8_t encode_scale(float power) { return static_cast<uint8_t>(bits_of(power) >> 23); }

}  // namespace latens::mxfp8
