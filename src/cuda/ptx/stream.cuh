// Instructions for streaming weights from memory and dequantizing them. Every supported GPU takes them.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace latens::ptx {

// 16 bytes that no other thread of the SM wants, or zeros.
__device__ __forceinline__ void load_once_or_zero(uint32_t (&to)[4], const void* from, bool load) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %5, 0; mov.b32 %0, 0; mov.b32 %1, 0; mov.b32 %2, 0; mov.b32 %3, 0;"
      "  @p ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "=&r"(to[0]), "=&r"(to[1]), "=&r"(to[2]), "=&r"(to[3])
      : "l"(from), "r"(static_cast<int>(load))
      : "memory");
}

// Copies `size` of kBytes to shared memory and fills the rest with zeros. L2 fetches what follows as well.
template <int kBytes>
__device__ __forceinline__ void copy_async_ahead(uint32_t to, const void* from, int size) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
                 "r"(size)
                 : "memory");
  }
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last kPending groups of copies.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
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

// The low or high two bytes of a word, each extended to 16 bits by its sign.
__device__ __forceinline__ uint32_t extend_bytes(uint32_t word, int half) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(half == 0 ? 0x9180 : 0xB3A2));
  return result;
}

// The bits of `a` where kMask has ones, and those of `b` elsewhere. In C++, later masks would take it apart.
template <uint32_t kMask>
__device__ __forceinline__ uint32_t select_bits(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(a), "r"(b), "n"(kMask));
  return result;
}

}  // namespace latens::ptx
