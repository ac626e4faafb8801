// Block scores: the first half of per-head attention, with a running maximum in place of the softmax.
#include "cuda/common/tma_eligibility.h"
#include "cuda/sm100/attention/attention.h"
#include "cuda/sm100/attention/per_head/stage.cuh"

namespace latens::sm100 {
namespace {

constexpr int kDim = 128;
constexpr int kScoresAt = kDim / 2;  // after the queries
constexpr int kRun = 16;             // keys that share a block

template <Format kFormat>
struct Shared {
  static constexpr int kProducer = WarpRoles<kFormat>::kFirstPv;
  static constexpr int kThreads = 32 * (kProducer + 1);

  PlaneRing<kFormat, kDim> keys;
  Handoffs<4> handoffs;
  uint32_t first_column;

  __device__ void init(bool /*paired*/) {
    keys.init();
    handoffs.init();
  }
};

template <Format kFormat>
__device__ __forceinline__ void score_row(const Scoring& scoring, const ScoringTask& task,
                                          Handoffs<4>& handoffs, Progress& progress, uint32_t columns) {
  const int row = task.item.row_begin + static_cast<int>(threadIdx.x);
  const QueryRow query = scoring.query_row(task.item, task.kv_head, smaller(row, task.item.row_end - 1));
  const float factor =
      stage_query<kFormat, kDim>(columns, scoring.q.at(query.token, query.head), scoring.q.dtype) *
      (scoring.cache.a.global.of(task.kv_head) * common::dequantize_factor(kFormat));
  handoffs.queries.fill(progress.tasks);
  const int seen = row < task.item.row_end ? scoring.keys_of_row(task.item, row) : 0;
  float* const out = scoring.scores_of(query);
  float largest = -kInfinity;
  progress.for_each_tile(task.item, [&](int key) {
    float products[kTileKeys];
    ptx::load_lane(products, columns + kScoresAt + handoffs.scores.wait_full(progress.tiles) * kTileKeys);
    handoffs.scores.release(progress.tiles);
#pragma unroll
    for (int first = 0; first < kTileKeys; first += kRun) {
      const int left = seen - key - first;
      if (left <= 0) break;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i < left) largest = ptx::max_or_nan(largest, products[first + i] * factor);
      }
      const auto [block, offset] = scoring.block.divide(key + first);
      if (offset + kRun < scoring.block.value && left > kRun) continue;
      out[block] = largest;
      largest = -kInfinity;
    }
  });
}

template <Format kFormat>
__global__ void __launch_bounds__(Shared<kFormat>::kThreads, 1)
    block_scores(const __grid_constant__ Scoring scoring, const __grid_constant__ common::TensorMaps tma) {
  auto& shared = common::shared_memory<Shared<kFormat>>();
  run_block(shared, false, [&](int warp, uint32_t columns) {
    ptx::wait_for_prior_kernel();
    ptx::let_next_kernel_start();
    Progress progress;
    const int64_t tasks = scoring.first_tasks[scoring.requests];
#pragma unroll 1
    for (int64_t index = blockIdx.x; index < tasks; index += gridDim.x) {
      const ScoringTask task = scoring.task(index);
      if (task.item.key_end <= task.item.key_begin) continue;
      if (warp < 4) {
        score_row<kFormat>(scoring, task, shared.handoffs, progress, ptx::in_quarter(columns, warp));
        continue;
      }
      progress.for_each_tile(task.item, [&](int key) {
        if (warp == Shared<kFormat>::kProducer) {
          shared.keys.fetch(scoring, tma, 0, task.item, task.kv_head, key, progress.tiles);
        } else {
          score_tile(shared.keys, shared.handoffs, progress, warp - 4, columns, columns + kScoresAt);
        }
      });
    }
    if (warp == 4) shared.keys.drain(progress.tiles);
  });
}

const char* why_not_scored(const Scoring& scoring) {
  const Format format = scoring.cache.format();
  if (scoring.sums_heads) return "it gives block scores alone";
  if (!common::HeadFormats::has(format) || scoring.cache.a.dim != kDim || size_of(scoring.q.dtype) != 2)
    return "it takes 16-bit queries on bf16, fp16, fp8 and nvfp4 at head_dim 128";
  if (scoring.block.value % kRun != 0) return "it takes a block_size that is a multiple of 16";
  return common::why_not_fetched(scoring.cache);
}

ScoringTiling tiling(const Scoring& scoring) {
  return {.token_rows = scoring.group,
          .tile_rows = kHeadRows,
          .grain = std::lcm(kTileKeys, scoring.block.value),
          .least_keys = 32 * kTileKeys,
          .tasks = 64 * cuda::sm_count()};
}

template <Format kFormat>
void launch(const Scoring& scoring, Stream stream) {
  constexpr int kThreads = Shared<kFormat>::kThreads;
  constexpr int kBytes = kBlockBytes<Shared<kFormat>>;
  cuda::prepare(block_scores<kFormat>, kThreads, kBytes);
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(cuda::sm_count(), scoring.max_tasks()));
  cuda::launch(
      block_scores<kFormat>, {dim3(blocks), kThreads, kBytes, stream, /*pdl=*/true}, scoring,
      common::make_tensor_maps<typename PlaneRing<kFormat, kDim>::Layout>(scoring, kTileKeys, false));
}

void run(const Scoring& scoring, Stream stream) {
  common::HeadFormats::dispatch(scoring.cache.format(),
                                [&]<Format kFormat>() { launch<kFormat>(scoring, stream); });
}

}  // namespace

std::span<const ScoringKernel> scoring_kernels() {
  static constexpr ScoringKernel kKernel{"sm100_scores", why_not_scored, tiling, run};
  return {&kKernel, 1};
}

}  // namespace latens::sm100
