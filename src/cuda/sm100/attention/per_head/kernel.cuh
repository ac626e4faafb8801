// Per-head attention, from decode to prefill, and its row of the kernel table. Queries, scores, probabilities
// and sums all stay in tensor memory. A thread has a whole row, so its softmax needs no other thread.
#pragma once

#include "cuda/sm100/attention/per_head/stage.cuh"

namespace latens::sm100 {

template <Format kFormat_, int kKeyDim_, int kValueDim_>
struct HeadShared {
  static constexpr Format kFormat = kFormat_;
  static constexpr int kKeyDim = kKeyDim_;
  static constexpr int kValueDim = kValueDim_;

  // Tensor memory begins with the sums.
  static constexpr int kQueriesAt = kValueDim;
  static constexpr int kProbsAt = kQueriesAt + kKeyDim / 2;
  static constexpr int kScoresAt = kProbsAt + kTileKeys / 2;

  PlaneRing<kFormat, kKeyDim> keys;
  PlaneRing<kFormat, kValueDim> values;
  Handoffs<smaller((ptx::kTensorColumns - kScoresAt) / kTileKeys, 2)> handoffs;
  uint32_t first_column;

  __device__ void init(bool /*paired*/) {
    keys.init();
    values.init();
    handoffs.init();
  }
};

template <class Shared>
class HeadSoftmaxWarpgroup {
  static constexpr Format kFormat = Shared::kFormat;
  static constexpr DType kType = common::operand_type(kFormat);
  using Row = common::RoundedSumRow<kFormat>;

 public:
  using FlushScratch = common::FlushScratch<4, Shared::kValueDim + common::kRowFloats>;

  __device__ HeadSoftmaxWarpgroup(const Problem& problem, const WorkList& work, Shared& shared,
                                  uint32_t columns, int warp)
      : problem_(problem), work_(work), shared_(shared), columns_(ptx::in_quarter(columns, warp)) {}

  __device__ void run(const common::Tasks& tasks, const common::Task& task) {
    const int index = task.index;
    const int first_key = task.item.key_begin;
    const int own = task.row_begin + static_cast<int>(threadIdx.x);
    float factor = common::factors_for<kFormat, false>(problem_, task.kv_head).score;
    if (first_key < task.item.key_end) {
      const QueryRow origin =
          own < task.row_end ? problem_.source_row(task.item, task.kv_head, own) : QueryRow{};
      const std::byte* query = own < task.row_end ? problem_.q.at(origin.token, origin.head) : nullptr;
      factor *= stage_query<kFormat, Shared::kKeyDim>(columns_ + Shared::kQueriesAt, query, problem_.q.dtype);
      shared_.handoffs.queries.fill(progress_.tasks);
    }
    // A row past the last follows the last, so as not to ask for a mask of its own.
    const int like = smaller(own, task.row_end - 1);
    const KeyRange unmasked = problem_.seen_by_all(task.item, like, like + 1);

    Row row;
    const int end = ptx::uniform(task.item.key_end);
    common::FlushClock clock(ptx::uniform(first_key));
    progress_.for_each_tile(task.item, [&](int key) {
      if (clock.is_due(key)) [[unlikely]] {
        flush(row, clock.has_flushed(), key + kTileKeys >= end);
        clock.reschedule(key, end - kTileKeys);
      }
      float scores[kTileKeys];
      auto& channel = shared_.handoffs.scores;
      ptx::load_lane(scores, columns_ + Shared::kScoresAt + channel.wait_full(progress_.tiles) * kTileKeys);
      channel.release(progress_.tiles);
#pragma unroll
      for (float& score : scores) score *= factor;
      if (problem_.softcap != 0) {
#pragma unroll
        for (float& score : scores) score = common::capped(problem_, score);
      }
      if (problem_.has_tree() && !unmasked.holds(key, kTileKeys)) {
        common::mask_by_tree(scores, problem_, tasks.at(index).item,
                             [&](int i) { return int2{like, key + i}; });
      } else if (!unmasked.holds(key, kTileKeys)) {
#pragma unroll
        for (int i = 0; i < kTileKeys; ++i) scores[i] = unmasked.holds(key + i) ? scores[i] : -kInfinity;
      }
      online_softmax(row, scores, key == first_key, [&] { clock.flush_early(key, end); });
    });
    finish(row, tasks.at(index));
  }

