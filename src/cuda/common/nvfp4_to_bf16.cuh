// NVFP4 as BF16, exactly and with its channels in order, in one multiplication for each pair.
#pragma once

#include "cuda/common/pairs.cuh"

namespace latens::common {

// What the values lack, besides the global scale. With it, a block's factor would overflow.
inline constexpr float kBf16Nvfp4Unit = 256;

class Nvfp4Block {
 public:
  // `byte` is 0 or 1.
  __device__ Nvfp4Block(uint32_t scales, int byte)
      : factor_(
            ptx::permute(bits_of(__low2float(both(e4m3_pair(scales, 0), byte)) * (0x1p126F / kBf16Nvfp4Unit)),
                         0, 0x3232)) {}

  // With its sign at bit 15 and the rest at bits 8 to 6, a code is its BF16 value times 2^-126.
  [[nodiscard]] __device__ uint4 octet(uint32_t codes) const {
    constexpr uint32_t kLow = 0x0F0F0F0F;
    const auto pair = [&](int i) {
      const uint32_t nibbles = ptx::permute(codes & kLow, codes >> 4 & kLow, 0x8480 + 0x101 * i);
      const uint32_t moved = ptx::multiply_add(nibbles, 1 << 12 | 1 << 6, 0) & 0x81C081C0;
      const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(moved),
                                             reinterpret_cast<const __nv_bfloat162&>(factor_));
      return reinterpret_cast<const uint32_t&>(product);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

 private:
  uint32_t factor_;
};

}  // namespace latens::common
