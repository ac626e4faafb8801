// Two 16-bit floats in a register, the tensor cores' unit, and cache codes dequantized into them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "cuda/ptx/arithmetic.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "formats/cache_view.h"
#include "formats/numbers.h"

namespace latens::common {

template <DType kType>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (kType == DType::kBFloat16) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): the conversion fills both
    return pair.x | uint32_t{pair.y} << 16;
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <DType kType>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (kType == DType::kBFloat16)
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  return __half22float2(reinterpret_cast<const __half2&>(pair));
}

__device__ __forceinline__ uint32_t times(uint32_t pair, const __half2& factor) {
  const __half2 product = __hmul2_rn(reinterpret_cast<const __half2&>(pair), factor);
  return reinterpret_cast<const uint32_t&>(product);
}

__device__ __forceinline__ uint32_t plus(uint32_t pair, uint32_t other) {
  const __half2 sum =
      __hadd2(reinterpret_cast<const __half2&>(pair), reinterpret_cast<const __half2&>(other));
  return reinterpret_cast<const uint32_t&>(sum);
}

__device__ __forceinline__ __half2 e4m3_pair(uint32_t word, int half) {
  const uint32_t pair = ptx::e4m3_to_fp16(word, half);
  return reinterpret_cast<const __half2&>(pair);
}

__device__ __forceinline__ __half2 both(const __half2& pair, int half) {
  return half == 0 ? __low2half2(pair) : __high2half2(pair);
}

// The formats that `dequantize` has, and so the most that a tuned kernel can take.
using PairFormats = Formats<Format::kBF16, Format::kFP16, Format::kFP8, Format::kFP8Block, Format::kNVFP4>;
// Those of them that have per-head values.
using HeadFormats = Formats<Format::kBF16, Format::kFP16, Format::kFP8, Format::kNVFP4>;

// Quantized values, with their block scales, are exact in FP16 and cheapest to dequantize there. MXFP4's need
// BF16's range.
constexpr DType operand_type(Format format) {
  return format == Format::kBF16 || format == Format::kMXFP4 ? DType::kBFloat16 : DType::kFloat16;
}

constexpr int pairs_per_word(Format format) { return 16 / traits_of(format).bits; }

// What `dequantize` leaves out, besides the global scale.
constexpr float dequantize_factor(Format format) { return format == Format::kNVFP4 ? 0x1p14F : 1.0F; }

// Not constexpr: ptxas would turn multiplications by them into shifts, and the masks already fill that pipe.
static __constant__ uint32_t nibble_shifts[] = {1 << 9, 1 << 5, 1 << 1};

// Dequantizes pair `index` of a word of NVFP4 or FP8 codes, with its block scale. In NVFP4 it holds nibbles
// index and index + 4.
template <Format kFormat>
__device__ __forceinline__ uint32_t dequantize(uint32_t word, int index, const __half2& scale) {
  static_assert(PairFormats::has(kFormat));
  if constexpr (is_16_bit(kFormat)) {
    return word;
  } else if constexpr (kFormat == Format::kNVFP4) {
    // With its sign at bit 15 and the rest at bits 11 to 9, a code is its FP16 value times 2^-14. The shift
    // leaves the sign at bit 12, and the addition, which shares its instruction, carries it up to 15.
    const uint32_t even = word & 0x0F0F0F0F;
    const uint32_t nibbles = index % 2 == 0 ? even : ptx::multiply_add(even, ~0U, word);
    constexpr uint32_t kCarry = 0x70007000;
    const uint32_t moved =
        index == 3 ? (nibbles >> 3) + kCarry : ptx::multiply_add(nibbles, nibble_shifts[index], kCarry);
    return times(moved & 0x8E008E00, scale);
  } else {
    const uint32_t pair = ptx::e4m3_to_fp16(word, index);
    return kFormat == Format::kFP8Block ? times(pair, scale) : pair;
  }
}

// Float32 block scales can overflow FP16. So a token's are divided by the power of two below the largest,
// and the softmax puts it back.
__device__ __forceinline__ int token_exponent(float4 scales) {
  const float largest =
      fmaxf(fmaxf(fabsf(scales.x), fabsf(scales.y)), fmaxf(fabsf(scales.z), fabsf(scales.w)));
  return std::clamp((__float_as_int(largest) >> 23) - 127, -64, 126);
}

}  // namespace latens::common
