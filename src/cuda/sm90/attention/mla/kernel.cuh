// MLA for 64 query rows, where the tensor cores set the pace. The softmax warpgroup holds the queries in
// registers and turns keys into probabilities. Two PV warpgroups each sum half of the output, and between
// sums they are the producers too, and load and dequantize keys: the registers leave no room for a fourth.
// With no queries in shared memory, it holds a third tile.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/load_store.cuh"
#include "cuda/sm90/attention/mla/dequantize.cuh"
#include "cuda/sm90/attention/mla/softmax_warpgroup.cuh"

namespace latens::sm90 {

// `pair_rank` is the block's place in its cluster, or -1 if it has none.
template <class Shared>
class MlaPvWarpgroup {
  static constexpr Format kFormat = Shared::kFormat;
  using CodeLayout = typename Shared::CodeLayout;
  static constexpr int kStages = Shared::kStages;
  static constexpr int kCodeStages = Shared::kCodeStages;

 public:
  __device__ MlaPvWarpgroup(const Problem& problem, const WorkList& work, const common::TensorMaps& tma,
                            Shared& shared, int warp, int pair_rank)
      : problem_(problem), work_(work), tma_(tma), shared_(shared), warp_(warp), pair_rank_(pair_rank) {}

  // Tiles are numbered across tasks. Step n fetches tile n, and does the later stages' work on earlier tiles.
  __device__ void run(common::Tasks& tasks) {
    constexpr int kLag = kStages + int{Shared::kQuantized};
    float out[128] = {};
    int item = 0;
    int key = kQueries;
    const auto next_task = [&] {
      common::Task task;
      if (!tasks.next(task)) return false;
      item = task.index;
      key = kQueries;
      return true;
    };
    if (!next_task()) return;
    for (int step = 0, tiles = INT_MAX - kLag; step < tiles + kLag; ++step) {  // `tiles` is known at the end
      const int finished = step >= kLag ? start_sum(out, step - kLag) : kKeys;
      const Item keys = work_.items[item];
      const common::Fetch<kWarpKeys> fetch(problem_, tma_, keys, std::max(key, 0) + kWarpKeys * warp_);
      const int next_key = key == kQueries ? keys.key_begin : key + common::kTileKeys;
      const bool ends_item = key != kQueries && next_key >= keys.key_end;
      const auto load_and_advance = [&] {
        if (step >= tiles) return;
        load(fetch, step, key == kQueries ? item : kKeys, tasks);
        __syncwarp();
        key = ptx::uniform(next_key);
        if (ptx::uniform(ends_item) && !next_task()) tiles = step + 1;
      };
      if constexpr (kCodeStages > 1) load_and_advance();  // a spare stage lets this hide behind the sum
      ptx::wgmma_wait<0>();
      ptx::pin(out);
      if (step >= kLag) end_sum(out, step - kLag, finished);
      if constexpr (Shared::kQuantized) {
        if (step > 0 && step <= tiles) dequantize(step - 1, tasks);
      }
      if constexpr (kCodeStages <= 1) load_and_advance();
      if (finished >= 0) finish(out, tasks.at(finished));
      __syncwarp();
    }
  }

 private:
  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  __device__ KeyTile& emptied_tile(unsigned index) {
    shared_.emptied[index % kStages].wait(index / kStages % 2 ^ 1);
    return shared_.tiles[index % kStages];
  }

  [[nodiscard]] __device__ std::byte* record(unsigned index, int key) const {
    return shared_.codes + index % kCodeStages * Shared::kCodeBytes + CodeLayout::at(key, 0);
  }

  [[nodiscard]] __device__ std::byte* entry_scales(unsigned index, int key) const {
    return record(index, common::kTileKeys) + key * Shared::kScaleBytes;
  }

  // A selection's table is as long as its keys, and so comes from DRAM. Each thread asks for a sector.
  __device__ void prefetch_table(const Item& item) const {
    const int column = problem_.runs.keys.divide(item.key_begin).quotient + 8 * ptx::fresh_thread();
    if (problem_.selected && column < problem_.pages.stride)
      ptx::prefetch_to_l2(problem_.pages.data + item.request * problem_.pages.stride + column);
  }

