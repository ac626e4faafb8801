// The second half of split-KV: merges the partial results of split units. A unit may have two splits or
// hundreds, so its work is shared among as many blocks as it has slices: each takes some of the result, and
// reads about as many bytes as any other.
#include <algorithm>

#include "core/divisor.h"
#include "cuda/common/attention/rows.cuh"
#include "cuda/portable/attention/schedule.h"
#include "cuda/runtime.h"

namespace latens::portable {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 3;
constexpr int kInFlight = 12;  // loads of a cell, four channels, that a thread has under way

struct Shape {
  Divisor row_cells;
  Divisor heads;
  int few_items;  // up to which attention leaves half the SMs free
};

// Some cells of one row's sum of parts, each multiplied by e^(its lse - running max).
template <int kCells>
struct Sum {
  float out[kCells][4] = {};
  float running_max = -0x1p126F;
  float total = 0;

  // Adds parts whose running maxes are `running_maxes`. term(part, i) is a part's value i, and its total if i
  // is -1.
  template <int kParts, class Term>
  __device__ void add(const float (&running_maxes)[kParts], Term term) {
    float largest = running_max;
#pragma unroll
    for (const float value : running_maxes) largest = fmaxf(largest, value);
    const auto value = [&](int i) -> float& { return i < 0 ? total : out[i / 4][i % 4]; };
    const float rescale = ptx::exp2((running_max - largest) * kLog2E);
    running_max = largest;
#pragma unroll
    for (int i = -1; i < 4 * kCells; ++i) value(i) *= rescale;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const float coefficient = ptx::exp2((running_maxes[part] - largest) * kLog2E);
#pragma unroll
      for (int i = -1; i < 4 * kCells; ++i) value(i) = fmaf(coefficient, term(part, i), value(i));
    }
  }
};

// Sums the threads whose numbers differ by multiples of `width`, into the lowest of them.
__device__ void sum_ways(Sum<1>& sum, int thread, int width) {
  __shared__ __align__(16) std::byte memory[kThreads * sizeof(Sum<1>)];
  auto* by_thread = reinterpret_cast<Sum<1>*>(memory);
  // Eight at a time, and then those sums.
  for (int ways = kThreads / width; ways > 1; ways = ceil_div(ways, 8)) {
    const int stride = width * ceil_div(ways, 8);
    __syncthreads();
    by_thread[thread] = sum;
    __syncthreads();
    if (thread >= stride) continue;
    const auto other = [&](int i) -> const Sum<1>& {
      return by_thread[(thread + (i + 1) * stride) % kThreads];
    };
    float running_maxes[7];
#pragma unroll
    for (int i = 0; i < 7; ++i) running_maxes[i] = i + 1 < ways ? other(i).running_max : -kInfinity;
    sum.add(running_maxes, [&](int part, int i) {
      if (part + 1 >= ways) return 0.0F;
      return i < 0 ? other(part).total : other(part).out[0][i];
    });
  }
}

// A thread's own 16 bytes, which nothing reads.
__device__ std::byte* discarded() {
  __shared__ float4 cells[kThreads];
  return reinterpret_cast<std::byte*>(cells + threadIdx.x);
}

