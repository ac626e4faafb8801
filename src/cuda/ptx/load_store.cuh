// ld, st and prefetches, with cache hints or a memory order. Every supported GPU takes these.
#pragma once

#include "core/common.h"

namespace latens::ptx {

// 16 aligned bytes that this block reads once, and whose neighbours in the cache line it soon wants.
__device__ __forceinline__ void load_once(uint32_t (&to)[4], const void* from) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}

// 16 bytes that no other thread of the SM wants, or zeros.
__device__ __forceinline__ void load_once_or_zero(uint32_t (&to)[4], const void* from, bool load) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %5, 0; mov.b32 %0, 0; mov.b32 %1, 0; mov.b32 %2, 0; mov.b32 %3, 0;"
      "  @p ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "=&r"(to[0]), "=&r"(to[1]), "=&r"(to[2]), "=&r"(to[3])
      : "l"(from), "r"(static_cast<int>(load))
      : "memory");
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Brings about these bytes to L2, on sm_90 and later. Every write passes through L2, so it is safe even while
// the prior kernel writes them.
__device__ __forceinline__ void tma_prefetch_1d([[maybe_unused]] const void* from,
                                                [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  if (bytes < 16) return;
  asm volatile(
      "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(reinterpret_cast<uintptr_t>(from) & ~uintptr_t{15}),
      "r"(bytes & ~15)
      : "memory");
#endif
}

// These are for memory that other blocks read or write meanwhile. Each word is seen whole, in no order.
__device__ __forceinline__ void store_relaxed(uint16_t* to, uint16_t bits) {
  asm volatile("st.relaxed.gpu.global.b16 [%0], %1;" ::"l"(to), "h"(bits) : "memory");
}

__device__ __forceinline__ void store_relaxed(uint32_t* to, uint32_t bits) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(bits) : "memory");
}

__device__ __forceinline__ uint32_t load_relaxed(const uint32_t* from) {
  uint32_t bits;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(bits) : "l"(from) : "memory");
  return bits;
}

__device__ __forceinline__ uint4 load_relaxed(const uint4* from) {
  uint4 bits;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(from)
               : "memory");
  return bits;
}

}  // namespace latens::ptx
