#include "cuda/sm90/attention/mla/kernel.cuh"

namespace latens::sm90 {
namespace {

template <Format kFormat>
AttentionKernel wide_kernel() {
  using Shared = WideShared<kFormat>;
  using Layout = std::conditional_t<Shared::kQuantized, typename Shared::CodeLayout, KeyLayout>;
  constexpr int kBytes = sizeof(Shared);
  static const std::string name = kernel_name("wide", kFormat, kLatent, kWideRows);
  const auto supports = [](const Problem& problem) { return takes(problem, kFormat, kLatent); };
  const auto configure = [](const Problem&, int rows) {
    const Geometry tiles{.tile_rows = kWideRows, .tile_keys = tile::kTileKeys, .item_cost = 4};
    Geometry geometry =
        team_geometry(tiles, cuda::current_device_attribute(cudaDevAttrMultiProcessorCount), 1, rows);
    geometry.flush_floats = geometry.teams * geometry.row_tiles * WideFlushRoom::kBlockFloats;
    const int blocks_per_sm = cuda::prepare(wide_attention<kFormat>, kWideThreads, kBytes);
    return Configuration{geometry,
                         {geometry.teams * geometry.row_tiles, blocks_per_sm, kWideThreads, kBytes}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    const int row_tiles = work.geometry.row_tiles;
    // Gathered rows cannot be multicast, and twins would only wait for each other.
    const bool paired = !Shared::kQuantized && row_tiles % 2 == 0 && problem.runs.keys.value % kWarpKeys == 0;
    const bool read_once = row_tiles == (paired ? 2 : 1) && problem.gathered == nullptr;
    const auto source = tile::make_source<Layout>(problem, kWarpKeys, read_once);
    const dim3 blocks(row_tiles, work.geometry.teams);
    cuda::launch(wide_attention<kFormat>, {blocks, kWideThreads, kBytes, stream, true, paired ? 2 : 1},
                 problem, work, source, paired);
  };
  return {name.c_str(), kWideRows, supports, configure, run, false, !Shared::kQuantized};
}

}  // namespace

std::vector<AttentionKernel> wide_mla_kernels() {
  return {wide_kernel<Format::kBF16>(), wide_kernel<Format::kFP16>(), wide_kernel<Format::kFP8>(),
          wide_kernel<Format::kFP8Block>(), wide_kernel<Format::kNVFP4>()};
}

}  // namespace latens::sm90
