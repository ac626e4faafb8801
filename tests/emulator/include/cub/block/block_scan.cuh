// The one use that the kernels have of CUB.
#pragma once

namespace cub {

enum BlockScanAlgorithm { BLOCK_SCAN_WARP_SCANS };

template <class T, int kThreads, BlockScanAlgorithm>
struct BlockScan {
  using TempStorage = std::array<T, kThreads>;
  TempStorage& values;

  void ExclusiveSum(T value, T& before, T& total) {
    values[threadIdx.x] = value;
    __syncthreads();
    total = 0;
    for (unsigned thread = 0; thread < kThreads; total += values[thread++]) {
      if (thread == threadIdx.x) before = total;
    }
  }
};

}  // namespace cub
