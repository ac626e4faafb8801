#include "cuda/sm90/attention/mla/kernel.cuh"

namespace latens::sm90 {
namespace {

template <Format kFormat>
AttentionKernel mla_kernel() {
  using Shared = MlaShared<kFormat>;
  using Layout = std::conditional_t<Shared::kQuantized, typename Shared::CodeLayout, KeyLayout>;
  constexpr int kBytes = sizeof(Shared);
  static_assert(common::PairFormats::has(kFormat));
  static constexpr common::CacheKind kKind{kFormat, kMlaGeometry};
  static const std::string name = kKind.kernel_name("sm90_mla", kMlaRows);
  const auto supports = [](const Problem& problem) { return kKind.takes(problem.cache); };
  const auto configure = [](const Problem&, int rows) {
    const Tiling tiles{.tile_rows = kMlaRows, .tile_keys = common::kTileKeys, .item_cost = 4};
    Tiling tiling = team_tiling(tiles, cuda::sm_count(), 1, rows);
    tiling.flush_floats = tiling.teams * tiling.row_tiles * MlaFlushScratch::kBlockFloats;
    const int blocks_per_sm = cuda::prepare(mla_attention<kFormat>, kMlaThreads, kBytes);
    return Configuration{tiling, {tiling.teams * tiling.row_tiles, blocks_per_sm, kMlaThreads, kBytes}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    const int row_tiles = work.tiling.row_tiles;
    // Gathered rows cannot be multicast, and peers would only wait for each other.
    const bool paired = !Shared::kQuantized && row_tiles % 2 == 0 && problem.runs.keys.value % kWarpKeys == 0;
    const bool read_once = row_tiles == (paired ? 2 : 1) && problem.gathered == nullptr;
    const auto tma = common::make_tensor_maps<Layout>(problem, kWarpKeys, read_once);
    const dim3 blocks(row_tiles, work.tiling.teams);
    cuda::launch(mla_attention<kFormat>, {blocks, kMlaThreads, kBytes, stream, true, paired ? 2 : 1}, problem,
                 work, tma, paired);
  };
  return {name.c_str(), kMlaRows, supports, configure, run, false, !Shared::kQuantized};
}

}  // namespace

std::vector<AttentionKernel> mla_kernels() {
  return {mla_kernel<Format::kBF16>(), mla_kernel<Format::kFP16>(), mla_kernel<Format::kFP8>(),
          mla_kernel<Format::kFP8Block>(), mla_kernel<Format::kNVFP4>()};
}

}  // namespace latens::sm90
