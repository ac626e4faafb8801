// The kernels around a key transform. A thread takes one run of `span` heads, and a block those of one plane.
#include <algorithm>

#include "cuda/common/hadamard.cuh"
#include "cuda/portable/cache/aligned_append.h"
#include "cuda/portable/cache/transform.h"
#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime.h"

namespace latens::portable {
namespace {

constexpr int kThreads = 128;

// A row has a whole number of the rotation's blocks, so each block's lanes lie in one warp.
template <class Kernel>
__global__ void __launch_bounds__(kThreads)
    transform_kernel(const __grid_constant__ Kernel kernel, const __grid_constant__ transform::Grid grid,
                     int span) {
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();
  const bool second = blockIdx.y == 1;
  const int runs = grid.dims[second] / kRun;
  const int spans = grid.heads / span;
  const int64_t jobs = grid.tokens * spans * runs;
  for (int64_t base = int64_t{blockIdx.x} * kThreads; base < jobs; base += int64_t{gridDim.x} * kThreads) {
    // A spare thread repeats the last one's job, but for `store`.
    const int64_t job = std::min<int64_t>(base + threadIdx.x, jobs - 1);
    const auto index = static_cast<int>(job / runs);
    transform::RunAt at{index / spans, index % spans * span, second,
                        static_cast<int>(job - int64_t{index} * runs) * kRun};
    auto column = kernel.column(at);
#pragma unroll 1
    for (int i = 0; i < span; ++i, ++at.head) {
      Run values = kernel.load(at, column);
      if (grid.rotates[second])
        values = common::rotate_across_lanes(values, hadamard::block_runs(runs * kRun));
      if (base + threadIdx.x < jobs) kernel.store(at, column, values);
    }
  }
}

template <class Kernel>
void launch(const Kernel& kernel, Stream stream) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  const transform::Grid grid = kernel.grid();
  const int64_t runs = grid.tokens * grid.heads * (std::max(grid.dims[0], grid.dims[1]) / kRun);
  // Where there are more runs than the GPU has threads, each takes the same run of several heads.
  auto span = static_cast<int>(std::clamp<int64_t>(runs / (512 * cuda::sm_count()), 1, grid.group));
  while (grid.group % span != 0) --span;
  const dim3 blocks(static_cast<unsigned>(std::min(kMaxBlocks, ceil_div<int64_t>(runs / span, kThreads))),
                    grid.dims[1] > 0 ? 2 : 1);
  cuda::launch(transform_kernel<Kernel>, {blocks, kThreads, 0, stream, /*pdl=*/true}, kernel, grid, span);
}

}  // namespace

void run(const transform::Kernel& kernel, Stream stream) {
  if (const auto* append = std::get_if<transform::Append>(&kernel)) {
    const TransformedCache& cache = append->cache;
    if (aligned_append(append->transfer, cache.transform, cache.residuals, append->method, stream)) return;
  }
  std::visit([&](const auto& chosen) { launch(chosen, stream); }, kernel);
}

}  // namespace latens::portable