  __device__ void load_queries(const common::Task& task, unsigned index) {
    const int lane = ptx::fresh_lane();
    const int row = kWarpKeys * warp_ + lane / 4;
    const bool present = task.row_begin + row < task.row_end;
    const QueryRow query = present ? problem_.source_row(task.item, 0, task.row_begin + row) : QueryRow{};
    prefetch_table(task.item);
    KeyTile& tile = emptied_tile(index);
    const int first_byte = lane % 4 * 16;
    const std::byte* latent = problem_.q.at(query.token, query.head) + first_byte;
    const std::byte* rope = problem_.q_rope.at(query.token, query.head) + first_byte;
    const auto chunk = [&](int byte) {
      constexpr int kFirstPart = 2 * Shared::kGeometry.nope_dim();
      return byte < kFirstPart ? latent + byte : rope + (byte - kFirstPart);
    };
    const uint32_t to = KeyLayout::at(row, first_byte);
    if (__all_sync(~0U, common::is_aligned(latent, 16) && common::is_aligned(rope, 16))) {
      ptx::pin(latent);
#pragma unroll
      for (int byte = 0; byte < 2 * Shared::kGeometry.key_dim; byte += 64)
        ptx::copy_async_or_zero<16>(tile.address() + KeyLayout::moved(to, 0, byte), chunk(byte), present);
    } else {
#pragma unroll 1
      for (int byte = 0; byte < 2 * Shared::kGeometry.key_dim; byte += 64)
        common::copy_chunk(tile.bytes + KeyLayout::moved(to, 0, byte), chunk(byte), present);
    }
    shared_.loaded[index % kStages].hold_for_copies();
    __syncwarp();
    if (lane == 0) shared_.loaded[index % kStages].arrive();
  }

  __device__ void load(const common::Fetch<kWarpKeys>& fetch, unsigned index, int query_item,
                       const common::Tasks& tasks) {
    const Paged& records = problem_.cache.a.codes;
    if constexpr (Shared::kQuantized) {
      ptx::Barrier& loaded = shared_.codes_loaded[index % kCodeStages][warp_];
      shared_.query_item[index % kCodeStages][warp_] = query_item;
      if (query_item == kKeys) {
        fetch.rows<CodeLayout>(ptx::shared_address(record(index, kWarpKeys * warp_)), records, 0, 0, loaded);
        if constexpr (Shared::kIsEntry) {
          fetch.scales<Shared::kScaleBytes>(ptx::shared_address(entry_scales(index, kWarpKeys * warp_)),
                                            problem_.cache.a.scales, 0);
        }
      }
      fetch.commit<CodeLayout>(loaded, query_item == kKeys ? 1 : 0, Shared::kIsEntry);
    } else if (query_item != kKeys) {
      load_queries(tasks.at(query_item), index);
    } else {
      const common::Multicast multicast =
          warp_ % 2 == pair_rank_ ? common::Multicast::kReceives : common::Multicast::kSends;
      ptx::Barrier& loaded = shared_.loaded[index % kStages];
      fetch.rows<typename Shared::FetchedLayout>(emptied_tile(index).address() + warp_ * KeyTile::kEights,
                                                 records, 0, 0, loaded,
                                                 pair_rank_ < 0 ? common::Multicast::kNone : multicast);
      fetch.commit<typename Shared::FetchedLayout>(loaded, 1);
    }
  }

  __device__ void dequantize(unsigned index, const common::Tasks& tasks) {
    shared_.codes_loaded[index % kCodeStages][warp_].wait(index / kCodeStages % 2);
    const int query_item = ptx::uniform(shared_.query_item[index % kCodeStages][warp_]);
    if (query_item != kKeys) return load_queries(tasks.at(query_item), index);
    const int place = ptx::fresh_lane();
    const int key = kWarpKeys * warp_ + place % kWarpKeys;
    if constexpr (Shared::kSpread) {
      RecordDequantizer<Shared>(record(index, key), emptied_tile(index))
          .run(key, place / kWarpKeys, entry_scales(index, key), shared_.scales[index % kStages]);
    } else {
      dequantize_mxfp8<Shared>(record(index, key), entry_scales(index, key), emptied_tile(index), key,
                               place / kWarpKeys);
    }
    ptx::fence_proxy_async();
    __syncwarp();
    if (lane() == 0) shared_.loaded[index % kStages].arrive();
  }

