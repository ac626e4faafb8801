// How the blocks of one launch hand each other activations, with neither barrier nor fence. Each element has
// a place of its own, which begins blank and is written once. A reader loads it until it is blank no more.
// Blank is all ones: a NaN that no writer stores.
#pragma once

#include <algorithm>

#include "cuda/common/pairs.cuh"
#include "cuda/ptx/load_store.cuh"

namespace latens::sm90::handoff {

inline constexpr uint32_t kBlank = ~0U;

__device__ __forceinline__ void post(std::byte* row, DType dtype, int index, float value) {
  if (dtype == DType::kFloat32) {
    ptx::store_relaxed(reinterpret_cast<uint32_t*>(row) + index, min(bits_of(value), kBlank - 1));
  } else {
    // Both turn any NaN into 0x7FFF.
    const uint32_t pair = dtype == DType::kBFloat16 ? common::pack<DType::kBFloat16>(value, 0)
                                                    : common::pack<DType::kFloat16>(value, 0);
    ptx::store_relaxed(reinterpret_cast<uint16_t*>(row) + index, static_cast<uint16_t>(pair));
  }
}

// Comes between a reader's tries, which would otherwise crowd L2.
__device__ __forceinline__ void pause() { __nanosleep(200); }

// Whether any of four floats is blank.
__device__ __forceinline__ bool lacks_float(const uint4& four) {
  return max(max(four.x, four.y), max(four.z, four.w)) == kBlank;
}

// Whether any of eight 16-bit values is.
__device__ __forceinline__ bool lacks_half(const uint4& octet) {
  const uint32_t most = __vmaxu2(__vmaxu2(octet.x, octet.y), __vmaxu2(octet.z, octet.w));
  return max(most >> 16, most & 0xFFFF) == 0xFFFF;
}

}  // namespace latens::sm90::handoff
