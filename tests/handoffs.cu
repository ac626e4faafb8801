// The ways in which Hopper's kernels hand shared memory to another warp, alone and plainly right. What
// compute-sanitizer says of these, it says falsely.
//
//   nvcc -std=c++20 -arch=sm_90 -Iinclude -Isrc tests/handoffs.cu
//   compute-sanitizer --tool racecheck a.out lane|copy|exit
#include <cstdio>
#include <string_view>

#include "cuda/ptx/async.cuh"
#include "cuda/ptx/warpgroup.cuh"

namespace {

namespace ptx = latens::ptx;

__device__ int source[ptx::kWarpgroup];
__device__ int result[ptx::kWarpgroup];

// Warp 0 writes, by cp.async if `copies`, and one lane arrives for all. Warp 1 waits, and reads.
__global__ void by_one_lane(bool copies) {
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

// Warpgroup 0 writes, meets the next at a named barrier, and exits. Warpgroup 2 has no part.
__global__ void before_exit() {
  __shared__ int values[ptx::kWarpgroup];
  const int thread = static_cast<int>(threadIdx.x % ptx::kWarpgroup);
  const int warpgroup = static_cast<int>(threadIdx.x / ptx::kWarpgroup);
  if (warpgroup == 2) return;
  if (warpgroup == 0) values[thread] = thread;
  ptx::warpgroup_sync(1, 2);
  if (warpgroup == 1) result[thread] = values[thread];
}

}  // namespace

int main(int count, char** arguments) {
  const std::string_view way = count > 1 ? arguments[1] : "lane";
  if (way == "exit") {
    before_exit<<<1024, 3 * ptx::kWarpgroup>>>();
  } else {
    by_one_lane<<<1, 64>>>(way == "copy");
  }
  std::puts(cudaGetErrorString(cudaDeviceSynchronize()));
}