  __device__ static void scale(float (&out)[128], float2 by_row) {
#pragma unroll
    for (int i = 0; i < 128; ++i) out[i] *= i / 2 % 2 == 0 ? by_row.x : by_row.y;
  }

  // See MlaSoftmaxWarpgroup::flush.
  __device__ void flush(float (&out)[128], unsigned stage, bool is_last) const {
    common::flush_sums_behind(
        MlaFlushScratch(work_, warp_), static_cast<int>(stage), is_last, out,
        [&](int i) { return MlaFlushScratch(work_, warp_ % 4 + 4 * i).from(kFlushedRow); });
  }

  // See BlockScales.
  __device__ void apply_mantissas(unsigned stage) {
    const int key = kWarpKeys * warp_ + lane() % kWarpKeys;
    const int quarter = lane() / kWarpKeys;
    const __half2 mantissa = __float2half2_rn(shared_.scales[stage].mantissas[quarter][key]);
#pragma unroll 1
    for (int byte = 0; byte < 256; byte += 8) {
      auto& pairs =
          *reinterpret_cast<uint2*>(shared_.tiles[stage].bytes + KeyLayout::at(key, 256 * quarter + byte));
      pairs = {common::times(pairs.x, mantissa), common::times(pairs.y, mantissa)};
    }
    ptx::fence_proxy_async();
    ptx::warpgroup_sync(2, 2);
  }

  // Returns the tile's `finished_item`.
  __device__ int start_sum(float (&out)[128], unsigned index) {
    const unsigned stage = index % kStages;
    shared_.probs_full[stage].wait(index / kStages % 2);
    const int finished = ptx::uniform(shared_.finished_item[stage]);
    const float2 rescales = shared_.rescales[stage][threadIdx.x / 4 % 32];
    if (finished == kQueries) return finished;
    if (__any_sync(~0U, rescales.x * rescales.y != 1)) {
      if (__any_sync(~0U, signbit(rescales.x))) [[unlikely]]
        flush(out, stage, finished >= 0);
      scale(out, {fabsf(rescales.x), rescales.y});
    }
    if (kFormat == Format::kFP8Block && ptx::uniform(shared_.scales[stage].any_mantissas()))
      apply_mantissas(stage);
    const KeyTile& tile = shared_.tiles[stage];
    ptx::pin(out);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      ptx::wgmma<common::operand_type(kFormat), true>(out, tile.probs(step), tile.values(warp_ / 4, step));
    }
    ptx::wgmma_commit();
    return finished;
  }

  __device__ void end_sum(float (&out)[128], unsigned index, int finished) {
    const unsigned stage = index % kStages;
    if (finished >= 0) scale(out, shared_.rescales[(index + 1) % kStages][threadIdx.x / 4 % 32]);
    __syncwarp();
    if (lane() == 0) shared_.emptied[stage].arrive();
    if (lane() == 0 && pair_rank_ >= 0) shared_.emptied[stage].arrive_in_block(pair_rank_ ^ 1);
  }

  __device__ void finish(float (&out)[128], const common::Task& task) {
    constexpr int kPairs = Shared::kRunPairs;
    const common::Thread thread{warp_ % 4, ptx::fresh_lane()};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = task.row_begin + 16 * thread.warp + thread.row + 8 * i;
      if (row < task.row_end)
        common::store_runs<32 / kPairs, 2 * kPairs>(
            problem_.destination(work_, task.item, 0, row),
            kLatent / 2 * (warp_ / 4) + 2 * kPairs * thread.quad, 8 * kPairs, [&](int run, int channel) {
              return out[common::spread_accumulator<kFormat>(run, channel) + 2 * i];
            });
    }
    __syncwarp();
#pragma unroll
    for (float& value : out) value = 0;
  }

  const Problem& problem_;
  const WorkList& work_;
  const common::TensorMaps& tma_;
  Shared& shared_;
  int warp_;
  int pair_rank_;
};

