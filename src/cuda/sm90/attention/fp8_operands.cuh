// What the kernels with FP8 products do alike before their mainloops: they scale a query to E4M3's range, and
// read a request's first token, which with its residual is too exact for E4M3.
#pragma once

#include "cuda/sm90/attention/lookup.cuh"
#include "problems/attention/problem.h"

namespace latens::sm90 {

// The power of two that brings a row's largest magnitude above 224. So E4M3 queries stay exact.
__device__ __forceinline__ int e4m3_headroom(uint32_t largest_bits) {
  return smaller(135 - static_cast<int>((largest_bits + 0x1FFFFF) >> 23), 120);
}

// Whether the item holds a first key with a residual. It is then kept out of the mainloop.
__device__ __forceinline__ bool refines_first_key(const Problem& problem, const Item& item) {
  return problem.residuals && item.key_begin == 0 && item.key_end > 0 && problem.first_used_key(item) <= 0;
}

// In the units that the tensor cores have for the other keys. `scale_byte` is that of the four's block.
template <Format kFormat>
__device__ __forceinline__ float4 decode_four(const Plane& plane, int page, int head, int first,
                                              int scale_byte) {
  const auto* codes =
      reinterpret_cast<const uint8_t*>(plane.codes.at(page, 0, head)) + code_bytes(kFormat, first);
  if constexpr (kFormat == Format::kFP8) {
    const float2 low = __half22float2(common::e4m3_pair(codes[0] | codes[1] << 8, 0));
    const float2 high = __half22float2(common::e4m3_pair(codes[2] | codes[3] << 8, 0));
    return {low.x, low.y, high.x, high.y};
  } else {
    const __half2 scale = common::both(
        common::e4m3_pair(static_cast<uint8_t>(plane.scales.at(page, 0, head)[scale_byte]), 0), 0);
    const uint32_t word = codes[0] | codes[1] << 16;
    const float2 even = common::unpack<DType::kFloat16>(common::dequantize<kFormat>(word, 0, scale));
    const float2 odd = common::unpack<DType::kFloat16>(common::dequantize<kFormat>(word, 1, scale));
    constexpr float kFactor = common::dequantize_factor(kFormat) / e4m3_unit(kFormat);
    return {even.x * kFactor, odd.x * kFactor, even.y * kFactor, odd.y * kFactor};
  }
}

// Four channels of a page's first token, with their residuals. A record has kQuarter scales in each quarter.
template <Format kFormat, int kQuarter = 0>
__device__ __forceinline__ float4 refined_four(const Problem& problem, bool second, int page, int head,
                                               int first) {
  const auto block = static_cast<int>(static_cast<unsigned>(first) / nvfp4::kBlock);
  const int byte = kQuarter > 0 ? block % 4 * kQuarter + block / 4 : block;
  const float4 held =
      decode_four<kFormat>(second ? problem.cache.b : problem.cache.a, page, head, first, byte);
  const float4 rest =
      decode_four<kFormat>(second ? problem.residuals.b : problem.residuals.a, page, head, first, byte);
  return {held.x + rest.x, held.y + rest.y, held.z + rest.z, held.w + rest.w};
}

__device__ __forceinline__ float dot(const float (&values)[4], float4 others, float sum) {
  return fmaf(values[0], others.x,
              fmaf(values[1], others.y, fmaf(values[2], others.z, fmaf(values[3], others.w, sum))));
}

// Calls visit(unpack), where unpack(bits, i) gives pair i of four query values.
template <class Visit>
__device__ __forceinline__ void with_query_type(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) {
    visit([](uint2 bits, int i) { return common::unpack<DType::kBFloat16>(i == 0 ? bits.x : bits.y); });
  } else if (dtype == DType::kFloat16) {
    visit([](uint2 bits, int i) { return common::unpack<DType::kFloat16>(i == 0 ? bits.x : bits.y); });
  } else {
    visit([](uint2 bits, int i) { return __half22float2(common::e4m3_pair(bits.x, i)); });
  }
}

}  // namespace latens::sm90
