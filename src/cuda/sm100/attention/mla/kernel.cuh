// The MLA kernel, and its row of the kernel table.
#pragma once

#include "cuda/sm100/attention/mla/mma.cuh"
#include "cuda/sm100/attention/mla/softmax_warpgroup.cuh"

namespace latens::sm100 {

// With `paired`, blocks come in clusters of two that take neighbouring row tiles, and each fetches half of a
// tile for both.
template <class Shared>
__global__ void __launch_bounds__(WarpRoles<Shared::kFormat>::kThreads, 1)
    mla_attention(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work,
                  const __grid_constant__ common::TensorMaps tma, bool paired) {
  using Warps = WarpRoles<Shared::kFormat>;
  using Layout = typename Shared::Layout;
  constexpr int kKeys = Shared::kKeys;
  constexpr int kHalf = kKeys / 2;
  if (common::leaves_at_once(problem, work)) return;
  auto& shared = common::shared_memory<Shared>();
  run_block(shared, paired, [&](int warp, uint32_t columns) {
    common::start_kernel();
    const int row_tile = static_cast<int>(blockIdx.x);
    const int rank = paired ? row_tile % 2 : 0;
    const common::Member member{static_cast<int>(blockIdx.y), 0, row_tile * Shared::kRows,
                                (row_tile - rank) * Shared::kRows};
    common::Tasks tasks(problem, work, member, /*one_head=*/true);
    common::Task task;
    Progress progress;
    if (warp < Warps::kFirstQk) {
      MlaSoftmaxWarpgroup<Shared> softmax(problem, work, shared, columns, warp);
      while (tasks.next(task)) softmax.run(tasks, task);
    } else if (warp < Warps::kFirstPv) {
      MlaMmas<Shared> mmas(shared, columns, warp - Warps::kFirstQk);
      while (tasks.next(task)) progress.for_each_tile<kKeys>(task.item, [&](int) { mmas.score(progress); });
      mmas.finish(0);
    } else if (warp < Warps::kFirstProducer) {
      MlaMmas<Shared> mmas(shared, columns, warp - Warps::kFirstPv);
      while (tasks.next(task)) {
        progress.for_each_tile<kKeys>(
            task.item, [&](int key) { mmas.sum(progress.tiles, key == task.item.key_begin, paired); });
      }
      mmas.finish(1);
    } else {
      const int half = warp - Warps::kFirstProducer;
      const common::Multicast multicast =
          half == rank ? common::Multicast::kReceives : common::Multicast::kSends;
      while (tasks.next(task)) {
        progress.for_each_tile<kKeys>(task.item, [&](int key) {
          const common::Fetch<kHalf> fetch(problem, tma, task.item, key + half * kHalf);
          const std::byte* to = shared.stages[shared.records.wait_empty(progress.tiles)];
          ptx::Barrier& full = shared.records.full(progress.tiles);
          fetch.template rows<Layout>(ptx::shared_address(to) + half * kHalf * Layout::kSpan,
                                      problem.cache.a.codes, 0, 0, full,
                                      paired ? multicast : common::Multicast::kNone);
          fetch.template commit<Layout>(full, 1);
        });
      }
      shared.records.drain(progress.tiles);
    }
  });
}

template <Format kFormat, int kRows>
AttentionKernel mla_kernel() {
  using Shared = MlaShared<kFormat, kRows>;
  static_assert(common::PairFormats::has(kFormat));
  static constexpr common::CacheKind kKind{kFormat, kMlaGeometry};
  static constexpr int kThreads = WarpRoles<kFormat>::kThreads;
  static const std::string name = kKind.kernel_name("sm100_mla", kRows);
  const auto configure = [](const Problem&, int rows) {
    Tiling tiling = team_tiling({.tile_rows = kRows, .tile_keys = Shared::kKeys, .item_cost = 4},
                                cuda::sm_count(), 1, rows);
    tiling.flush_floats =
        tiling.teams * tiling.row_tiles * MlaSoftmaxWarpgroup<Shared>::FlushScratch::kBlockFloats;
    const int resident = cuda::prepare(mla_attention<Shared>, kThreads, kBlockBytes<Shared>);
    return Configuration{tiling, {tiling.teams * tiling.row_tiles, resident, kThreads, kBlockBytes<Shared>}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    const Tiling& tiling = work.tiling;
    const int cluster = tiling.row_tiles % 2 == 0 ? 2 : 1;
    const bool read_once = tiling.row_tiles == cluster && problem.gathered == nullptr;
    cuda::launch(mla_attention<Shared>,
                 {dim3(tiling.row_tiles, tiling.teams), kThreads, kBlockBytes<Shared>, stream, true, cluster},
                 problem, work,
                 common::make_tensor_maps<typename Shared::Layout>(problem, Shared::kKeys / 2, read_once),
                 cluster == 2);
  };
  return {name.c_str(), kRows, [](const Problem& problem) { return kKind.takes(problem.cache); }, configure,
          run};
}

}  // namespace latens::sm100