inline constexpr int kMlaThreads = 3 * ptx::kWarpgroup;

// With `paired`, blocks come in clusters of two that take neighbouring row tiles and share their loads.
template <class Shared>
__global__ void __launch_bounds__(kMlaThreads, 1)
    mla_attention(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work,
                  const __grid_constant__ common::TensorMaps tma, bool paired) {
  if (common::leaves_at_once(problem, work)) return;
  auto& shared = common::shared_memory<Shared>();
  const int row_tile = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  const int pair_rank = !Shared::kQuantized && paired ? row_tile % 2 : -1;
  if (thread < Shared::kStages) {
    shared.loaded[thread].init(kPvWarps);
    shared.probs_full[thread].init(4);
    shared.emptied[thread].init(pair_rank < 0 ? kPvWarps : 2 * kPvWarps);
  }
  if (thread < kPvWarps * Shared::kCodeStages) {
    shared.codes_loaded[thread / kPvWarps][thread % kPvWarps].init(1);
  }
  if (thread == 0 && tma.box_tokens > 1) ptx::prefetch_tensor_map(&tma.maps[0]);
  ptx::fence_proxy_async();
  pair_rank < 0 ? __syncthreads() : ptx::cluster_sync();
  common::start_kernel();

  const int team = static_cast<int>(blockIdx.y);
  common::Tasks tasks(problem, work,
                      {team, 0, row_tile * kMlaRows, (row_tile - std::max(pair_rank, 0)) * kMlaRows}, true);
  const int warp = ptx::warp_index();
  if (warp < kPvWarps) {
    if constexpr (!Shared::kQuantized) ptx::shrink_registers<160>();
    MlaPvWarpgroup<Shared>(problem, work, tma, shared, warp, pair_rank).run(tasks);
  } else {
    if constexpr (!Shared::kQuantized) ptx::grow_registers<184>();
    MlaSoftmaxWarpgroup<Shared> softmax(problem, shared, warp % 4, tma.box_tokens == 0);
    for (common::Task task; tasks.next(task);) softmax.run(work, tasks, task);
  }
  if (pair_rank >= 0) ptx::cluster_sync();  // the peer may still be arriving on this block's barriers
}

template <Format kFormat, class Shape>
AttentionKernel mla_kernel() {
  using Shared = MlaShared<kFormat, Shape>;
  constexpr int kBytes = sizeof(Shared);
  static constexpr common::CacheKind kKind{kFormat, Shape::kGeometry};
  static const std::string name = kKind.kernel_name("sm90_mla", kMlaRows);
  const auto supports = [](const Problem& problem) { return kKind.takes(problem.cache); };
  const auto configure = [](const Problem&, int rows) {
    const Tiling tiles{.tile_rows = kMlaRows, .tile_keys = common::kTileKeys, .item_cost = 4};
    Tiling tiling = team_tiling(tiles, cuda::sm_count(), 1, rows);
    tiling.flush_floats = tiling.teams * tiling.row_tiles * MlaFlushScratch::kBlockFloats;
    const int blocks_per_sm = cuda::prepare(mla_attention<Shared>, kMlaThreads, kBytes);
    return Configuration{tiling, {tiling.teams * tiling.row_tiles, blocks_per_sm, kMlaThreads, kBytes}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    const int row_tiles = work.tiling.row_tiles;
    // Gathered rows cannot be multicast, and peers would only wait for each other.
    const bool paired = !Shared::kQuantized && row_tiles % 2 == 0 && problem.runs.keys.value % kWarpKeys == 0;
    const bool read_once = row_tiles == (paired ? 2 : 1) && problem.gathered == nullptr;
    const auto tma = common::make_tensor_maps<typename Shared::FetchedLayout>(problem, kWarpKeys, read_once);
    const dim3 blocks(row_tiles, work.tiling.teams);
    cuda::launch(mla_attention<Shared>, {blocks, kMlaThreads, kBytes, stream, true, paired ? 2 : 1}, problem,
                 work, tma, paired);
  };
  return {name.c_str(), kMlaRows, supports, configure, run, false, !Shared::kQuantized};
}

}  // namespace latens::sm90
