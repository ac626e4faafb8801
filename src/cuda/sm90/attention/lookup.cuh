// NVFP4 codes become E4M3 by lookup: a block's scale picks a table of its magnitudes, and prmt finds the
// codes there. The idea is that of FlashInfer's and Humming's GEMMs.
#pragma once

#include "cuda/common/pairs.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace latens::sm90 {

// NVFP4 values are multiplied in this unit, as a block scale times 6 must fit E4M3.
constexpr float e4m3_unit(Format format) { return format == Format::kNVFP4 ? 8 : 1; }

// For each byte of block scale, the magnitudes of its eight codes.
template <Format kFormat>
struct Tables {
  uint2 by_scale[kFormat == Format::kNVFP4 ? 256 : 1];

  // The whole block calls it.
  __device__ void fill() {
    if (kFormat != Format::kNVFP4 || threadIdx.x >= 256) return;
    const float unit = __low2float(common::e4m3_pair(threadIdx.x, 0)) / e4m3_unit(kFormat);
    by_scale[threadIdx.x] = {ptx::fp32_to_e4m3({0 * unit, 0.5F * unit, unit, 1.5F * unit}),
                             ptx::fp32_to_e4m3({2 * unit, 3 * unit, 4 * unit, 6 * unit})};
  }

  // A dot product picks the byte, on a pipe that the lookups leave idle.
  [[nodiscard]] __device__ uint2 of(uint32_t scales, int byte) const {
    const uint32_t offset = __dp4a(scales, uint32_t{sizeof(uint2)} << 8 * byte, 0U);
    return *reinterpret_cast<const uint2*>(reinterpret_cast<const std::byte*>(by_scale) + offset);
  }
};

// FP16 ones. Not constexpr: ptxas would turn a multiplication by them into a prmt, and the lookups already
// fill that pipe.
static __constant__ uint32_t two_ones = 0x3C003C00;

// The upper four magnitudes in both halves. As FP16 they are never NaN.
__device__ __forceinline__ uint32_t upper_half(uint32_t magnitudes) {
  const __half2 moved = __hmul2(__high2half2(reinterpret_cast<const __half2&>(magnitudes)),
                                reinterpret_cast<const __half2&>(two_ones));
  return reinterpret_cast<const uint32_t&>(moved);
}

// Eight codes in nine instructions.
__device__ __forceinline__ uint2 look_up(uint32_t codes, uint2 table) {
  constexpr uint32_t kSigns = 0x80808080;
  const uint32_t magnitudes = codes & 0x77777777;
  const uint32_t even_signs = codes << 4;
  return {ptx::permute(table.x, table.y, magnitudes) ^ (ptx::permute(even_signs, codes, 0x5140) & kSigns),
          ptx::permute(table.x, table.y, upper_half(magnitudes)) ^
              (ptx::permute(even_signs, codes, 0x7362) & kSigns)};
}

// An 8-bit wgmma cannot transpose, so 64 channels of a warp's 16 keys go to 64 rows of V^T, from the one of
// this lane at `address`. A thread has 16 channels of two keys, as wgmma's A operand holds them. Channel
// 16 a + 2 b + c comes to lie at 8 b + 2 a + c.
__device__ __forceinline__ void store_transposed(uint32_t address, const uint32_t (&halves)[2][4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto& words = halves[half];
    ptx::store_matrices_transposed(
        address + 512 * half,
        {ptx::permute(words[0], words[1], 0x5140), ptx::permute(words[0], words[1], 0x7362),
         ptx::permute(words[2], words[3], 0x5140), ptx::permute(words[2], words[3], 0x7362)});
  }
}

}  // namespace latens::sm90
