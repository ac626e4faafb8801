// Launches kernels that visit any number of independent jobs, one to a thread.
#pragma once

#include <algorithm>

#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime.h"

namespace latens::portable {

inline constexpr int kSweepThreads = 128;

template <class Visit>
__global__ void __launch_bounds__(kSweepThreads)
    sweep_kernel(int64_t jobs, const __grid_constant__ Visit visit) {
  ptx::wait_for_prior_kernel();
  const int64_t step = int64_t{gridDim.x} * kSweepThreads;
  for (int64_t job = int64_t{blockIdx.x} * kSweepThreads + threadIdx.x; job < jobs; job += step) visit(job);
}

template <class Visit>
void sweep(int64_t jobs, const Visit& visit, Stream stream) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  if (jobs == 0) return;
  const dim3 grid(static_cast<unsigned>(std::min(kMaxBlocks, ceil_div<int64_t>(jobs, kSweepThreads))));
  cuda::launch(sweep_kernel<Visit>, {grid, kSweepThreads, 0, stream, /*pdl=*/true}, jobs, visit);
}

}  // namespace latens::portable
