// Dequantizes a thread's chunk of NVFP4, MXFP4 or FP8 weights, in registers, into the pairs that tensor cores
// take as operand A.
#pragma once

#include <algorithm>

#include "cuda/common/pairs.cuh"
#include "cuda/ptx/load_store.cuh"
#include "problems/gemm/tiled_gemm.h"

namespace latens::common {

// Pair `index` of an octet holds values index and index + 4 in a 4-bit format, as they come out of a word.
// Otherwise it holds neighbours. This puts an octet of x in the same order.
__device__ __forceinline__ uint32_t matching_pair(Encoding w, const uint32_t (&octet)[4], int index) {
  if (!is_4_bit(w)) return octet[index];
  return __byte_perm(octet[index / 2], octet[index / 2 + 2], index % 2 == 0 ? 0x5410 : 0x7632);
}

// Every value is exact. A small float's bits, moved to the low end of a wider one's exponent, are its value
// times a power of two, subnormals included.
template <Encoding kEncoding_, DType kType_>
struct WeightDequantizer {
  static constexpr Encoding kEncoding = kEncoding_;
  static constexpr DType kType = kType_;
  static constexpr bool kBF16 = kType == DType::kBFloat16;
  static constexpr int kOctets = step_values(kEncoding) / 32;     // in a chunk
  static constexpr int kScaleBytes = step_scales(kEncoding) / 4;  // of a chunk

  // What `pair` leaves out.
  static constexpr float kFactor = kEncoding == Encoding::kNVFP4           ? (kBF16 ? 0x1p8F : 0x1p14F)
                                   : kEncoding == Encoding::kFP8 && !kBF16 ? 0x1p8F
                                                                           : 1.0F;

  __device__ static uint32_t load_scales(const uint8_t* from) {
    if constexpr (kScaleBytes == 2) return *reinterpret_cast<const uint16_t*>(from);
    return kScaleBytes == 1 ? *from : 0;
  }

  // From a chunk's scale bytes, the factors of its two halves.
  __device__ static uint32_t factors(uint32_t scales) {
    if constexpr (kEncoding == Encoding::kNVFP4) return times_power<kBF16 ? 118 : 8>(e4m3(scales, 0));
    return max(scales << 7, 0x40U) * 0x10001U;  // E8M0's least value is a subnormal BF16
  }

  __device__ static uint32_t pair(const uint32_t (&chunk)[4], uint32_t factors, int octet, int index) {
    if constexpr (!is_quantized(kEncoding)) {
      return chunk[index];
    } else if constexpr (kEncoding == Encoding::kFP8) {
      return e4m3(chunk[2 * octet + index / 2], index % 2);
    } else if constexpr (!kBF16) {
      return dequantize<Format::kNVFP4>(chunk[octet], index,
                                        both(reinterpret_cast<const __half2&>(factors), octet / 2));
    } else {
      // Each byte's two signs go 9 bits above their magnitudes, as far as they are apart in BF16.
      const uint32_t word = chunk[octet];
      const uint32_t spread = index < 2 ? ptx::select_bits<0x00FF00FF>(word, word << 6)
                                        : ptx::select_bits<0xFE00FE00>(word, word >> 6);
      constexpr int kShifts[] = {6, 2, 4, 0};
      const uint32_t tiny = spread << kShifts[index] & 0x81C081C0;  // the values times 2^-126
      const auto& halves = reinterpret_cast<const __nv_bfloat162&>(factors);
      return bf16_times(kEncoding == Encoding::kMXFP4 ? times_power<126>(tiny) : tiny,
                        octet < 2 ? __low2bfloat162(halves) : __high2bfloat162(halves));
    }
  }

  // Operand A for 16 columns, from the chunks and factors of a thread's two rows.
  __device__ static void slice(uint32_t (&pairs)[4], const uint32_t (*chunks)[4], const uint32_t* factors,
                               int index) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = pair(chunks[i % 2], factors[i % 2], index / 2, index % 2 * 2 + i / 2);
  }

 private:
  __device__ static uint32_t bf16_times(uint32_t pair, const __nv_bfloat162& factor) {
    const __nv_bfloat162 scaled = __hmul2_rn(reinterpret_cast<const __nv_bfloat162&>(pair), factor);
    return reinterpret_cast<const uint32_t&>(scaled);
  }

  template <int kExponent>
  __device__ static uint32_t times_power(uint32_t pair) {
    const uint32_t power = (kBF16 ? (kExponent + 127) << 7 : (kExponent + 15) << 10) * 0x10001U;
    if constexpr (kBF16) return bf16_times(pair, reinterpret_cast<const __nv_bfloat162&>(power));
    return times(pair, reinterpret_cast<const __half2&>(power));
  }

  // Two E4M3 bytes: their values in BF16, or those over 256 in FP16.
  __device__ static uint32_t e4m3(uint32_t word, int half) {
    const uint32_t extended = ptx::extend_bytes(word, half);
    if constexpr (kBF16) return times_power<120>(extended << 4 & 0x87F087F0);
    return extended << 7 & 0xBF80BF80;
  }
};

// Calls `visit` with the GEMM's WeightDequantizer.
template <class Visit>
auto with_dequantizer(const Gemm& gemm, Visit visit) {
  using enum Encoding;
  constexpr DType kBFloat = DType::kBFloat16;
  constexpr DType kHalf = DType::kFloat16;
  const bool half = operand_type(gemm) == kHalf;
  switch (gemm.w.encoding) {
    case kNVFP4:
      return half ? visit(WeightDequantizer<kNVFP4, kHalf>{}) : visit(WeightDequantizer<kNVFP4, kBFloat>{});
    case kMXFP4:
      return visit(WeightDequantizer<kMXFP4, kBFloat>{});
    case kFP8:
      return half ? visit(WeightDequantizer<kFP8, kHalf>{}) : visit(WeightDequantizer<kFP8, kBFloat>{});
    default:
      return half ? visit(WeightDequantizer<kFP16, kHalf>{}) : visit(WeightDequantizer<kBF16, kBFloat>{});
  }
}

// Asks L2 for up to `steps` steps of a feature, from step `first`.
template <Encoding kEncoding>
__device__ __forceinline__ void prefetch_feature(const MatrixView& w, int feature, int first, int steps) {
  constexpr int kMostSteps = 64;
  const int values =
      min(min(steps, kMostSteps) * step_values(kEncoding), w.columns - first * step_values(kEncoding));
  ptx::tma_prefetch_1d(w.codes_of(feature) + int64_t{first} * kStepBytes,
                       values / 8 * bits_per_code(kEncoding));
  if constexpr (is_4_bit(kEncoding)) {
    ptx::tma_prefetch_1d(w.scales_of(feature) + first * step_scales(kEncoding), values / block_of(kEncoding));
  }
}

}  // namespace latens::common
