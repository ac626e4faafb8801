// The narrow kernel as a row of the kernel table.
#pragma once

#include "cuda/sm90/narrow.cuh"
#include "cuda/sm90/table.h"

namespace latens::sm90 {

template <class Config>
AttentionKernel narrow_kernel(int most_rows = Config::kRows) {
  using Stage = sm90::Stage<Config::kFormat, Config::kDim>;
  constexpr int kThreads = (Config::kWorkers + 1) * ptx::kWarpgroup;
  constexpr int kBytes = sizeof(NarrowShared<Config>);
  static const std::string name = kernel_name("narrow", Config::kFormat, Config::kDim, Config::kRows);
  const auto supports = [](const Problem& problem) { return takes(problem, Config::kFormat, Config::kDim); };
  const auto configure = [](const Problem& problem, int rows) {
    const int blocks = cuda::current_device_attribute(cudaDevAttrMultiProcessorCount);
    // An item's start and end take a fixed time, in which a worker would read about this many bytes.
    constexpr int kItemBytes = 160 * 1024 / Config::kWorkers;
    // A split is written and read again, so it should stand for several times its size in keys.
    constexpr int kPartialBytes = Config::kRows * Config::kDim * sizeof(float);
    const Geometry tiles{.tile_rows = Config::kRows,
                         .tile_keys = tile::kTileKeys,
                         .item_cost = std::max(1, kItemBytes / Stage::kBulkBytes),
                         .layers = Config::kWorkers,
                         .least_share = 5 * kPartialBytes / Stage::kBulkBytes};
    return Configuration{
        team_geometry(tiles, blocks * Config::kWorkers, problem.cache.heads, rows),
        {blocks, cuda::prepare(narrow_attention<Config>, kThreads, kBytes), kThreads, kBytes}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    const auto source = tile::make_source<typename Stage::Layout>(problem.cache, tile::kTileKeys,
                                                                  work.geometry.row_tiles == 1);
    const int members = work.geometry.teams * problem.cache.heads * work.geometry.row_tiles;
    const dim3 blocks(std::max(cuda::current_device_attribute(cudaDevAttrMultiProcessorCount),
                               ceil_div(members, Config::kWorkers)));
    cuda::launch(narrow_attention<Config>, {blocks, kThreads, kBytes, stream, true}, problem, work, source);
  };
  return {name.c_str(), most_rows, supports, configure, run};
}

}  // namespace latens::sm90
