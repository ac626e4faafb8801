// The small kernels before and after an indexer's scores.
#include <cub/block/block_scan.cuh>

#include "cuda/portable/indexer/selection.h"
#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime.h"

namespace latens::portable {
namespace {

constexpr int kThreads = 256;

// Block 0 shares out the work, and the others find each token's length.
__global__ void __launch_bounds__(kThreads) plan_scoring(const __grid_constant__ Scoring scoring) {
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();
  const int thread = static_cast<int>(threadIdx.x);
  if (blockIdx.x > 0) {
    const int token = static_cast<int>(blockIdx.x - 1) * kThreads + thread;
    if (token < scoring.slice_tokens())
      scoring.lengths[token] = scoring.visible_columns(scoring.slice_begin + token);
    return;
  }
  int64_t cost = 0;
  for (int request = thread; request < scoring.requests; request += kThreads) cost += scoring.cost(request);
  int64_t before = 0;
  int64_t total = 0;
  Scan(storage).ExclusiveSum(cost, before, total);
  const int stretch = scoring.stretch_for(total);
  if (thread == 0) *scoring.stretch = stretch;
  int64_t carried = 0;
  for (int first = 0; first <= scoring.requests; first += kThreads, carried += total) {
    const int request = first + thread;
    __syncthreads();
    Scan(storage).ExclusiveSum(request < scoring.requests ? scoring.task_count(request, stretch) : 0, before,
                               total);
    if (request <= scoring.requests) scoring.first_tasks[request] = carried + before;
  }
}

// Each block takes some columns of `count` neighbouring heads. Where that is one, it fills those that are not
// seen, and otherwise it folds those that are.
__global__ void __launch_bounds__(kThreads)
    finish_scores(const __grid_constant__ Scoring scoring, int count) {
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();
  const int groups = scoring.out_heads() / count;
  const int token = static_cast<int>(blockIdx.x) / groups;
  const int head = static_cast<int>(blockIdx.x) % groups * count;
  const auto row = [&](int i) { return reinterpret_cast<float*>(scoring.out.at(token, head + i)); };
  const int length = scoring.lengths[token];
  const auto first = static_cast<int>(blockIdx.y * kThreads + threadIdx.x);
  const auto step = static_cast<int>(gridDim.y * kThreads);
  if (count == 1) {
    for (int column = length + first; column < scoring.columns; column += step) row(0)[column] = -kInfinity;
    return;
  }
  for (int column = first; column < length; column += step) {
    float largest = -kInfinity;
#pragma unroll 8
    for (int i = 0; i < count; ++i) largest = higher(largest, row(i)[column]);
    row(0)[column] = largest;
  }
}

void finish(const Scoring& scoring, int count, Stream stream) {
  constexpr int kEnoughBlocks = 4096;
  if (scoring.columns == 0) return;
  const int rows = scoring.slice_tokens() * (scoring.out_heads() / count);
  const dim3 grid(rows, smaller(ceil_div(scoring.columns, kThreads), ceil_div(kEnoughBlocks, rows)));
  cuda::launch(finish_scores, {grid, kThreads, 0, stream, /*pdl=*/true}, scoring, count);
}

}  // namespace

void plan(const Scoring& scoring, Stream stream) {
  const dim3 grid(1 + ceil_div(scoring.slice_tokens(), kThreads));
  cuda::launch(plan_scoring, {grid, kThreads, 0, stream, /*pdl=*/true}, scoring);
}

void fill_unseen(const Scoring& scoring, Stream stream) { finish(scoring, 1, stream); }

void fold_heads(const Scoring& scoring, int count, Stream stream) { finish(scoring, count, stream); }

}  // namespace latens::portable