// A thread takes `kCells` cells of a row, and kInFlight / kCells parts at a time. Where a unit has more parts
// than that, 2^way_bits threads share the cells. Both follow from the count of parts alone, and so does every
// sum's order.
template <int kCells>
__device__ void merge_slice(const Problem& problem, const WorkList& work, const Shape& shape,
                            const Part& part, int slice_index, int way_bits, bool warms_up) {
  constexpr int kParts = kInFlight / kCells;
  const int width = kThreads >> way_bits;
  const int thread = ptx::fresh_thread();
  const int way = (thread << way_bits) / kThreads;
  const int row_cells = shape.row_cells.value;
  const int cells = (problem.row_end(part) - part.row_begin) * problem.cache.heads * row_cells;
  const int slice = static_cast<int>((slice_index - part.first_slice) * gridDim.y + blockIdx.y);
  const int slices = part.slices * static_cast<int>(gridDim.y);
  const int splits = warms_up ? 0 : part.splits;  // that are read
  const int split_rows = (part.row_end - part.row_begin) * problem.cache.heads;
  for (int first = slice * width * kCells; first < cells; first += slices * width * kCells) {
    const int mine = first + (thread & (width - 1)) * kCells;
    const auto [split_row, place] = shape.row_cells.divide(std::min(mine, cells - kCells));
    const int spacing = row_cells / kCells;
    const int64_t first_row = int64_t{part.partial} * problem.cache.heads + split_row;
    const float* lses = work.partial_lse + first_row;
    const auto* outs =
        reinterpret_cast<const float4*>(work.partial_out) + first_row * row_cells + place / kCells;
    Sum<kCells> sum;
    for (int first_part = way; first_part < part.splits; first_part += kParts << way_bits) {
      alignas(16) float out[kParts][kCells][4] = {};
      float lse[kParts];
#pragma unroll
      for (int j = 0; j < kParts; ++j) {
        const int index = first_part + (j << way_bits);
        const auto row = static_cast<uint32_t>(index * split_rows);
        lse[j] = index < splits ? __ldcg(lses + row) : -kInfinity;
#pragma unroll
        for (int i = 0; i < kCells; ++i) {
          const float4* cell = outs + i * spacing + uint64_t{row} * static_cast<uint32_t>(row_cells);
          if (index < splits) *reinterpret_cast<float4*>(out[j][i]) = __ldcg(cell);
        }
      }
      sum.add(lse, [&](int j, int i) { return i < 0 ? 1 : out[j][i / 4][i % 4]; });
    }
    if constexpr (kCells == 1) sum_ways(sum, thread, width);
    if (way > 0 || mine >= cells) continue;
    const auto [unit_row, kv_head] = shape.heads.divide(split_row);
    Destination to = problem.result(problem.query_row(part, kv_head, part.row_begin + unit_row));
    if (warms_up) to = {discarded(), nullptr, to.dtype};
    const float factor = sum.total == 0 ? 0 : __fdividef(1, sum.total);
    common::store_runs<kCells, 4>(to, warms_up ? 0 : 4 * (place / kCells), warms_up ? 0 : 4 * spacing,
                                  [&](int cell, int i) { return sum.out[cell][i] * factor; });
    if (place == 0) to.write_lse(sum.running_max + __logf(sum.total));
  }
}

__device__ __forceinline__ void merge_any_slice(const Problem& problem, const WorkList& work,
                                                const Shape& shape, const Part& part, int slice,
                                                bool warms_up) {
  if (part.splits <= kInFlight / 4 && shape.row_cells.value % 4 == 0)
    return merge_slice<4>(problem, work, shape, part, slice, 0, warms_up);
  if (part.splits <= kInFlight / 2) return merge_slice<2>(problem, work, shape, part, slice, 0, warms_up);
  constexpr int kMaxWayBits = 6;  // four cells side by side still fill whole sectors
  merge_slice<1>(problem, work, shape, part, slice,
                 std::min(kMaxWayBits, 32 - __clz((part.splits - 1) / kInFlight)), warms_up);
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    merge_splits_kernel(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work,
                        const __grid_constant__ Shape shape) {
  ptx::let_next_kernel_start();
  // The attention kernel lets this one start only once the plan is whole.
  auto slice = static_cast<int>(blockIdx.x);
  Part part = work.parts[slice];
  const bool used = slice < *work.num_slices;
  uint32_t warms_up = work.shares[work.tiling.teams] <= shape.few_items ? 1 : 0;
  if (!used) {
    if (slice == 0) ptx::wait_for_prior_kernel();  // or later kernels could overtake the attention
    return;
  }
  // Fetching this code takes longer than running it. So while attention still runs, it goes round once
  // without reading or writing results. A block that had to wait for attention's SM has no time for that.
  if (warms_up == 0) ptx::wait_for_prior_kernel();
#pragma unroll 1
  for (;; warms_up = 0) {
    ptx::pin(warms_up);  // or the compiler would give that round a copy of the code
    merge_any_slice(problem, work, shape, part, slice, warms_up != 0);
    if (warms_up != 0) {
      ptx::wait_for_prior_kernel();
      continue;
    }
    slice += static_cast<int>(gridDim.x);
    if (slice >= *work.num_slices) return;
    part = work.parts[slice];
  }
}

}  // namespace

void merge_splits(const Problem& problem, const WorkList& work, Stream stream) {
  constexpr int kMaxBlocksPerSlice = 64;
  constexpr int kBlockCells = 8 * kThreads;  // loads are on average two thirds used
  const Shape shape{Divisor(problem.cache.value_dim() / 4), Divisor(problem.cache.heads),
                    cuda::sm_count() / 2 / (problem.cache.heads * work.tiling.row_tiles)};
  const int cells = work.tiling.unit_rows() * problem.cache.heads * shape.row_cells.value;
  const int per_slice = std::min(kMaxBlocksPerSlice, ceil_div(cells, kBlockCells));
  // Most steps have far fewer slices than there is room for, and a second wave of idle blocks takes time.
  const int at_once = std::max(1, kBlocksPerSm * cuda::sm_count() / per_slice);
  const dim3 blocks(std::min(work.max_slices, at_once), per_slice);
  cuda::launch(merge_splits_kernel, {blocks, kThreads, 0, stream, true}, problem, work, shape);
}

}  // namespace latens::portable
