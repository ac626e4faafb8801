// What blocks tell each other, and ask of L2, on Hopper.
#pragma once

#include "cuda/ptx/async.cuh"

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

// `id` is from 1 to 15, and is these warps' own.
__device__ __forceinline__ void warps_sync(int id, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(32 * warps) : "memory");
}

// Whoever sees the count through `load_acquiring` also sees all that this thread has seen.
__device__ __forceinline__ void count_releasing(unsigned* count) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count) : "memory");
}

__device__ __forceinline__ unsigned load_acquiring(const unsigned* count) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

// Before the first use of a tensor map that is not a kernel's parameter.
__device__ __forceinline__ void acquire_tensor_map(const void* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}

__device__ __forceinline__ void prefetch_box(const void* map, Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map), "r"(box.column),
               "r"(box.token), "r"(box.head), "r"(box.page)
               : "memory");
}

}  // namespace latens::ptx
