// The kernels around a key transform. A thread takes one run, and a block takes runs of one plane.
#include <algorithm>

#include "cuda/common/hadamard.cuh"
#include "cuda/portable/cache/transform.h"
#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime.h"

namespace latens::portable {
namespace {

constexpr int kThreads = 128;

// A row has a whole number of the rotation's blocks, so each block's lanes lie in one warp.
template <class Kernel>
__global__ void __launch_bounds__(kThreads)
    transform_kernel(const __grid_constant__ Kernel kernel, const __grid_constant__ transform::Grid grid) {
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();
  const bool second = blockIdx.y == 1;
  const int runs = grid.dims[second] / kRun;
  const int64_t jobs = grid.tokens * grid.heads * runs;
  for (int64_t base = int64_t{blockIdx.x} * kThreads; base < jobs; base += int64_t{gridDim.x} * kThreads) {
    const int64_t job = base + threadIdx.x;
    const auto row = static_cast<int>(job / runs);
    const transform::RunAt at{row / grid.heads, row % grid.heads, second,
                              static_cast<int>(job - int64_t{row} * runs) * kRun};
    Run values = job < jobs ? kernel.load(at) : Run{};
    if (grid.rotates[second]) values = common::rotate_across_lanes(values, hadamard::block_runs(runs * kRun));
    if (job < jobs) kernel.store(at, values);
  }
}

template <class Kernel>
void launch(const Kernel& kernel, Stream stream) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  const transform::Grid grid = kernel.grid();
  const int64_t jobs = grid.tokens * grid.heads * (std::max(grid.dims[0], grid.dims[1]) / kRun);
  const dim3 blocks(static_cast<unsigned>(std::min(kMaxBlocks, ceil_div<int64_t>(jobs, kThreads))),
                    grid.dims[1] > 0 ? 2 : 1);
  cuda::launch(transform_kernel<Kernel>, {blocks, kThreads, 0, stream, /*pdl=*/true}, kernel, grid);
}

}  // namespace

void run(const transform::Kernel& kernel, Stream stream) {
  std::visit([&](const auto& chosen) { launch(chosen, stream); }, kernel);
}

}  // namespace latens::portable
