// The prefill kernel, which has two consumer warpgroups and one or two producers, and its row of the kernel
// table.
#pragma once

#include "cuda/sm90/attention/prefill/mainloop.cuh"
#include "cuda/sm90/attention/prefill/mainloop_fp8.cuh"
#include "cuda/sm90/attention/prefill/producer.cuh"

namespace latens::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    prefill_attention(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work,
                      const __grid_constant__ common::TensorMaps tma) {
  if (common::leaves_at_once(problem, work)) return;
  auto& shared = common::shared_memory<typename Config::Shared>();
  if (threadIdx.x < 2) {
    PrefillBarriers& barriers = shared.barriers[threadIdx.x];
    for (ptx::Barrier& barrier : barriers.full) barrier.init(4);
    for (ptx::Barrier& barrier : barriers.empty) barrier.init(8);
    for (int i = 0; i < 8; ++i) barriers.codes_full[i / 4][i % 4].init(1);
    threadIdx.x == 0 ? shared.queries_full.init(Config::kSetsUpApart ? 4 : 4 * Config::kProducers)
                     : shared.queries_empty.init(8);
    if (tma.box_tokens != 0) ptx::prefetch_tensor_map(&tma.maps[threadIdx.x]);
  }
  if constexpr (Config::kLooksUp) {
    shared.keys.tables.fill();
    shared.values.tables.fill();
  }
  if constexpr (Config::kFp8Products) {
    if (threadIdx.x < 64)
      shared.values.ones.pairs[threadIdx.x / 32][threadIdx.x / 4 % 8][threadIdx.x % 4] = 0x38383838;
  }
  ptx::fence_proxy_async();
  __syncthreads();
  common::start_kernel();
  const int warp = ptx::warp_index();
  if (warp < 8) {
    ptx::grow_registers<Config::kConsumerRegisters>();
    PrefillConsumer<Config> self(problem, work, shared, warp);
    std::conditional_t<Config::kFp8Products, PrefillMainloopFp8<Config>, PrefillMainloop<Config>> mainloop(
        self, shared.values);
    self.for_each_task([&](const KeyRange& keys) { mainloop.run(keys); });
  } else {
    ptx::shrink_registers<Config::kProducerRegisters>();
    PrefillProducer<Config>(problem, work, tma, shared, warp - 8).run();
  }
}

template <Format kFormat, class Shape, bool kFp8Products = false>
AttentionKernel prefill_kernel() {
  using Config = PrefillConfig<kFormat, Shape, kFp8Products>;
  constexpr int kBytes = sizeof(typename Config::Shared);
  static constexpr common::CacheKind kKind{kFormat, Shape::kGeometry};
  static const std::string name =
      kKind.kernel_name(kFp8Products ? "sm90_prefill_q8" : "sm90_prefill", kPrefillRows);
  const auto supports = [](const Problem& problem) {
    return kKind.takes(problem.cache) && (!kFp8Products || problem.fp8_products);
  };
  const auto configure = [](const Problem& problem, int) {
    const int blocks = cuda::sm_count();
    const Tiling tiling{.tile_rows = kPrefillRows,
                        .tile_keys = Config::kKeys,
                        .teams = std::max(1, blocks / problem.cache.heads),
                        .item_cost = 1,
                        .queued = true,
                        .flush_floats = blocks * Config::FlushScratch::kBlockFloats};
    return Configuration{tiling,
                         {blocks, cuda::prepare(prefill_attention<Config>, Config::kThreads, kBytes),
                          Config::kThreads, kBytes}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    const auto tma =
        common::make_tensor_maps<typename Config::Keys::FetchedLayout,
                                 typename Config::Values::FetchedLayout>(problem, Config::kKeys / 4, false);
    const dim3 blocks(cuda::sm_count());
    cuda::launch(prefill_attention<Config>, {blocks, Config::kThreads, kBytes, stream, true}, problem, work,
                 tma);
  };
  return {.name = name.c_str(),
          .tile_rows = kPrefillRows,
          .suits = supports,
          .configure = configure,
          .run = run,
          .takes_fp8_queries = kFp8Products,
          .transforms = kFp8Products};
}

}  // namespace latens::sm90
