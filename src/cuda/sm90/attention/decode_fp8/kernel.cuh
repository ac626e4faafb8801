// The FP8 decode kernel, which sets its crews and their producers going, and its row of the kernel table.
#pragma once

#include "cuda/sm90/attention/decode_fp8/fetch.cuh"
#include "cuda/sm90/attention/decode_fp8/mainloop.cuh"
#include "cuda/sm90/attention/table.h"

namespace latens::sm90 {

template <class Config>
__global__ void __launch_bounds__((Config::kCrews * Config::kCrew + 1) * ptx::kWarpgroup, 1)
    fp8_decode_attention(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work,
                         const __grid_constant__ common::TensorMaps tma) {
  constexpr int kCrew = Config::kCrew;
  constexpr int kConsumers = Config::kCrews * kCrew;
  if (common::leaves_at_once(problem, work)) return;
  auto& shared = common::shared_memory<typename Config::Shared>();
  const int warp = ptx::warp_index();
  const bool loads = warp >= 4 * kConsumers;
  const int consumer = loads ? warp % 4 : warp / 4;
  const int crew = consumer / kCrew;
  if (warp == 0) common::prefetch_first_tasks(work);
  const int squad = consumer % kCrew / Config::kSquad;
  if (loads && consumer < kConsumers && consumer % Config::kSquad == 0 &&
      threadIdx.x % 32 < Config::kStages) {
    shared.crews[crew].squads[squad].full[threadIdx.x % 32].init(1);
    shared.crews[crew].squads[squad].empty[threadIdx.x % 32].init(1);
    ptx::fence_proxy_async();
    if (tma.box_tokens > 1 && threadIdx.x % 32 < (Config::kMla ? 1 : 2))
      ptx::prefetch_tensor_map(&tma.maps[threadIdx.x % 32]);
  }
  shared.tables.fill();
  __syncthreads();
  common::start_kernel();

  // Neighbouring members go to different SMs, so that a small batch spreads out.
  const int heads = Config::kMla ? 1 : problem.cache.heads;
  const auto member = common::Member::numbered(crew * gridDim.x + blockIdx.x, work.tiling, heads);
  const auto for_each_task = [&](auto visit) {
    if (consumer >= kConsumers || ptx::uniform(member.team >= work.tiling.teams)) return;
    common::Tasks tasks(problem, work, member, Config::kMla);
    for (common::Task task; tasks.next(task);) visit(tasks, task);
  };
  if (loads) {
    ptx::shrink_registers<std::array{0, 0, 40, 56, 64}[kConsumers]>();
    const int first_tile = consumer % Config::kSquad * Config::kTiles;
    auto& barriers = shared.crews[crew].squads[squad];
    common::RingCursor<> ring;
    ring.advance(first_tile, Config::kStages);
    // A warp for each warpgroup. Rounds are whole, with zeros past the last key.
    for_each_task([&](const common::Tasks&, const common::Task& task) {
      for (int key = task.item.key_begin + squad * Config::kRoundKeys; key < task.item.key_end;
           key += Config::kSquads * Config::kRoundKeys) {
#pragma unroll 1
        for (int tile = first_tile; tile < first_tile + Config::kTiles; ++tile) {
          fetch_tile(problem, tma, task, key + tile * common::kTileKeys,
                     shared.stages[crew][squad][ring.stage], barriers.full[ring.stage],
                     [&] { barriers.empty[ring.stage].wait(ring.phase ^ 1); });
          ring.advance(1, Config::kStages);
        }
        ring.advance(Config::kRoundTiles - Config::kTiles, Config::kStages);
      }
    });
  } else {
    ptx::grow_registers<std::array{0, 0, 232, 152, 104}[kConsumers]>();
    Fp8DecodeConsumer<Config> self(problem, shared, {crew, warp % Config::kWarps});
    for_each_task([&](const common::Tasks& tasks, const common::Task& task) { self.run(work, tasks, task); });
  }
}

template <class Config>
AttentionKernel fp8_decode_kernel() {
  using Stage = typename Config::Stage;
  constexpr int kThreads = (Config::kCrews * Config::kCrew + 1) * ptx::kWarpgroup;
  constexpr int kBytes = sizeof(typename Config::Shared);
  static constexpr common::CacheKind kKind{Config::kFormat, Stage::kGeometry, Stage::kInterleaved};
  static const std::string name = kKind.kernel_name(Config::kMla      ? "sm90_decode_q8_mla"
                                                    : Config::kJoined ? "sm90_decode_q8_joined"
                                                                      : "sm90_decode_q8",
                                                    Config::kRows);
  const auto supports = [](const Problem& problem) {
    if constexpr (Config::kJoined) {
      if (!Stage::takes(problem.cache)) return false;
    }
    return problem.fp8_products && kKind.takes(problem.cache);
  };
  const auto configure = [](const Problem& problem, int rows) {
    const int blocks = cuda::sm_count();
    constexpr int kRoundBytes = Config::kRoundTiles * Stage::kTmaBytes;
    // An item's start and end take a fixed time, in which a crew would read about this many bytes.
    constexpr int kItemBytes = 160 * 1024 / Config::kCrews;
    // A split is written and read again, so it should stand for several times its size in keys.
    constexpr int kPartialBytes = Config::kRows * Config::kValueDim * sizeof(float);
    const Tiling tiles{.tile_rows = Config::kRows,
                       .tile_keys = Config::kRoundKeys,
                       .item_cost = std::max(1, kItemBytes / kRoundBytes),
                       .teams_per_sm = Config::kCrews,
                       .least_share = std::max(1, 5 * kPartialBytes / kRoundBytes)};
    return Configuration{
        team_tiling(tiles, blocks * Config::kCrews, problem.cache.heads, rows),
        {blocks, cuda::prepare(fp8_decode_attention<Config>, kThreads, kBytes), kThreads, kBytes}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    const Tiling& tiling = work.tiling;
    const bool read_once = tiling.row_tiles == 1 && problem.gathered == nullptr;
    common::TensorMaps tma = Stage::tensor_maps(problem, read_once);
    const int members = tiling.teams * problem.cache.heads * tiling.row_tiles;
    const dim3 blocks(std::max(cuda::sm_count(), ceil_div(members, Config::kCrews)));
    cuda::launch(fp8_decode_attention<Config>, {blocks, kThreads, kBytes, stream, true}, problem, work, tma);
  };
  return {.name = name.c_str(),
          .tile_rows = Config::kRows,
          .suits = supports,
          .configure = configure,
          .run = run,
          .takes_fp8_queries = true,
          .transforms = true};
}

}  // namespace latens::sm90
