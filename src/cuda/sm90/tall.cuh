// Per-head attention for 128 query rows: prefill, and whatever shares a batch with it. Two warpgroups
// compute, beside those that load. Each of those runs a tile's softmax while the tile before meets its
// values, and they take turns at the tensor cores, as in FlashAttention-3.
#pragma once

#include <functional>

#include "cuda/sm90/tall_loader.cuh"
#include "cuda/tile/softmax.cuh"

namespace latens::sm90 {

template <class Config>
class TallWorker {
  static constexpr Format kFormat = Config::kFormat;
  static constexpr DType kType = tile::operand_type(kFormat);
  static constexpr bool kQuantized = !tile::is_16_bit(kFormat);
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kSteps = Config::kDim / 16;
  using QueryLayout = typename Config::QueryLayout;
  using Row = tile::SoftmaxRow<kFormat>;
  using Queries = uint32_t[Config::kHoldsQueries ? kSteps : 1][4];
  using Scores = float[kKeys / 2];
  using Weights = uint32_t[kKeys / 16][4];
  using Out = float[Config::kValueDim / 2];

 public:
  __device__ TallWorker(const Problem& problem, const WorkList& work, const tile::Source& source,
                        typename Config::Shared& shared, int warp)
      : problem_(problem), work_(work), source_(source), shared_(shared), warp_(warp) {}

  __device__ void run() {
    if (warp_ >= 4) pass_turn();
    for (uint32_t lap = 0;; lap ^= 1) {
      shared_.queries_full.wait(lap);
      task_ = &shared_.tasks[lap];
      if (task_->kv_head == kNoTask) return;
      const KeyRange keys = task_->keys;
      const int rows = task_->item.row_end - task_->item.row_begin;
      if (rows > warp_ / 4 * 64) {
        attend(task_->item, keys, rows > 64);
      } else {
        release(shared_.queries_empty);
        for (int key = keys.begin; key < keys.end; key += kKeys, ++tile_) {
          for (int plane = 0; plane < 2; ++plane) {
            wait_for(plane, tile_, false);
            release(plane, tile_);
          }
        }
      }
      __syncwarp();
    }
  }

 private:
  __device__ void attend(const Item& item, KeyRange keys, bool takes_turns) {
    Queries queries;
    take_queries(queries);
    const int first_row = item.row_begin + 16 * warp_;
    const KeyRange seen = problem_.seen_by_all(item, first_row, smaller(first_row + 16, item.row_end));
    unmasked_ = seen;
    // Tiles that came by cp.async need a fence before the tensor cores read them.
    const int bulk_begin = source_.box_tokens == 0 ? INT_MAX : problem_.first_used_key(item);
    const int bulk_end = item.key_end;
    const auto gathered = [&](int key) {
      return !kQuantized && (key < bulk_begin || key + kKeys > bulk_end);
    };
    Out out = {};
    Row rows[2];
    if (keys.begin < keys.end) {
      Scores scores;
      Weights weights;
      wait_for(0, tile_, gathered(keys.begin));
      multiply_keys(scores, queries);
      await<0>(scores);
      release(0, tile_);
      softmax<false>(scores, keys.begin, rows, weights, out);
      int key = keys.begin + kKeys;
      for (; key < keys.end; key += kKeys) {
        wait_for(0, ++tile_, gathered(key));
        if (takes_turns) ptx::warpgroup_sync(kTurns + warp_ / 4, 2);
        multiply_keys(scores, queries);
        wait_for(1, tile_ - 1, gathered(key - kKeys));
        multiply_values(out, weights, tile_ - 1);
        if (takes_turns) pass_turn();
        await<1>(scores);
        release(0, tile_);
        softmax<true>(scores, key, rows, weights, out);
      }
      if constexpr (!Config::kHoldsQueries) release(shared_.queries_empty);
      wait_for(1, tile_, gathered(key - kKeys));
      multiply_values(out, weights, tile_);
      await<0>(out);
      release(1, tile_++);
    } else if constexpr (!Config::kHoldsQueries) {
      release(shared_.queries_empty);
    }
    finish(out, rows);
  }

  static constexpr int kTurns = 2;    // these two named barriers
  static constexpr int kQueries = 4;  // and these two

  __device__ void pass_turn() const { ptx::warpgroup_arrive(kTurns + (warp_ / 4 ^ 1)); }

  __device__ void wait_for(int plane, unsigned tile, bool gathered) const {
    shared_.barriers[plane].full[tile % 2].wait(tile / 2 % 2);
    if (gathered) ptx::fence_for_async();
  }

