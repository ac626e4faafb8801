// The ways in which Hopper's kernels hand shared memory to another warp, alone and plainly right. What
// compute-sanitizer says of these, it says falsely.
//
//   nvcc -std=c++20 -arch=sm_90 -Iinclude -Isrc tests/handoffs.cu
//   compute-sanitizer --tool racecheck a.out lane|copy|relay|meeting
#include <cstdio>
#include <string_view>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/wgmma.cuh"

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

// Three warpgroups each use a barrier of their own for a while, and then pass values along over a common one.
__global__ void along_warpgroups() {
  constexpr int kValues = 32;
  __shared__ int values[kValues][ptx::kWarpgroup];
  __shared__ int own[3][ptx::kWarpgroup];
  const int thread = static_cast<int>(threadIdx.x % ptx::kWarpgroup);
  const int turn = static_cast<int>(threadIdx.x / ptx::kWarpgroup);
  if (turn == 3) return;
  int sum = source[thread];
  ptx::warpgroup_sync(4, 3);
  for (unsigned tile = 0; tile < (turn == 0 ? 20 : blockIdx.x % 20); ++tile) {
    own[turn][thread] = sum;
    ptx::warpgroup_sync_any(turn + 1, false);
    sum += own[turn][thread ^ 64];
    ptx::warpgroup_sync(turn + 1);
  }
#pragma unroll 1
  for (int giver = 0; giver < 2; ++giver) {
    for (int i = 0; turn == giver && i < kValues; ++i) values[i][thread] = sum + i;
    ptx::warpgroup_sync(4, 3);
    for (int i = 0; turn == giver + 1 && i < kValues; ++i) sum += values[i][thread];
  }
  if (turn == 2) result[thread] = sum;
}

// Two warpgroups meet at a named barrier from different instructions, while two others wait elsewhere.
__global__ void from_two_places() {
  __shared__ ptx::Barrier done;
  if (threadIdx.x == 0) done.init(ptx::kWarpgroup);
  __syncthreads();
  const int warpgroup = ptx::warp_index() / 4;
  if (warpgroup < 2) return done.wait(0);
  if (warpgroup == 2) {
    ptx::warpgroup_sync(1, 2);
    return;
  }
  result[threadIdx.x % ptx::kWarpgroup] = 1;
  ptx::warpgroup_sync(1, 2);
  done.arrive();
}

}  // namespace

int main(int count, char** arguments) {
  const std::string_view way = count > 1 ? arguments[1] : "lane";
  if (way == "relay") {
    along_warpgroups<<<132, 4 * ptx::kWarpgroup>>>();
  } else if (way == "meeting") {
    from_two_places<<<1320, 4 * ptx::kWarpgroup>>>();
  } else {
    by_one_lane<<<1, 64>>>(way == "copy");
  }
  std::puts(cudaGetErrorString(cudaDeviceSynchronize()));
}
