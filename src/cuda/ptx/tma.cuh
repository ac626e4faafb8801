// Hopper's barriers in shared memory, and the copies that complete on them.
#pragma once

#include <cuda/ptx>

#include "cuda/ptx/warp.cuh"

namespace latens::ptx {

namespace cccl = ::cuda::ptx;

struct Barrier {
  uint64_t state;

  __device__ void init(uint32_t arrivals) { cccl::mbarrier_init(&state, arrivals); }
  __device__ void arrive() { cccl::mbarrier_arrive(&state); }

  __device__ void arrive_expecting(uint32_t bytes) {
    cccl::mbarrier_arrive_expect_tx(cccl::sem_release, cccl::scope_cta, cccl::space_shared, &state, bytes);
  }

  // Arrives on this barrier's peer in another block of the cluster.
  __device__ void arrive_in_block(uint32_t rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  // Keeps the phase open until this thread's earlier cp.async copies land. It is not an arrival.
  __device__ void hold_for_copies() {
#ifdef LATENS_SYNCCHECK  // that tool hangs on the instruction: see tests/handoffs.cu
    asm volatile("cp.async.wait_all;" ::: "memory");
#else
    cccl::cp_async_mbarrier_arrive(&state);
#endif
  }

  __device__ bool passed(uint32_t parity) { return cccl::mbarrier_test_wait_parity(&state, parity); }

  __device__ void wait(uint32_t parity) {
    while (!cccl::mbarrier_try_wait_parity(&state, parity)) {
    }
  }
};

// Orders ordinary shared-memory accesses before those of the tensor cores and TMA.
__device__ __forceinline__ void fence_proxy_async() { cccl::fence_proxy_async(cccl::space_shared); }

__device__ __forceinline__ void cluster_sync() {
  cccl::barrier_cluster_arrive();
  cccl::barrier_cluster_wait();
}

// L2 eviction policies, as `createpolicy` encodes them.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12F0000000000000 };

__device__ __forceinline__ void tma_load_1d(uint32_t to, const void* from, int bytes, Barrier& done,
                                            Eviction policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

struct Box {
  int column;
  int token;
  int head;
  int page;
};

__device__ __forceinline__ void tma_load(uint32_t to, const void* map, Box box, Barrier& done,
                                         Eviction policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(map), "r"(box.column), "r"(box.token), "r"(box.head), "r"(box.page), "r"(shared_address(&done)),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// One read of L2 that lands in both blocks of a cluster, and on both of their barriers.
__device__ __forceinline__ void tma_load_multicast(uint32_t to, const void* map, Box box, Barrier& done,
                                                   Eviction policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
      "l"(map), "r"(box.column), "r"(box.token), "r"(box.head), "r"(box.page), "r"(shared_address(&done)),
      "h"(uint16_t{0b11}), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

}  // namespace latens::ptx
