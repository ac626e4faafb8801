// The tall kernel, in which two warpgroups compute beside those that load, and its row of the kernel table.
#pragma once

#include "cuda/sm90/attention/prefill/mainloop.cuh"
#include "cuda/sm90/attention/prefill/mainloop_fp8.cuh"
#include "cuda/sm90/attention/prefill/producer.cuh"

namespace latens::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    tall_attention(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work,
                   const __grid_constant__ tile::Source source) {
  if (tile::leaves_at_once(problem, work)) return;
  auto& shared = tile::shared_memory<typename Config::Shared>();
  if (threadIdx.x < 2) {
    TallBarriers& barriers = shared.barriers[threadIdx.x];
    for (ptx::Barrier& barrier : barriers.full) barrier.init(4);
    for (ptx::Barrier& barrier : barriers.empty) barrier.init(8);
    for (int i = 0; i < 8; ++i) barriers.codes_full[i / 4][i % 4].init(1);
    threadIdx.x == 0 ? shared.queries_full.init(Config::kSetsUpApart ? 4 : 4 * Config::kLoaders)
                     : shared.queries_empty.init(8);
    if (source.box_tokens != 0) ptx::prefetch_tensor_map(&source.maps[threadIdx.x]);
  }
  if constexpr (Config::kEightBits) {
    if (threadIdx.x < 64)
      shared.values.ones.pairs[threadIdx.x / 32][threadIdx.x / 4 % 8][threadIdx.x % 4] = 0x38383838;
  }
  ptx::fence_for_async();
  __syncthreads();
  tile::start_kernel();
  const int warp = ptx::warp_index();
  if (warp < 8) {
    ptx::grow_registers<Config::kWorkerRegisters>();
    TallWarp<Config> self(problem, work, shared, warp);
    std::conditional_t<Config::kEightBits, Tall8BitSweep<Config>, TallSweep<Config>> sweep(self,
                                                                                           shared.values);
    self.for_each_task([&](const KeyRange& keys) { sweep.run(keys); });
  } else {
    ptx::shrink_registers<Config::kLoaderRegisters>();
    TallLoader<Config>(problem, work, source, shared, warp - 8).run();
  }
}

template <Format kFormat, int kDim, bool kEightBits = false>
AttentionKernel tall_kernel() {
  using Config = Tall<kFormat, kDim, kEightBits>;
  constexpr int kBytes = sizeof(typename Config::Shared);
  static const std::string name = kernel_name(kEightBits ? "tall_q8" : "tall", kFormat, kDim, kTallRows);
  const auto supports = [](const Problem& problem) {
    return takes(problem, kFormat, kDim) && (!kEightBits || problem.q.dtype == DType::kE4M3);
  };
  const auto configure = [](const Problem& problem, int) {
    const int blocks = cuda::current_device_attribute(cudaDevAttrMultiProcessorCount);
    const Geometry geometry{.tile_rows = kTallRows,
                            .tile_keys = Config::kKeys,
                            .teams = std::max(1, blocks / problem.cache.heads),
                            .item_cost = 1,
                            .queued = true,
                            .flush_floats = blocks * Config::FlushRoom::kBlockFloats};
    return Configuration{
        geometry,
        {blocks, cuda::prepare(tall_attention<Config>, Config::kThreads, kBytes), Config::kThreads, kBytes}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    const auto source =
        tile::make_source<typename Config::Keys::FetchedLayout, typename Config::Values::FetchedLayout>(
            problem, Config::kKeys / 4, false);
    const dim3 blocks(cuda::current_device_attribute(cudaDevAttrMultiProcessorCount));
    cuda::launch(tall_attention<Config>, {blocks, Config::kThreads, kBytes, stream, true}, problem, work,
                 source);
  };
  return {name.c_str(), kTallRows, supports, configure, run, kEightBits};
}

}  // namespace latens::sm90
