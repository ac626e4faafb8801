// mbarrier: the barriers in shared memory on which TMA copies complete, from Hopper on.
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

}  // namespace latens::ptx
