// An indexer's scores for prefill. A producer warpgroup feeds two consumers from a ring of key tiles. While
// one of those folds its products, the other has the tensor cores.
#include "cuda/ptx/pdl.cuh"
#include "cuda/sm90/indexer/block_scorer.cuh"
#include "cuda/sm90/indexer/scoring.h"
#include "cuda/sm90/indexer/token_scorer.cuh"

namespace latens::sm90 {
namespace {

using namespace scores;

constexpr int kThreads = 3 * ptx::kWarpgroup;

template <template <DType> class Scorer, DType kType, class Coded = common::CodedRun>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_scores(const __grid_constant__ Scoring scoring, const __grid_constant__ common::TensorMaps tma) {
  auto& scorer = common::shared_memory<Scorer<kType>>();
  if (threadIdx.x < kStages) {
    scorer.ring.full[threadIdx.x].init(4);
    scorer.ring.empty[threadIdx.x].init(8);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();
  const int warp = ptx::warp_index();
  if (warp < 8) {
    ptx::grow_registers<224>();
    Cursor cursor;
    for_each_task(scoring, [&](const ScoringTask& task) { scorer.run(scoring, tma, task, cursor, warp); });
  } else {
    ptx::shrink_registers<56>();
    load_keys<kType, Coded>(scoring, tma, scorer.ring, warp - 8);
  }
}

const char* why_not(const Scoring& scoring) {
  const CacheView& cache = scoring.cache;
  if (!common::IndexFormats::has(cache.format())) return "it has no kernel for that format";
  if (cache.a.dim != kDim) return "it takes a head_dim of 128";
  if (scoring.sums_heads && scoring.group > 128) return "it sums up to 128 heads";
  if (!scoring.sums_heads && (scoring.block.value < 16 || kKeys % scoring.block.value != 0))
    return "it takes a block_size of 16, 32, 64 or 128";
  const Rows& q = scoring.q;
  if ((reinterpret_cast<intptr_t>(q.data) | q.token_stride | q.head_stride) % 16 != 0) {
    return "index_q's address and strides must be multiples of 16 bytes";
  }
  return is_16_bit(cache.format()) ? common::why_not_fetched(cache) : nullptr;
}

// Blocks take tasks round-robin, so each block needs many for the last to cost little.
ScoringTiling tiling(const Scoring& scoring) {
  const auto padded = static_cast<int>(std::bit_ceil<unsigned>(std::max(scoring.group, 16)));
  return {scoring.sums_heads ? padded : scoring.group, kRows, kKeys, 16 * kKeys, 64 * cuda::sm_count()};
}

template <template <DType> class Scorer>
auto kernel_for(const Scoring& scoring) -> void (*)(Scoring, common::TensorMaps) {
  if (scoring.cache.format() == Format::kMXFP4)
    return prefill_scores<Scorer, DType::kBFloat16, common::Mxfp4Run>;
  return scoring.q.dtype == DType::kBFloat16 ? prefill_scores<Scorer, DType::kBFloat16>
                                             : prefill_scores<Scorer, DType::kFloat16>;
}

template <template <DType> class Scorer>
void run_with(const Scoring& scoring, Stream stream) {
  constexpr int kBytes = sizeof(Scorer<DType::kBFloat16>);
  const auto kernel = kernel_for<Scorer>(scoring);
  const common::TensorMaps tma = is_16_bit(scoring.cache.format())
                                     ? common::make_tensor_maps<Layout>(scoring, kWarpKeys, false)
                                     : common::TensorMaps{};
  cuda::prepare(kernel, kThreads, kBytes);
  const dim3 grid(static_cast<unsigned>(std::min<int64_t>(scoring.max_tasks(), cuda::sm_count())));
  cuda::launch(kernel, {grid, kThreads, kBytes, stream, /*pdl=*/true}, scoring, tma);
}

void run(const Scoring& scoring, Stream stream) {
  (scoring.sums_heads ? run_with<TokenScorer> : run_with<BlockScorer>)(scoring, stream);
}

}  // namespace

std::span<const ScoringKernel> scoring_kernels() {
  static constexpr ScoringKernel kKernel{"sm90_scores", why_not, tiling, run};
  return {&kKernel, 1};
}

}  // namespace latens::sm90