  __device__ static void release(ptx::Barrier& barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier.arrive();
  }

  __device__ void release(int plane, unsigned tile) const {
    release(shared_.barriers[plane].empty[tile % 2]);
  }

  template <int kPending, class Sums>
  __device__ static void await(Sums& sums) {
    ptx::wgmma_wait<kPending>();
    ptx::pin(sums);
  }

  // Brings this warp's rows to the keys' type and order, in place. The factors come out positive, so that a
  // row's largest product is its largest score, and -inf stays so.
  __device__ void take_queries(Queries& queries) {
    const tile::Thread thread{warp_, ptx::fresh_lane()};
    const float factor = tile::factors_for<kFormat, false>(problem_, task_->kv_head).score;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int headroom = 0;
      if (kQuantized || ptx::uniform(factor < 0)) {
        const uint32_t first = QueryLayout::at(16 * warp_ + thread.row + 8 * i, 16 * thread.quad);
        const auto run = [&](int j) {
          return reinterpret_cast<uint4*>(shared_.queries + QueryLayout::moved(first, 0, 64 * j));
        };
        alignas(16) uint32_t runs[kSteps / 2][4];
#pragma unroll
        for (int j = 0; j < kSteps / 2; ++j) *reinterpret_cast<uint4*>(runs[j]) = *run(j);
        if (kQuantized && problem_.q.dtype == DType::kBFloat16) {
          headroom = tile::fp16_headroom(tile::across_lanes<1, 4>(tile::largest_bf16(runs), tile::Larger{}));
        }
#pragma unroll
        for (int j = 0; j < kSteps / 2; ++j) {
          if constexpr (kQuantized) tile::match_keys<kFormat>(runs[j], problem_.q.dtype, headroom);
          const uint32_t signs = factor < 0 ? 0x80008000 : 0;
          *run(j) = {runs[j][0] ^ signs, runs[j][1] ^ signs, runs[j][2] ^ signs, runs[j][3] ^ signs};
        }
      }
      factors_[i] = fmaxf(fabsf(factor) * power_of_two(-headroom), 0x1p-126F);
    }
    if constexpr (Config::kHoldsQueries) {
      __syncwarp();
      const uint32_t first = ptx::shared_address(shared_.queries) +
                             QueryLayout::at(16 * warp_ + thread.lane % 16, thread.lane / 16 * 16);
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        ptx::load_matrices(queries[step], QueryLayout::moved(first, 0, 32 * step));
      release(shared_.queries_empty);
    } else {
      ptx::fence_for_async();
      ptx::warpgroup_sync(kQueries + warp_ / 4);
    }
  }

  // Channels 16 * step to 16 * step + 15 of rows that lie in panels of kRows.
  template <int kRows>
  __device__ static ptx::Matrix channels(const std::byte* rows, int step) {
    return ptx::Matrix(ptx::shared_address(rows), 16, 1024, true) + (step / 4 * kRows * 128 + step % 4 * 32);
  }

