// The split-KV planner on one CUDA block, beside others that copy the page table.
#include <algorithm>

#include "cuda/portable/attention/schedule.h"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime.h"
#include "problems/attention/depths.h"

namespace latens::portable {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;

// See OneThread.
struct Block {
  static constexpr int kLanes = 32;

  __device__ static int rank() { return static_cast<int>(threadIdx.x); }
  __device__ static int size() { return kThreads; }
  __device__ static void sync() { __syncthreads(); }

  // Of the first kWidth lanes.
  template <int kWidth = 32>
  __device__ static int64_t warp_scan(int64_t value) {
    for (int distance = 1; distance < kWidth; distance *= 2) {
      const int64_t lower = __shfl_up_sync(~0U, value, distance);
      if (rank() % 32 >= distance) value += lower;
    }
    return value;
  }

  __device__ static int64_t scan(int64_t value, int64_t& total) {
    __shared__ int64_t sums[kWarps];
    const int64_t within = warp_scan(value);
    if (rank() % 32 == 31) sums[rank() / 32] = within;
    sync();
    const int64_t up_to = warp_scan<kWarps>(sums[rank() % kWarps]);
    const int64_t before = total + __shfl_sync(~0U, up_to, rank() / 32) - sums[rank() / 32] + within - value;
    total += __shfl_sync(~0U, up_to, kWarps - 1);
    sync();
    return before;
  }

  __device__ static int max(int value) {
    __shared__ int largest[kWarps];
    largest[rank() / 32] = __reduce_max_sync(~0U, value);
    sync();
    value = __reduce_max_sync(~0U, largest[rank() % kWarps]);
    sync();
    return value;
  }

  __device__ static bool any(bool vote) { return __syncthreads_or(vote ? 1 : 0) != 0; }
  __device__ static void lower(int& shared, int value) { atomicMin(&shared, value); }
  __device__ static int min_of_lanes(int value) { return __reduce_min_sync(~0U, value); }
};

// The planner is a chain of writes and reads, so its arrays move to shared memory as far as they fit.
class FastMemory {
 public:
  static constexpr int kBytes = 47 * 1024;

  template <class T>
  __device__ void move(T*& array, int count) {
    const int64_t size = round_up<int64_t>(count * int64_t{sizeof(T)}, 16);
    if (used_ + size > kBytes) return;
    array = reinterpret_cast<T*>(memory() + used_);
    used_ += static_cast<int>(size);
  }

 private:
  __device__ static std::byte* memory() {
    __shared__ __align__(16) std::byte bytes[kBytes];
    return bytes;
  }

  int used_ = 0;
};

__device__ void plan_step(const Step& step, PlannerScratch scratch, const WorkList& work, Sharing sharing) {
  FastMemory fast;
  if (!step.mask.has_window())
    fast.move(scratch.requests, step.requests + 1);  // or a tree's depths need them
  if (sharing.most_rows > 0) {
    fast.move(sharing.marks, step.requests);
    fast.move(sharing.sharers, step.requests);
  }
  fast.move(scratch.item_teams, scratch.max_items);
  fast.move(scratch.units, scratch.max_units);
  Planner<Block>(step, scratch, work).run(sharing);
}

__global__ void __launch_bounds__(kThreads)
    plan_kernel(const __grid_constant__ Step step, const __grid_constant__ PlannerScratch scratch,
                const __grid_constant__ WorkList work, const __grid_constant__ Sharing sharing,
                const __grid_constant__ TableCopy copy) {
  ptx::let_next_kernel_start();
  uint32_t reuses = copy.reuse != Reuse::kNever ? 1 : 0;
  ptx::pin(reuses);  // so that the wait hides this read, which misses the constant cache
  ptx::wait_for_prior_kernel();
  if (blockIdx.x == 0) {
    if (reuses == 0 || !copy.finds_work_list<Block>(step, sharing)) plan_step(step, scratch, work, sharing);
    return;
  }
  const int64_t first = int64_t{blockIdx.x - 1} * kThreads + threadIdx.x;
  const int64_t stride = (gridDim.x - 1) * kThreads;
  for (int64_t i = first; i <= copy.capacity; i += stride) copy.copy_lengths(step, static_cast<int>(i));
  for (int64_t i = first; i < int64_t{step.requests} * copy.columns; i += stride) {
    const int64_t request = i / copy.columns;
    const int64_t column = i % copy.columns;
    copy.to[request * copy.to_stride + column] = copy.from.data[request * copy.from.stride + column];
  }
}

__global__ void __launch_bounds__(kThreads)
    list_selected_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Selection selection,
                         const __grid_constant__ TokenBatch batch) {
  ptx::let_next_kernel_start();
  ptx::wait_for_prior_kernel();
  latens::list_selected<Block>(problem, selection, batch, static_cast<int>(blockIdx.x),
                               static_cast<int>(blockIdx.y));
}

__global__ void depths_kernel(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work,
                              const Request* requests) {
  const int64_t items = work.shares[work.tiling.teams];
  for (int64_t index = blockIdx.x; index < items; index += gridDim.x) {
    latens::measure_depths(problem, requests, work.items[index], static_cast<int>(threadIdx.x),
                           static_cast<int>(blockDim.x));
  }
}

struct Values {
  int values[kThreads];
};

__global__ void upload_kernel(const __grid_constant__ Values from, int* to) {
  to[threadIdx.x] = from.values[threadIdx.x];
}

}  // namespace

void plan(const Step& step, const PlannerScratch& scratch, const WorkList& work, const Sharing& sharing,
          const TableCopy& copy, Stream stream) {
  constexpr int64_t kMaxCopyBlocks = 512;
  const int64_t entries = copy.to != nullptr ? int64_t{step.requests} * copy.columns + 1 : 0;
  const dim3 blocks(1 + std::min(kMaxCopyBlocks, ceil_div<int64_t>(entries, kThreads)));
  cuda::launch(plan_kernel, {blocks, kThreads, 0, stream, true}, step, scratch, work, sharing, copy);
}

void list_selected(const Problem& problem, const Selection& selection, const TokenBatch& batch,
                   Stream stream) {
  const dim3 blocks(selection.tokens, selection.lists);
  cuda::launch(list_selected_kernel, {blocks, kThreads, 0, stream, true}, problem, selection, batch);
}

void measure_depths(const Problem& problem, const WorkList& work, const Request* requests, Stream stream) {
  cuda::launch(depths_kernel, {256, 64, 0, stream}, problem, work, requests);
}

void upload(std::span<const int> values, int* to, Stream stream) {
  for (size_t first = 0; first < values.size(); first += kThreads) {
    const auto piece = values.subspan(first, std::min<size_t>(kThreads, values.size() - first));
    Values argument{};
    std::ranges::copy(piece, argument.values);
    cuda::launch(upload_kernel, {1, static_cast<int>(piece.size()), 0, stream}, argument, to + first);
  }
}

}  // namespace latens::portable