 private:
  __device__ void flush(Row& row, bool has_flushed, bool is_last) {
    const FlushScratch room(work_, ptx::warp_index());
    const float2 factors = common::flush_row(room, Shared::kValueDim, has_flushed, is_last, row);
    shared_.handoffs.probs.wait_empty(progress_.tiles);
    flush_columns(room, has_flushed, is_last, columns_, Shared::kValueDim, [&](int) { return factors; });
  }

  template <class OnUnderflow>
  __device__ void online_softmax(Row& row, const float (&scores)[kTileKeys], bool is_first,
                                 OnUnderflow on_underflow) {
    const auto part = [&](int pair, int half) { return common::largest_of_half(scores, pair, half); };
    const float parts[] = {part(0, 0), part(0, 1), part(1, 0), part(1, 1)};
    const bool raised =
        __any_sync(~0U, row.outgrown_by(fmaxf(fmaxf(parts[0], parts[1]), fmaxf(parts[2], parts[3]))));
    float rescale = 1;
    if (raised) {
      const auto spread = common::ScoreSpread::of(parts[0], parts[1], parts[2], parts[3]);
      rescale = row.raise(spread);
      if (Row::kUnderflows && __any_sync(~0U, spread.exceeds_range())) on_underflow();
    }
    uint32_t pairs[kTileKeys / 2];
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      const float2 exact{row.prob(scores[2 * i]), row.prob(scores[2 * i + 1])};
      pairs[i] = common::pack<kType>(exact.x, exact.y);
      const float2 rounded = common::unpack<kType>(pairs[i]);
      row.template add<kFormat>(exact.x + exact.y, rounded.x + rounded.y, 1);
    }
    shared_.handoffs.probs.wait_empty(progress_.tiles);
    ptx::store_lane(columns_ + Shared::kProbsAt, pairs);
    if (raised && !is_first) {
#pragma unroll 1
      for (int first = 0; first < Shared::kValueDim; first += 16)
        rescale_columns(columns_ + first, [&](int) { return rescale; });
    }
    shared_.handoffs.probs.fill(progress_.tiles);
  }

  __device__ void finish(Row& row, const common::Task& task) {
    const int own = task.row_begin + static_cast<int>(threadIdx.x);
    const bool has_sums = task.item.key_begin < task.item.key_end;
    Destination to{};
    float multiplier = 0;
    if (own < task.row_end) {
      const float rescale = row.add_sink(problem_.sink(task.item, task.kv_head, own));
      multiplier =
          rescale * row.normalizer() * common::factors_for<kFormat, false>(problem_, task.kv_head).out;
      to = problem_.destination(work_, task.item, task.kv_head, own);
      to.write_lse(row.lse());
    }
    shared_.handoffs.probs.wait_empty(progress_.tiles);
#pragma unroll 1
    for (int first = 0; first < Shared::kValueDim; first += 32) {
      float sums[32];
      ptx::load_lane(sums, columns_ + first);
      if (own < task.row_end) {
        common::store_runs<4, 8>(to, first, 8, [&](int run, int channel) {
          const int place = kFormat == Format::kNVFP4 ? channel % 4 * 2 + channel / 4 : channel;
          return has_sums ? sums[8 * run + place] * multiplier : 0;
        });
      }
      __syncwarp();
    }
  }

  const Problem& problem_;
  const WorkList& work_;
  Shared& shared_;
  uint32_t columns_;  // in this warp's quarter
  Progress progress_;
};

template <class Shared>
__device__ __forceinline__ void sum_tile(Shared& shared, uint32_t columns, unsigned use, int warp,
                                         bool is_first) {
  const auto values = ptx::SharedMatrix::swizzled(shared.values.take(use, warp), kPanelBytes);
  if (warp != 0) return;
  shared.handoffs.probs.wait_full(use);
  in_one_lane([&] {
    constexpr ptx::MmaShape kShape{.m = kHeadRows, .n = Shared::kValueDim, .b_transposed = true};
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      ptx::mma(common::operand_type(Shared::kFormat), kShape, columns, columns + Shared::kProbsAt + 8 * step,
               values.at(16 * 128 * step), !is_first || step > 0);
    }
    shared.values.commit(use);
    ptx::commit(shared.handoffs.probs.empty(use));
  });
}

