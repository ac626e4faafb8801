// The decode kernel, which sets its consumers and their producers going, and its row of the kernel table.
#pragma once

#include "cuda/sm90/attention/decode/mainloop.cuh"
#include "cuda/sm90/attention/table.h"

namespace latens::sm90 {

template <class Config>
struct DecodeShared {
  using Consumer = DecodeConsumer<Config>;
  typename Consumer::Stage stages[Config::kConsumers][Consumer::kStages];
  typename Consumer::Crew crews[Config::kConsumers / Config::kCrew];
  typename Consumer::Scratch scratch[Config::kConsumers];
};

template <class Config>
__global__ void __launch_bounds__((Config::kConsumers + 1) * ptx::kWarpgroup, 1)
    decode_attention(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work,
                     const __grid_constant__ common::TensorMaps tma) {
  using Consumer = DecodeConsumer<Config>;
  constexpr int kConsumers = Config::kConsumers;
  constexpr int kCrew = Config::kCrew;
  auto& shared = common::shared_memory<DecodeShared<Config>>();
  const int warp = ptx::warp_index();
  const bool loads = warp >= 4 * kConsumers;
  const int consumer = loads ? warp % 4 : warp / 4;
  if (warp == 0) common::prefetch_first_tasks(work);
  if (loads && consumer < kConsumers && threadIdx.x % 32 < Consumer::kStages) {
    shared.scratch[consumer].full[threadIdx.x % 32].init(1);
    shared.scratch[consumer].empty[threadIdx.x % 32].init(4);
    ptx::fence_proxy_async();
    if (tma.box_tokens > 1 && threadIdx.x % 32 < (Consumer::Stage::kMla ? 1 : 2)) {
      ptx::prefetch_tensor_map(&tma.maps[threadIdx.x % 32]);
    }
  }
  __syncthreads();
  common::start_kernel();

  // Neighbouring members go to different SMs, so that a small batch spreads out.
  const int heads = Consumer::Stage::kMla ? 1 : problem.cache.heads;
  const auto member = common::Member::numbered(consumer / kCrew * gridDim.x + blockIdx.x, work.tiling, heads);
  const auto for_each_task = [&](auto visit) {
    if (consumer >= kConsumers || ptx::uniform(member.team >= work.tiling.teams)) return;
    common::Tasks tasks(problem, work, member, Consumer::Stage::kMla);
    for (common::Task task; tasks.next(task);) visit(tasks, task);
  };
  // Only a 4-bit latent's consumers are short of registers, and only its producer can spare them.
  constexpr int kSpared = Consumer::Stage::kMla && Config::kFormat == Format::kNVFP4 ? 8 : 0;
  constexpr int kConsumerRegisters = std::array{0, 0, 232, 152, 104}[kConsumers] + kSpared;
  constexpr int kProducerRegisters = std::array{0, 0, 40, 56, 64}[kConsumers] - kSpared * kConsumers;
  if (loads) {
    if constexpr (kConsumers > 1) ptx::shrink_registers<kProducerRegisters>();
    common::RingCursor<Consumer::kStages> ring;
    auto& scratch = shared.scratch[consumer];
    for_each_task([&](const common::Tasks&, const common::Task& task) {
      for (int key = task.item.key_begin + consumer % kCrew * common::kTileKeys; key < task.item.key_end;
           key += kCrew * common::kTileKeys) {
        const common::Fetch<common::kTileKeys> fetch(problem, tma, task.item, key);
        scratch.empty[ring.stage].wait(ring.phase ^ 1);
        shared.stages[consumer][ring.stage].fill(fetch, problem.cache, task.kv_head,
                                                 scratch.full[ring.stage]);
        ring.advance();
      }
    });
  } else {
    if constexpr (kConsumers > 1) ptx::grow_registers<kConsumerRegisters>();
    Consumer self(problem, shared.stages[consumer], shared.scratch[consumer], shared.crews[consumer / kCrew],
                  warp);
    for_each_task([&](const common::Tasks& tasks, const common::Task& task) { self.run(work, tasks, task); });
  }
}

template <class Config>
int decode_blocks(const Problem& problem, const Tiling& tiling) {
  const int members = tiling.teams * problem.cache.heads * tiling.row_tiles;
  return std::max(cuda::sm_count(), ceil_div(members, Config::kConsumers / Config::kCrew));
}

template <class Config>
AttentionKernel decode_kernel(int most_rows = Config::kRows) {
  using Stage = typename DecodeConsumer<Config>::Stage;
  constexpr int kThreads = (Config::kConsumers + 1) * ptx::kWarpgroup;
  constexpr int kBytes = sizeof(DecodeShared<Config>);
  constexpr int kCrews = Config::kConsumers / Config::kCrew;
  static constexpr common::CacheKind kKind{Config::kFormat, Stage::kGeometry, Stage::kInterleaved};
  static const std::string name =
      kKind.kernel_name(Stage::kMla ? "sm90_decode_mla" : "sm90_decode", Config::kRows);
  const auto supports = [](const Problem& problem) { return kKind.takes(problem.cache); };
  const auto configure = [](const Problem& problem, int rows) {
    const int blocks = cuda::sm_count();
    // An item's start and end take a fixed time, in which a consumer would read about this many bytes.
    constexpr int kItemBytes = 160 * 1024 / Config::kConsumers;
    // A split is written and read again, so it should stand for several times its size in keys.
    constexpr int kPartialBytes = Config::kRows * Config::kDim * sizeof(float);
    const Tiling tiles{.tile_rows = Config::kRows,
                       .tile_keys = common::kTileKeys,
                       .item_cost = std::max(1, kItemBytes / Stage::kTmaBytes),
                       .teams_per_sm = kCrews,
                       .least_share = 5 * kPartialBytes / Stage::kTmaBytes};
    Tiling tiling = team_tiling(tiles, blocks * kCrews, problem.cache.heads, rows);
    tiling.flush_floats =
        decode_blocks<Config>(problem, tiling) * DecodeConsumer<Config>::FlushScratch::kBlockFloats;
    return Configuration{
        tiling, {blocks, cuda::prepare(decode_attention<Config>, kThreads, kBytes), kThreads, kBytes}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    const common::TensorMaps tma = Stage::tensor_maps(problem, work.tiling.row_tiles == 1);
    const dim3 blocks(decode_blocks<Config>(problem, work.tiling));
    cuda::launch(decode_attention<Config>, {blocks, kThreads, kBytes, stream, true}, problem, work, tma);
  };
  return {name.c_str(), most_rows, supports, configure, run};
}

}  // namespace latens::sm90
