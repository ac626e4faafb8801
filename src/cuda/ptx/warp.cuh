// Where a thread is, and what a warp does together, on every supported GPU.
#pragma once

#include "core/common.h"

namespace latens::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Tells the compiler that all lanes agree on a value, so that it can use uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(~0U, value, 0); }

// Read anew at each call, so that what is worked out from it does not hold a register through a whole loop.
__device__ __forceinline__ int fresh_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < 32);
  return lane;
}

__device__ __forceinline__ int fresh_thread() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread >= 0 && thread < 1024);
  return thread;
}

}  // namespace latens::ptx