  __device__ void multiply_keys(Scores& scores, Queries& queries) const {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i] = 0;
    ptx::pin(scores);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const ptx::Matrix keys = channels<kKeys>(shared_.keys.tiles[tile_ % 2], step);
      if constexpr (Config::kHoldsQueries) {
        ptx::wgmma<kType>(scores, queries[step], keys);
      } else {
        ptx::wgmma<kType>(scores, channels<kTallRows>(shared_.queries + warp_ / 4 * 64 * 128, step), keys);
      }
    }
    ptx::wgmma_commit();
  }

  __device__ void multiply_values(Out& out, Weights& weights, unsigned tile) const {
    const ptx::Matrix values(ptx::shared_address(shared_.values.tiles[tile % 2]), kKeys * 128, 1024, true);
    ptx::pin(out);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      ptx::wgmma<kType, true>(out, weights[step], values + step * 2048);
    ptx::wgmma_commit();
  }

  __device__ void mask(Scores& scores, int first_key) const {
    const tile::Thread thread{warp_, ptx::fresh_lane()};
    const Item item = task_->item;
    const int row = item.row_begin + 16 * warp_ + thread.row;
    const int key = first_key + 2 * thread.quad;
    if (problem_.has_tree()) {
      return tile::mask_by_tree(scores, problem_, item,
                                [&](int i) { return int2{row + i / 2 % 2 * 8, key + i / 4 * 8 + i % 2}; });
    }
    const KeyRange ranges[] = {problem_.visible(item, row), problem_.visible(item, row + 8)};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (i / 4 * 8 + i % 2 >= ranges[i / 2 % 2].end - key) scores[i] = -kInfinity;
    }
    if (first_key >= unmasked_.begin) return;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (i / 4 * 8 + i % 2 < ranges[i / 2 % 2].begin - key) scores[i] = -kInfinity;
    }
  }

  // After a task's first tile, the product of the one before with its values is still under way.
  template <bool kLater>
  __device__ void softmax(Scores& scores, int key, Row (&rows)[2], Weights& weights, Out& out) const {
    float factors[] = {factors_[0], factors_[kQuantized ? 1 : 0]};
    if (problem_.softcap != 0) [[unlikely]] {
      if constexpr (kLater) await<0>(out);  // frees the weights' registers
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i] = tile::capped(problem_, scores[i] * factors[i / 2 % 2]);
      factors[0] = factors[1] = 1;
    }
    if (key < unmasked_.begin || key + kKeys > unmasked_.end) [[unlikely]]
      mask(scores, key);
    float shrinks[2];
    const bool raised = tile::raise_rows(scores, factors, rows, shrinks);
    if constexpr (kLater) {
      await<0>(out);
      release(1, tile_ - 1);
      if (raised) scale(out, shrinks);
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2) {
      Row& row = rows[i / 2 % 2];
      const float first = row.weight(scores[i], factors[i / 2 % 2]);
      const float second = row.weight(scores[i + 1], factors[i / 2 % 2]);
      const uint32_t pair = weights[i / 8][i / 2 % 4] = tile::pack<kType>(first, second);
      row.add(first, tile::unpack<kType>(pair).x, 1);
      row.add(second, tile::unpack<kType>(pair).y, 1);
    }
    ptx::pin(weights);
  }

  __device__ static void scale(Out& out, const float (&by_row)[2]) {
#pragma unroll
    for (int i = 0; i < Config::kValueDim / 2; ++i) out[i] *= by_row[i / 2 % 2];
  }

  __device__ void finish(const Out& out, Row (&rows)[2]) const {
    constexpr int kPairs = kQuantized ? 4 : 1;
    const tile::Thread thread{warp_, ptx::fresh_lane()};
    const Item item = task_->item;
    const float out_factor = tile::factors_for<kFormat, false>(problem_, task_->kv_head).out;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i].reduce([](float part) { return tile::across_lanes<1, 4>(part, std::plus{}); });
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = item.row_begin + 16 * warp_ + thread.row + 8 * i;
      if (row < item.row_end) {
        const float shrink = rows[i].add_sink(problem_.sink(item, task_->kv_head, row));
        const float factor = shrink * rows[i].normalizer() * out_factor;
        const Destination to = problem_.destination(work_, item, task_->kv_head, row);
        if (to.lse != nullptr && thread.quad == 0) *to.lse = rows[i].lse();
        tile::store_runs<Config::kValueDim / 8 / kPairs, 2 * kPairs>(
            to, 2 * kPairs * thread.quad, 8 * kPairs, [&](int run, int channel) {
              return out[tile::spread_accumulator<kFormat>(run, channel) + 2 * i] * factor;
            });
      }
      __syncwarp();
    }
  }

  const Problem& problem_;
  const WorkList& work_;
  const tile::Source& source_;
  typename Config::Shared& shared_;
  int warp_;           // of both warpgroups' eight
  unsigned tile_ = 0;  // counted across tasks
  const TallTask* task_ = nullptr;
  KeyRange unmasked_{};
  float factors_[2] = {};
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    tall_attention(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work,
                   const __grid_constant__ tile::Source source) {
  auto& shared = tile::shared_memory<typename Config::Shared>();
  if (threadIdx.x < 2) {
    TallBarriers& barriers = shared.barriers[threadIdx.x];
    for (ptx::Barrier& barrier : barriers.full) barrier.init(4);
    for (ptx::Barrier& barrier : barriers.empty) barrier.init(8);
    for (ptx::Barrier& barrier : barriers.codes_full) barrier.init(1);
    threadIdx.x == 0 ? shared.queries_full.init(4 * Config::kLoaders) : shared.queries_empty.init(8);
    if (source.box_tokens != 0) ptx::prefetch_tensor_map(&source.maps[threadIdx.x]);
    ptx::fence_for_async();
  }
  __syncthreads();
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();
  const int warp = ptx::warp_index();
  if (warp < 8) {
    ptx::grow_registers<Config::kWorkerRegisters>();
    TallWorker<Config>(problem, work, source, shared, warp).run();
  } else {
    ptx::shrink_registers<Config::kLoaderRegisters>();
    TallLoader<Config>(problem, source, shared, warp - 8).run(work);
  }
}

}  // namespace latens::sm90
