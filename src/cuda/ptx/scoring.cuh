// What the scoring kernels add to warp.cuh. Every supported GPU has these.
#pragma once

#include "core/common.h"

namespace latens::ptx {

// Unlike fmaxf, it is NaN if either is.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// 16 aligned bytes that this block reads once, and whose neighbours in the cache line it soon wants.
__device__ __forceinline__ void load_once(uint32_t (&to)[4], const void* from) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}

}  // namespace latens::ptx