template <class Shared>
__global__ void __launch_bounds__(WarpRoles<Shared::kFormat>::kThreads, 1)
    per_head_attention(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work,
                       const __grid_constant__ common::TensorMaps tma) {
  using Warps = WarpRoles<Shared::kFormat>;
  if (common::leaves_at_once(problem, work)) return;
  auto& shared = common::shared_memory<Shared>();
  run_block(shared, false, [&](int warp, uint32_t columns) {
    common::start_kernel();
    common::Tasks tasks(
        problem, work,
        common::Member::numbered(static_cast<int>(blockIdx.x), work.tiling, problem.cache.heads));
    common::Task task;
    Progress progress;
    const auto for_each_tile = [&](auto visit) {
      while (tasks.next(task)) progress.for_each_tile(task.item, visit);
    };
    if (warp < Warps::kFirstQk) {
      HeadSoftmaxWarpgroup<Shared> softmax(problem, work, shared, columns, warp);
      while (tasks.next(task)) softmax.run(tasks, task);
    } else if (warp < Warps::kFirstPv) {
      for_each_tile([&](int) {
        score_tile(shared.keys, shared.handoffs, progress, warp - Warps::kFirstQk,
                   columns + Shared::kQueriesAt, columns + Shared::kScoresAt);
      });
      shared.keys.drain(progress.tiles);
    } else if (warp < Warps::kFirstProducer) {
      for_each_tile([&](int key) {
        sum_tile(shared, columns, progress.tiles, warp - Warps::kFirstPv, key == task.item.key_begin);
      });
      shared.values.drain(progress.tiles);
    } else if (warp == Warps::kFirstProducer) {
      for_each_tile(
          [&](int key) { shared.keys.fetch(problem, tma, 0, task.item, task.kv_head, key, progress.tiles); });
    } else {
      for_each_tile([&](int key) {
        shared.values.fetch(problem, tma, 1, task.item, task.kv_head, key, progress.tiles);
      });
    }
  });
}

template <Format kFormat, int kKeyDim, int kValueDim = kKeyDim>
AttentionKernel per_head_kernel() {
  using Shared = HeadShared<kFormat, kKeyDim, kValueDim>;
  static_assert(common::HeadFormats::has(kFormat));
  static constexpr common::CacheKind kKind{kFormat, Geometry::per_head(kKeyDim, kValueDim)};
  static constexpr int kThreads = WarpRoles<kFormat>::kThreads;
  static const std::string name = kKind.kernel_name("sm100", kHeadRows);
  const auto configure = [](const Problem& problem, int rows) {
    const int heads = problem.cache.heads;
    Tiling tiling = team_tiling({.tile_rows = kHeadRows, .tile_keys = kTileKeys, .item_cost = 6},
                                cuda::sm_count(), heads, rows);
    tiling.flush_floats =
        tiling.teams * heads * tiling.row_tiles * HeadSoftmaxWarpgroup<Shared>::FlushScratch::kBlockFloats;
    const int resident = cuda::prepare(per_head_attention<Shared>, kThreads, kBlockBytes<Shared>);
    return Configuration{tiling,
                         {tiling.teams * heads * tiling.row_tiles, resident, kThreads, kBlockBytes<Shared>}};
  };
  const auto run = [](const Problem& problem, const WorkList& work, Stream stream) {
    const Tiling& tiling = work.tiling;
    const auto tma =
        common::make_tensor_maps<typename PlaneRing<kFormat, kKeyDim>::Layout,
                                 typename PlaneRing<kFormat, kValueDim>::Layout>(problem, kTileKeys, false);
    const dim3 blocks(tiling.teams * problem.cache.heads * tiling.row_tiles);
    cuda::launch(per_head_attention<Shared>, {blocks, kThreads, kBlockBytes<Shared>, stream, true}, problem,
                 work, tma);
  };
  return {name.c_str(), kHeadRows, [](const Problem& problem) { return kKind.takes(problem.cache); },
          configure, run};
}

}  // namespace latens::sm100
