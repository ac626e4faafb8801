// cp.async: copies from global to shared memory without TMA. Every supported GPU has these.
#pragma once

#include "core/common.h"

namespace latens::ptx {

// Copies 4, 8 or 16 bytes from global to shared memory, or writes zeros and reads nothing.
template <int kBytes>
__device__ __forceinline__ void copy_async_or_zero(uint32_t to, const void* from, bool copy) {
  const int size = copy ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes), "r"(size)
                 : "memory");
  }
}

// Waits for this thread's copy_async_or_zero calls.
__device__ __forceinline__ void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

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

}  // namespace latens::ptx
