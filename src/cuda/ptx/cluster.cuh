// Barriers and shared memory across the blocks of a cluster, from Hopper on.
#pragma once

#include "cuda/ptx/mbarrier.cuh"

namespace latens::ptx {

__device__ __forceinline__ void cluster_sync() {
  cccl::barrier_cluster_arrive();
  cccl::barrier_cluster_wait();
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

}  // namespace latens::ptx
