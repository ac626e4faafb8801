// The narrow kernel as a row of the kernel table.
#pragma once

#include "cuda/sm90/narrow.cuh"
#include "cuda/sm90/table.h"

namespace latens::sm90 {

template <class Config, bool kAlt = false>
AttentionKernel narrow_kernel() {
  using Stage = sm90::Stage<Config::kFormat, Config::kDim>;
  constexpr int kThreads = (Config::kWorkers + 1) * ptx::kWarpgroup;
  constexpr int kBytes = sizeof(NarrowShared<Config>);
  static const std::string name = kernel_name("narrow", Config::kFormat, Config::kDim, Config::kRows);
  const auto supports = [](const Problem& problem) { return (!kAlt || cuda::tune("W", 0) == Config::kWorkers) && takes(problem, Config::kFormat, Config::kDim); };
  const auto configure = [](const Problem& problem, int rows) {
    const int blocks = cuda::current_device_attribute(cudaDevAttrMultiProcessorCount);
    // An item's start and end take a fixed time, in which a worker would read about this many bytes.
    constexpr int kItemBytes = 96 * 1024 / Config::kWorkers;
    const Geometry tiles{.tile_rows = Config::kRows,
                         .tile_keys = tile::kTileKeys,
                         .item_cost = cuda::tune("COST", std::max(1, kItemBytes / Stage::kBulkBytes))};
    return Configuration{team_geometry(tiles, blocks * Config::kWorkers, problem.cache.heads, rows),
                         {blocks, cuda::prepare(narrow_attention<Config>, kThreads, kBytes), kThreads, kBytes}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    const auto source =
        tile::make_source<typename Stage::Layout>(problem.cache, tile::kTileKeys, work.geometry.row_tiles == 1);
    const dim3 blocks(cuda::current_device_attribute(cudaDevAttrMultiProcessorCount));
    cuda::launch(narrow_attention<Config>, {blocks, kThreads, kBytes, stream, true}, problem, work, source);
  };
  return {name.c_str(), Config::kRows, supports, configure, run};
}

}  // namespace latens::sm90
