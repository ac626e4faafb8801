// One softmax over the slots that a token selected of two entry caches, 64 heads at a time. It needs no plan:
// a block's items follow from its number. docs/kernels.md has the timeline of its warpgroups.
#include "cuda/sm90/attention/entries/entries.h"

#include "core/arena.h"
#include "cuda/common/tensor_map.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/sm90/attention/entries/scorer.cuh"
#include "cuda/sm90/attention/entries/summer.cuh"
#include "problems/attention/work_list.h"

namespace latens::sm90 {
namespace entries {
namespace {

constexpr int kThreads = 32 * kSummerWarps + kStages * ptx::kWarpgroup;
constexpr int kMergeThreads = 128;
constexpr int kMostSplits = 32;

__global__ void __launch_bounds__(kThreads, 1)
    entry_attention(const __grid_constant__ EntryAttention problem, const __grid_constant__ Work work,
                    const __grid_constant__ CUtensorMap queries) {
  auto& shared = common::shared_memory<Shared>();
  const int thread = static_cast<int>(threadIdx.x);
  if (thread < kStages) {
    shared.scored.ring[thread].init(4);
    shared.summed.ring[thread].init(kSummerWarps);
  }
  if (thread == 0) {
    shared.queries_full.init(1);
    ptx::prefetch_tensor_map(&queries);
  }
  ptx::fence_proxy_async();
  __syncthreads();
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();

  const int warp = ptx::warp_index();
  if (warp < kSummerWarps) {
    ptx::grow_registers<160>();
    Summer(problem, work, &queries, shared, warp).run();
  } else {
    ptx::shrink_registers<96>();
    Scorer(problem, work, shared, (warp - kSummerWarps) / 4, warp % 4).run();
  }
}

// A thread takes the place that a summer's had, in every split.
__global__ void __launch_bounds__(kMergeThreads)
    merge_entry_splits(const __grid_constant__ EntryAttention problem, const __grid_constant__ Work work) {
  const int splits = work.splits.value;
  const int first = static_cast<int>(blockIdx.y) * splits;
  const Item item = work.at(first);
  const int place = static_cast<int>(blockIdx.x * kMergeThreads + threadIdx.x);
  const int lane = place % 32;
  const int sixteen = place / 32 % (kHalf / 16);
  const int eight_rows = place / 32 / (kHalf / 16);  // of the first warpgroup, and then of the second
  const int row = eight_rows % 8 * 8 + lane / 4;
  const int channel = eight_rows / 8 * kHalf + 16 * sixteen + lane % 4 * 2;
  const int head = item.first_head + row;
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();
  if (head >= problem.heads) return;

  constexpr int kAtOnce = 12;
  float largest = -0x1p126F;
  float total = 0;
  float4 sum{};
  for (int batch = first; batch < first + splits; batch += kAtOnce) {
    float lses[kAtOnce];
    float4 fours[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool exists = batch + i < first + splits;
      lses[i] = exists ? work.partial_lse[(batch + i) * kTileHeads + row] : -kInfinity;
      fours[i] = exists ? work.partial_out[int64_t{batch + i} * kPartialFours + place] : float4{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float raised = fmaxf(largest, lses[i]);
      const float old = ptx::exp2((largest - raised) * kLog2E);
      const float weight = ptx::exp2((lses[i] - raised) * kLog2E);
      const auto add = [&](float so_far, float part) { return so_far * old + part * weight; };
      largest = raised;
      total = add(total, 1);
      sum = {add(sum.x, fours[i].x), add(sum.y, fours[i].y), add(sum.z, fours[i].z), add(sum.w, fours[i].w)};
    }
  }
  const auto [of_keys, lse] = problem.with_sink(head, largest + logf(total));
  const float factor = total == 0 ? 0 : of_keys / total;
  auto* pairs = reinterpret_cast<uint32_t*>(problem.out.at(item.token, head)) + channel / 2;
  pairs[0] = common::pack<DType::kBFloat16>(sum.x * factor, sum.y * factor);
  pairs[4] = common::pack<DType::kBFloat16>(sum.z * factor, sum.w * factor);
  if (channel == 0) *reinterpret_cast<float*>(problem.lse.at(item.token, head)) = lse;
}

// Costs are in tiles. Partial results are limited to two for each SM, which is about 35 MB.
int splits_for(int units, int tiles, int sms) {
  constexpr int kItemCost = 1;
  constexpr int kPartialCost = 1;
  constexpr int kMergeCost = 2;
  int best = 1;
  int64_t least = ceil_div(units, sms) * int64_t{tiles + kItemCost};
  for (int splits = 2; splits <= std::min({tiles, kMostSplits, 2 * sms / units}); ++splits) {
    const int rounds = ceil_div(units * splits, sms);
    const int cost = rounds * (ceil_div(tiles, splits) + kItemCost + kPartialCost) + kMergeCost;
    if (cost >= least) continue;
    least = cost;
    best = splits;
  }
  return best;
}

Work work_for(const EntryAttention& problem, Arena& arena) {
  Work work;
  work.head_tiles = Divisor(ceil_div(problem.heads, kTileHeads));
  work.first_tiles = ceil_div(problem.lists[0].k, kTileKeys);
  work.tiles = work.first_tiles + ceil_div(problem.lists[1].k, kTileKeys);
  const int units = problem.tokens * work.head_tiles.value;
  work.splits = Divisor(splits_for(units, work.tiles, cuda::sm_count()));
  work.items = units * work.splits.value;
  work.blocks = Divisor(std::min(work.items, cuda::sm_count()));
  if (work.splits.value == 1) return work;
  work.partial_out = arena.take<float4>(int64_t{work.items} * kPartialFours);
  work.partial_lse = arena.take<float>(int64_t{work.items} * kTileHeads);
  return work;
}

}  // namespace
}  // namespace entries

bool takes(const EntryAttention& problem) {
  const auto is_aligned = [&](const Rows& rows) {
    return common::is_copyable(rows.data,
                               {{problem.tokens, rows.token_stride}, {problem.heads, rows.head_stride}});
  };
  int keys = 0;
  for (const SlotList& list : problem.lists) {
    keys += list.k;
    if (list.k > 0 && common::why_not_fetched(list.cache) != nullptr) return false;
  }
  // Only under a positive scale is the largest product the largest score.
  const bool plain_scale = problem.scale >= 0x1p-60F && problem.scale <= 0x1p60F;
  return problem.tokens > 0 && keys <= kStretchKeys && plain_scale && problem.q.dtype == DType::kBFloat16 &&
         problem.out.dtype == DType::kBFloat16 && is_aligned(problem.q) && is_aligned(problem.out);
}

std::size_t workspace_size(const EntryAttention& problem) {
  Arena arena(nullptr);
  entries::work_for(problem, arena);
  return arena.used();
}

void attend(const EntryAttention& problem, Workspace workspace, Stream stream) {
  using namespace entries;
  Arena arena(workspace.data);
  const Work work = work_for(problem, arena);
  const Rows& q = problem.q;
  const CUtensorMap queries = common::make_tensor_map(q.data, {Layout::kSpan, Layout::kSpan},
                                                      {{problem.heads, q.head_stride, kTileHeads},
                                                       {Layout::kPanels, Layout::kSpan, Layout::kPanels},
                                                       {problem.tokens, q.token_stride, 1}});
  cuda::prepare(entry_attention, kThreads, sizeof(Shared));
  const dim3 blocks(work.blocks.value);
  cuda::launch(entry_attention, {blocks, kThreads, sizeof(Shared), stream, true}, problem, work, queries);
  if (work.splits.value == 1) return;
  const dim3 places(kPartialFours / kMergeThreads, work.items / work.splits.value);
  cuda::launch(merge_entry_splits, {places, kMergeThreads, 0, stream, true}, problem, work);
}

}  // namespace latens::sm90
