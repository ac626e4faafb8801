// What blocks tell each other, and ask of L2, on Hopper.
#pragma once

#include "cuda/ptx/tma.cuh"

namespace latens::ptx {

// From the same place in the shared memory of another block of the cluster.
__device__ __forceinline__ float4 load_from_block(const float4* own, int rank) {
  float4 four;
  asm volatile(
      "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %4, %5;"
      "  ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [twin]; }"
      : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
      : "r"(shared_address(own)), "r"(rank)
      : "memory");
  return four;
}

// Unlike cluster_sync, it does not wait for this thread's stores.
__device__ __forceinline__ void cluster_meet() {
  cccl::barrier_cluster_arrive(cccl::sem_relaxed);
  cccl::barrier_cluster_wait();
}

// Shows this thread's stores in shared memory to all who pass the next cluster_meet.
__device__ __forceinline__ void release_shared_memory() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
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

// Before the first use of a tensor map that is not a kernel's parameter.
__device__ __forceinline__ void acquire_tensor_map(const void* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}

__device__ __forceinline__ void tma_prefetch(const void* map, Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
               "r"(box.column), "r"(box.token), "r"(box.head), "r"(box.page)
               : "memory");
}

}  // namespace latens::ptx
