// The narrow kernel, which sets its workers and their loaders going, and its row of the kernel table.
#pragma once

#include "cuda/sm90/attention/decode/mainloop.cuh"
#include "cuda/sm90/attention/table.h"

namespace latens::sm90 {

template <class Config>
struct NarrowShared {
  using Worker = NarrowWorker<Config>;
  typename Worker::Stage stages[Config::kWorkers][Worker::kStages];
  typename Worker::Crew crews[Config::kWorkers / Config::kCrew];
  typename Worker::Scratch scratch[Config::kWorkers];
};

template <class Config>
__global__ void __launch_bounds__((Config::kWorkers + 1) * ptx::kWarpgroup, 1)
    narrow_attention(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work,
                     const __grid_constant__ tile::Source source) {
  using Worker = NarrowWorker<Config>;
  constexpr int kWorkers = Config::kWorkers;
  constexpr int kCrew = Config::kCrew;
  auto& shared = tile::shared_memory<NarrowShared<Config>>();
  const int warp = ptx::warp_index();
  const bool loads = warp >= 4 * kWorkers;
  const int worker = loads ? warp % 4 : warp / 4;
  if (loads && worker < kWorkers && threadIdx.x % 32 < Worker::kStages) {
    shared.scratch[worker].full[threadIdx.x % 32].init(1);
    shared.scratch[worker].empty[threadIdx.x % 32].init(4);
    ptx::fence_for_async();
    if (source.box_tokens > 1 && threadIdx.x % 32 < (Worker::Stage::kMla ? 1 : 2)) {
      ptx::prefetch_tensor_map(&source.maps[threadIdx.x % 32]);
    }
  }
  __syncthreads();
  tile::start_kernel();

  // Neighbouring members go to different SMs, so that a small batch spreads out.
  const int heads = Worker::Stage::kMla ? 1 : problem.cache.heads;
  const auto member = tile::Member::numbered(worker / kCrew * gridDim.x + blockIdx.x, work.geometry, heads);
  const auto for_each_task = [&](auto visit) {
    if (worker >= kWorkers || ptx::uniform(member.team >= work.geometry.teams)) return;
    tile::Tasks tasks(problem, work, member, Worker::Stage::kMla);
    for (tile::Task task; tasks.next(task);) visit(tasks, task);
  };
  // Only a 4-bit latent's workers are short of registers, and only its loader can spare them.
  constexpr int kSpared = Worker::Stage::kMla && Config::kFormat == Format::kNVFP4 ? 8 : 0;
  constexpr int kWorkerRegisters = std::array{0, 0, 232, 152, 104}[kWorkers] + kSpared;
  constexpr int kLoaderRegisters = std::array{0, 0, 40, 56, 64}[kWorkers] - kSpared * kWorkers;
  if (loads) {
    if constexpr (kWorkers > 1) ptx::shrink_registers<kLoaderRegisters>();
    tile::RingCursor<Worker::kStages> ring;
    auto& scratch = shared.scratch[worker];
    for_each_task([&](const tile::Tasks&, const tile::Task& task) {
      for (int key = task.item.key_begin + worker % kCrew * tile::kTileKeys; key < task.item.key_end;
           key += kCrew * tile::kTileKeys) {
        const tile::Fetch<tile::kTileKeys> fetch(problem, source, task.item, key);
        scratch.empty[ring.stage].wait(ring.lap ^ 1);
        shared.stages[worker][ring.stage].fill(fetch, problem.cache, task.kv_head, scratch.full[ring.stage]);
        ring.advance();
      }
    });
  } else {
    if constexpr (kWorkers > 1) ptx::grow_registers<kWorkerRegisters>();
    Worker self(problem, shared.stages[worker], shared.scratch[worker], shared.crews[worker / kCrew], warp);
    for_each_task([&](const tile::Tasks& tasks, const tile::Task& task) { self.run(work, tasks, task); });
  }
}

template <class Config>
int narrow_blocks(const Problem& problem, const Geometry& geometry) {
  const int members = geometry.teams * problem.cache.heads * geometry.row_tiles;
  return std::max(cuda::current_device_attribute(cudaDevAttrMultiProcessorCount),
                  ceil_div(members, Config::kWorkers / Config::kCrew));
}

template <class Config>
AttentionKernel narrow_kernel(int most_rows = Config::kRows) {
  using Stage = sm90::Stage<Config::kFormat, Config::kDim>;
  constexpr int kThreads = (Config::kWorkers + 1) * ptx::kWarpgroup;
  constexpr int kBytes = sizeof(NarrowShared<Config>);
  constexpr int kCrews = Config::kWorkers / Config::kCrew;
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
                         .layers = kCrews,
                         .least_share = 5 * kPartialBytes / Stage::kBulkBytes};
    Geometry geometry = team_geometry(tiles, blocks * kCrews, problem.cache.heads, rows);
    geometry.flush_floats =
        narrow_blocks<Config>(problem, geometry) * NarrowWorker<Config>::FlushRoom::kBlockFloats;
    return Configuration{
        geometry, {blocks, cuda::prepare(narrow_attention<Config>, kThreads, kBytes), kThreads, kBytes}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    tile::Source source =
        tile::make_source<typename Stage::Layout>(problem, tile::kTileKeys, work.geometry.row_tiles == 1);
    // One warp issues all of a tile's copies, and for short rows the bulk ones take it longer.
    if (source.box_tokens == 1 && Stage::Layout::kRowBytes < 512) source.box_tokens = 0;
    const dim3 blocks(narrow_blocks<Config>(problem, work.geometry));
    cuda::launch(narrow_attention<Config>, {blocks, kThreads, kBytes, stream, true}, problem, work, source);
  };
  return {name.c_str(), most_rows, supports, configure, run};
}

}  // namespace latens::sm90
