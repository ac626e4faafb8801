// How the specialized warps of a Blackwell block hand work to each other, and how the block begins and ends.
#pragma once

#include "cuda/common/layout.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/tcgen05.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/runtime.h"

namespace latens::sm100 {

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }

// A ring of buffers, in shared or tensor memory, whose uses are numbered from 0. Whole warps call these.
template <int kStages_>
struct Channel {
  static constexpr int kStages = kStages_;

  ptx::Barrier filled[kStages];
  ptx::Barrier emptied[kStages];

  // Each count is of warps and commits.
  __device__ void init(int fillers, int emptiers) {
    for (ptx::Barrier& barrier : filled) barrier.init(fillers);
    for (ptx::Barrier& barrier : emptied) barrier.init(emptiers);
  }

  __device__ ptx::Barrier& full(unsigned use) { return filled[use % kStages]; }
  __device__ ptx::Barrier& empty(unsigned use) { return emptied[use % kStages]; }

  // These two return the stage.
  __device__ unsigned wait_empty(unsigned use) { return wait(empty(use), use, 1); }
  __device__ unsigned wait_full(unsigned use) { return wait(full(use), use, 0); }

  __device__ void fill(unsigned use) { arrive(full(use)); }
  __device__ void release(unsigned use) { arrive(empty(use)); }

  // So that no commit arrives at a block that has ended.
  __device__ void drain(unsigned uses) {
    for (int i = 0; i < kStages; ++i) wait_empty(uses + i);
  }

 private:
  __device__ static unsigned wait(ptx::Barrier& barrier, unsigned use, unsigned flip) {
    barrier.wait(use / kStages % 2 ^ flip);
    __syncwarp();
    ptx::fence_after_sync();
    return use % kStages;
  }

  __device__ static void arrive(ptx::Barrier& barrier) {
    ptx::fence_before_sync();
    __syncwarp();
    if (lane() == 0) barrier.arrive();
    __syncwarp();
  }
};

// A commit tracks only its own thread's MMAs, and a warp always elects the same lane.
template <class Issue>
__device__ __forceinline__ void in_one_lane(Issue issue) {
  if (ptx::elect_one()) issue();
  __syncwarp();
}

// Calls work(warp, first column) with all of tensor memory. A block that is `paired` begins and ends together
// with the other of its cluster. `shared` has a word for the column, and sets up its barriers.
template <class Shared, class Work>
__device__ __forceinline__ void run_block(Shared& shared, bool paired, Work work) {
  const auto synchronize = [&] {
    __syncwarp();
    ptx::fence_before_sync();
    paired ? ptx::cluster_sync() : __syncthreads();
    ptx::fence_after_sync();
  };
  const int warp = ptx::warp_index();
  if (warp == 0) ptx::allocate_columns(shared.first_column, ptx::kTensorColumns);
  if (threadIdx.x == 32) {
    shared.init(paired);
    ptx::fence_proxy_async();
  }
  synchronize();
  work(warp, shared.first_column);
  synchronize();
  if (ptx::warp_index() == 0) ptx::free_columns(shared.first_column, ptx::kTensorColumns);
}

// The shared memory to launch with. Over half an SM's keeps two such blocks apart: one that took tensor
// memory and then waited for the kernel before it could otherwise shut that kernel out for ever.
template <class Shared>
inline constexpr int kBlockBytes = std::max<int>(sizeof(Shared), 116 * 1024);

}  // namespace latens::sm100
