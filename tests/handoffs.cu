// The two ways in which Hopper's kernels hand shared memory to another warp, alone and plainly right. What
// compute-sanitizer says of these, it says falsely: racecheck reports the first, and synccheck hangs on the
// second, which the argument `copies` selects.
//
//   nvcc -std=c++20 -arch=sm_90 -Iinclude -Isrc tests/handoffs.cu && compute-sanitizer --tool racecheck a.out
#include <cstdio>
#include <string_view>

#include "cuda/ptx/async.cuh"

namespace {

namespace ptx = latens::ptx;

__device__ int source[32];
__device__ int result[32];

// Warp 0 writes, by cp.async if `copies`, and one lane arrives for all. Warp 1 waits, and reads.
__global__ void hand_over(bool copies) {
  __shared__ ptx::Barrier full;
  __shared__ int values[32];
  const int lane = static_cast<int>(threadIdx.x % 32);
  if (threadIdx.x == 0) full.init(1);
  __syncthreads();
  if (threadIdx.x >= 32) {
    full.wait(0);
    result[lane] = values[lane];
    return;
  }
  if (copies) {
    ptx::copy_async_or_zero<4>(ptx::shared_address(values + lane), source + lane, true);
    full.hold_for_copies();
  } else {
    values[lane] = lane;
  }
  __syncwarp();
  if (lane == 0) full.arrive();
}

}  // namespace

int main(int count, char** arguments) {
  hand_over<<<1, 64>>>(count > 1 && std::string_view(arguments[1]) == "copies");
  std::puts(cudaGetErrorString(cudaDeviceSynchronize()));
}
