// Merges split units. A unit may have two splits or hundreds, so its work is shared among as many blocks as it
// has slots: each takes a slice of the result, and reads about as many bytes as any other.
#include <algorithm>

#include "cuda/portable/schedule.h"
#include "cuda/ptx/warp.cuh"
#include "cuda/runtime.h"
#include "cuda/tile/rows.cuh"

namespace latens::portable {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 8;  // loads of four channels that a thread has under way

// Four channels of a sum of parts, each weighed by 2^(its lse - reference).
struct Sum {
  float4 out{};
  float reference = -0x1p126F;
  float total = 0;

  __device__ void raise(float to) {
    const float shrink = ptx::exp2(reference - to);
    out = {out.x * shrink, out.y * shrink, out.z * shrink, out.w * shrink};
    total *= shrink;
    reference = to;
  }

  __device__ void add(float4 part, float part_reference, float part_total) {
    const float weight = ptx::exp2(part_reference - reference);
    out = {fmaf(weight, part.x, out.x), fmaf(weight, part.y, out.y), fmaf(weight, part.z, out.z),
           fmaf(weight, part.w, out.w)};
    total = fmaf(weight, part_total, total);
  }
};

__device__ void write(const Destination& to, int channel, const Sum& sum) {
  const float factor = sum.total == 0 ? 0 : 1 / sum.total;
  const float values[] = {sum.out.x, sum.out.y, sum.out.z, sum.out.w};
  tile::store_runs<1, 4, 0>(to, channel, [&](int, int i) { return values[i] * factor; });
  if (channel == 0 && to.lse != nullptr) *to.lse = (sum.reference + log2f(sum.total)) * kLn2;
}

// A thread takes `kCells` cells of four channels, and kInFlight / kCells parts of each, at a time. Where a unit
// has more parts than that, `ways` threads share a cell. Both follow from the count of parts alone, and so
// does the order of every sum.
template <int kCells>
__device__ void merge_slice(const Problem& problem, const WorkList& work, const Part& part, int ways) {
  constexpr int kParts = kInFlight / kCells;
  __shared__ Sum by_thread[kThreads];
  const int dim = problem.cache.values().dim;
  const int rows = std::max(0, problem.row_end(part) - part.row_begin);
  const int width = kThreads / ways;
  const int way = static_cast<int>(threadIdx.x) / width;
  const int cells = problem.cache.heads * rows * (dim / 4);
  const int slices = part.count * static_cast<int>(gridDim.y);
  const int slice = (static_cast<int>(blockIdx.x) - part.first_slot) * static_cast<int>(gridDim.y) + blockIdx.y;
  const int64_t slot_rows = problem.partial_index(work, 1, 0, 0);
  for (int first = slice * width * kCells; first < cells; first += slices * width * kCells) {
    const auto cell_of = [&](int i) { return first + i * width + static_cast<int>(threadIdx.x) % width; };
    Sum sums[kCells];
    for (int first_part = way; first_part < part.count; first_part += ways * kParts) {
      float4 outs[kCells][kParts] = {};
      float lses[kCells][kParts];
#pragma unroll
      for (int i = 0; i < kCells; ++i) {
        const int row = cell_of(i) / (dim / 4);
        const int64_t index = problem.partial_index(work, part.first_slot + first_part, row / rows, row % rows);
#pragma unroll
        for (int j = 0; j < kParts; ++j) {
          lses[i][j] = -kInfinity;
          if (cell_of(i) >= cells || first_part + j * ways >= part.count) continue;
          const int64_t at = index + j * ways * slot_rows;
          lses[i][j] = __ldcg(work.partial_lse + at);
          outs[i][j] = __ldcg(reinterpret_cast<const float4*>(work.partial_out + at * dim) + cell_of(i) % (dim / 4));
        }
      }
#pragma unroll
      for (int i = 0; i < kCells; ++i) {
        float largest = sums[i].reference;
#pragma unroll
        for (float& lse : lses[i]) largest = fmaxf(largest, lse = __fmul_rn(lse, kLog2E));
        sums[i].raise(largest);
#pragma unroll
        for (int j = 0; j < kParts; ++j) sums[i].add(outs[i][j], lses[i][j], 1);
      }
    }
    if (kCells == 1 && ways > 1) {
      __syncthreads();
      by_thread[threadIdx.x] = sums[0];
      __syncthreads();
      if (way > 0) continue;
      float largest = sums[0].reference;
      for (int i = threadIdx.x + width; i < kThreads; i += width) largest = fmaxf(largest, by_thread[i].reference);
      sums[0].raise(largest);
#pragma unroll 4
      for (int i = threadIdx.x + width; i < kThreads; i += width) {
        sums[0].add(by_thread[i].out, by_thread[i].reference, by_thread[i].total);
      }
    }
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      if (cell_of(i) >= cells) continue;
      const int row = cell_of(i) / (dim / 4);
      write(problem.result(problem.query_row(part, row / rows, part.row_begin + row % rows)),
            cell_of(i) % (dim / 4) * 4, sums[i]);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 3)
    merge_splits_kernel(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work) {
  ptx::let_next_kernel_start();
  // The attention kernel lets this one start only once the plan is whole.
  const Part part = work.parts[blockIdx.x];
  const bool used = static_cast<int>(blockIdx.x) < *work.num_slots;
  if (!used && blockIdx.x > 0) return;
  ptx::wait_for_prior_kernel();  // by one block at least, or later kernels could overtake the attention
  if (!used) return;
  if (part.count <= 2) return merge_slice<4>(problem, work, part, 1);
  if (part.count <= 4) return merge_slice<2>(problem, work, part, 1);
  int ways = 1;
  while (ways < 32 && ways * kInFlight < part.count) ways *= 2;
  merge_slice<1>(problem, work, part, ways);
}

}  // namespace

void merge_splits(const Problem& problem, const WorkList& work, Stream stream) {
  constexpr int64_t kMaxBlocksPerSlot = 64;
  const int64_t slot_cells = problem.partial_index(work, 1, 0, 0) * problem.cache.values().dim / 4;
  const dim3 blocks(work.max_slots, std::min(kMaxBlocksPerSlot, ceil_div<int64_t>(slot_cells, kThreads * kInFlight)));
  cuda::launch(merge_splits_kernel, {blocks, kThreads, 0, stream, true}, problem, work);
}

}  // namespace latens::portable
