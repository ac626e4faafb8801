// The tall kernel as a row of the kernel table.
#pragma once

#include "cuda/sm90/tall.cuh"

namespace latens::sm90 {

template <Format kFormat, int kDim>
AttentionKernel tall_kernel() {
  using Config = Tall<kFormat, kDim>;
  using Keys = typename Config::Keys;
  using Values = typename Config::Values;
  constexpr int kBytes = sizeof(typename Config::Shared);
  static const std::string name = kernel_name("tall", kFormat, kDim, kTallRows);
  const auto supports = [](const Problem& problem) { return takes(problem, kFormat, kDim); };
  const auto configure = [](const Problem& problem, int) {
    const int blocks = cuda::current_device_attribute(cudaDevAttrMultiProcessorCount);
    const Geometry geometry{.tile_rows = kTallRows,
                            .tile_keys = Config::kKeys,
                            .teams = ceil_div(blocks, problem.cache.heads),
                            .item_cost = 1,
                            .queued = true};
    return Configuration{
        geometry,
        {blocks, cuda::prepare(tall_attention<Config>, Config::kThreads, kBytes), Config::kThreads, kBytes}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    const auto source = Keys::kQuantized
                            ? tile::make_source<typename Keys::CodeLayout, typename Values::CodeLayout>(
                                  problem.cache, Keys::kWarpKeys, false)
                            : tile::make_source<typename Keys::Layout, typename Values::Layout>(
                                  problem.cache, Keys::kWarpKeys, false);
    const dim3 blocks(cuda::current_device_attribute(cudaDevAttrMultiProcessorCount));
    cuda::launch(tall_attention<Config>, {blocks, Config::kThreads, kBytes, stream, true}, problem, work,
                 source);
  };
  return {name.c_str(), kTallRows, supports, configure, run};
}

}  // namespace latens::sm90
