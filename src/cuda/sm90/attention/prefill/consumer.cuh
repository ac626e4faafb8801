// A consumer warp of the prefill kernel, but for its mainloop: tasks, queries, scores and results.
#pragma once

#include "cuda/sm90/attention/prefill/queries_fp8.cuh"

namespace latens::sm90 {

template <class Config>
class PrefillConsumer {
  using QueryLayout = typename Config::QueryLayout;
  static constexpr Format kFormat = Config::kFormat;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kSteps = Config::kDim * size_of(Config::kType) / 32;
  static constexpr int kTurns = 2;    // these two named barriers
  static constexpr int kQueries = 4;  // and these two

 public:
  using Queries = uint32_t[Config::kHoldsQueries ? kSteps : 1][4];
  using Scores = float[kKeys / 2];
  using Out = float[Config::kValueDim / 2];

  __device__ PrefillConsumer(const Problem& problem, const WorkList& work, typename Config::Shared& shared,
                             int warp)
      : problem_(problem), work_(work), shared_(shared), warp_(warp) {}

  // Calls attend(keys) for each task in which this warpgroup has rows.
  template <class Attend>
  __device__ void for_each_task(Attend attend) {
    if (warp_ >= 4) ptx::warpgroup_arrive(kTurns);
    for (;; ++count_) {
      shared_.queries_full.wait(count_ % 2);
      if (ptx::uniform(task().kv_head) == kNoTask) return;
      const KeyRange& keys = task().keys;  // read again at each use, which spares a register
      const int rows = ptx::uniform(task().item.row_end - task().item.row_begin);
      if (rows > warp_ / 4 * 64) {
        takes_turns_ = rows > 64;
        unmasked_ = uniform(shared_.unmasked[count_ % 2][warp_]);
        gathers_ = ptx::uniform(task().gathers) != 0;
        clock_ = common::FlushClock(ptx::uniform(keys.begin));
        attend(keys);
      } else {
        release(shared_.queries_empty);
        for (int key = keys.begin; key < keys.end; key += kKeys, ++tile) {
          for (int plane = 0; plane < 2; ++plane) {
            shared_.barriers[plane].full[tile % 2].wait(tile / 2 % 2);
            release(plane, tile);
          }
        }
      }
      __syncwarp();
    }
  }

  // The warpgroups take turns at the tensor cores, as in FlashAttention-3.
  __device__ void take_turn() const {
    if (takes_turns_) ptx::warpgroup_sync(kTurns + warp_ / 4, 2);
  }

  __device__ void pass_turn() const {
    if (takes_turns_) ptx::warpgroup_arrive(kTurns + (warp_ / 4 ^ 1));
  }

  __device__ void wait_for(int plane, unsigned index) const {
    shared_.barriers[plane].full[index % 2].wait(index / 2 % 2);
    const bool as_fetched = (plane == 0 ? Config::Keys::kCodeStages : Config::Values::kCodeStages) == 0;
    if (as_fetched && gathers_) ptx::fence_proxy_async();
  }

  __device__ void release(int plane, unsigned index) const {
    release(shared_.barriers[plane].empty[index % 2]);
  }

  // After a task's last scores.
  __device__ void release_queries() const {
    if constexpr (!Config::kFreesQueries) release(shared_.queries_empty);
  }

  // Brings this warp's rows to the keys' type and order, in place. The factors come out positive, so that a
  // row's largest product is its largest score, and -inf stays so.
  __device__ void take_queries(Queries& queries) {
    const common::Thread thread{warp_, ptx::fresh_lane()};
    const bool negate = ptx::uniform(task().negates) != 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int headroom = 0;
      if (Config::kDequantizes || negate) headroom = convert_row(thread, i, negate);
      factors_[i] = fmaxf(task().score_factor * power_of_two(-headroom), 0x1p-126F);
    }
    if constexpr (Config::kHoldsQueries) {
      __syncwarp();
      const uint32_t first = ptx::shared_address(shared_.queries) +
                             QueryLayout::at(16 * warp_ + thread.lane % 16, thread.lane / 16 * 16);
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        ptx::load_matrices(queries[step], QueryLayout::moved(first, 0, 32 * step));
    }
    finish_queries();
  }

  // The same for FP8 products. Where the first key has a residual, calls start(scores, values) with it.
  template <class Start>
  __device__ void round_queries(Queries& queries, Start start) {
    QueryRounder<Config>(problem_, task(), shared_, warp_).run(queries, factors_, start);
    finish_queries();
  }

  __device__ void multiply_keys(Scores& scores, Queries& queries) const {
    const auto multiply = [&]<bool kFresh>(int step) {
      const ptx::Matrix keys = columns<typename Config::Keys::Layout>(shared_.keys.tiles[tile % 2], step);
      if constexpr (Config::kHoldsQueries) {
        ptx::wgmma<Config::kType, false, kFresh>(scores, queries[step], keys);
      } else {
        using Layout = std::conditional_t<Config::kFp8Products, typename Config::RoundedLayout, QueryLayout>;
        const std::byte* own =
            (Config::kFp8Products ? shared_.rounded : shared_.queries) + warp_ / 4 * 64 * Layout::kSpan;
        ptx::wgmma<Config::kType, false, kFresh>(scores, columns<Layout>(own, step), keys);
      }
    };
    ptx::wgmma_fence();
    multiply.template operator()<true>(0);
#pragma unroll
    for (int step = 1; step < kSteps; ++step) multiply.template operator()<false>(step);
    ptx::wgmma_commit();
  }

  // Applies the softcap and the mask, and gives the factors that then make each row's products its scores.
  template <class BeforeCap>
  __device__ void adjust(Scores& scores, int key, float (&factors)[2], BeforeCap before_cap) const {
    factors[0] = factors_[0];
    factors[1] = factors_[is_16_bit(kFormat) ? 0 : 1];
    if (problem_.softcap != 0) [[unlikely]] {
      before_cap();
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i)
        scores[i] = common::capped(problem_, scores[i] * factors[i / 2 % 2]);
      factors[0] = factors[1] = 1;
    }
    if (!unmasked_.holds(key, kKeys)) [[unlikely]]
      mask(scores, key);
  }

  // After `adjust`, on a tile that may be the first.
  __device__ void hide_first_key(Scores& scores, int key) const {
    if (problem_.residuals && key == 0 && ptx::fresh_lane() % 4 == 0) scores[0] = scores[2] = -kInfinity;
  }

  [[nodiscard]] __device__ bool must_flush(int key) const { return clock_.is_due(key); }
  __device__ void flush_early(int key) {
    clock_.flush_early(ptx::uniform(key), ptx::uniform(task().keys.end));
  }

  // A flush's two halves. The factors wait in memory between them, as there are no registers for them.
  template <class Row>
  __device__ void flush_rows(int key, Row (&rows)[2]) {
    const typename Config::FlushScratch room(work_, warp_);
    const int last = last_tile();
#pragma unroll
    for (int i = 0; i < 2; ++i)
      common::flush_row_ahead(room.from(Config::kValueDim / 2 + Config::kFlushedRowFloats * i), 0,
                              clock_.has_flushed(), ptx::uniform(key) >= last, rows[i]);
    clock_.reschedule(ptx::uniform(key), last);
  }

  __device__ void flush_sums(int key, Out& out) const {
    const typename Config::FlushScratch room(work_, warp_);
    common::flush_sums_behind(room, 0, ptx::uniform(key) >= last_tile(), out, [&](int i) {
      return room.from(Config::kValueDim / 2 + Config::kFlushedRowFloats * i);
    });
  }

  // Where a thread's two rows go, and what their sums lack.
  struct Ending {
    std::byte* outs[2];
    float factors[2];
    DType dtype;
  };

  // Writes `lse`, while the last product is under way. `rows` have been summed across their lanes.
  template <class Row>
  __device__ Ending conclude(Row (&rows)[2]) const {
    const common::Thread thread{warp_, ptx::fresh_lane()};
    Ending ending{{}, {}, task().out_dtype};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const PrefillRow described = describe(thread, i);
      // A row that saw no key may be padding, whose query may hold anything.
      const bool has_offset = Config::kFp8Products && rows[i].total != 0;
      const float offset = has_offset ? shared_.offsets[16 * warp_ + thread.row + 8 * i] : -0.0F;
      const float rescale = rows[i].add_sink(described.sink - offset);
      ending.outs[i] = described.out;
      ending.factors[i] = rescale * rows[i].normalizer() * task().out_factor;
      if (thread.quad == 0) described.destination(ending.dtype).write_lse(rows[i].lse() + offset);
    }
    return ending;
  }

  __device__ void store(const Out& out, const Ending& ending) const {
    const common::Thread thread{warp_, ptx::fresh_lane()};
    if constexpr (is_16_bit(kFormat)) {
      const bool aligned = common::is_aligned(ending.outs[0], 16) && common::is_aligned(ending.outs[1], 16);
      if (__all_sync(~0U, aligned && ending.dtype != DType::kFloat32)) return store_sectors(out, ending);
    }
    constexpr int kRun = Config::Values::kRun;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (ending.outs[i] != nullptr) {
        common::store_runs<Config::kValueDim / 4 / kRun, kRun>(
            {ending.outs[i], nullptr, ending.dtype}, kRun * thread.quad, 4 * kRun, [&](int run, int channel) {
              return out[Config::Values::accumulator(run, channel) + 2 * i] * ending.factors[i];
            });
      }
      __syncwarp();
    }
  }

  unsigned tile = 0;  // counted across tasks

 private:
  [[nodiscard]] __device__ const PrefillTask& task() const { return shared_.tasks[count_ % 4]; }

  __device__ void finish_queries() const {
    if constexpr (Config::kFreesQueries) release(shared_.queries_empty);
    if constexpr (!Config::kHoldsQueries) {
      ptx::fence_proxy_async();
      ptx::warpgroup_sync(kQueries + warp_ / 4);
    }
  }

  [[nodiscard]] __device__ int last_tile() const { return ptx::uniform(task().keys.end) - kKeys; }

  [[nodiscard]] __device__ PrefillRow describe(const common::Thread& thread, int i) const {
    const int index = 16 * warp_ + thread.row + 8 * i;
    if constexpr (Config::kHasRoomForRows) return shared_.rows[count_ % 2][index];
    return {problem_, work_, task(), index};
  }

  __device__ static void release(ptx::Barrier& barrier) {
    __syncwarp();
    if (ptx::elect_one()) barrier.arrive();
  }

  // The 32 bytes from 32 * step on.
  template <class Layout>
  __device__ static ptx::Matrix columns(const std::byte* rows, int step) {
    constexpr int kSpan = Layout::kSpan;
    return ptx::Matrix(ptx::shared_address(rows), 16, 8 * kSpan, true, kSpan) +
           (32 * step / kSpan * Layout::kRows * kSpan + 32 * step % kSpan);
  }

  // Returns the exponent of the power of two by which the row was scaled.
  __device__ int convert_row(const common::Thread& thread, int i, bool negate) const {
    const uint32_t first = QueryLayout::at(16 * warp_ + thread.row + 8 * i, 16 * thread.quad);
    const auto run = [&](int j) {
      return reinterpret_cast<uint4*>(shared_.queries + QueryLayout::moved(first, 0, 64 * j));
    };
    alignas(16) uint32_t runs[kSteps / 2][4];
#pragma unroll
    for (int j = 0; j < kSteps / 2; ++j) *reinterpret_cast<uint4*>(runs[j]) = *run(j);
    int headroom = 0;
    if (Config::kDequantizes && problem_.q.dtype == DType::kBFloat16)
      headroom =
          common::fp16_headroom(common::across_lanes<1, 4>(common::largest_bf16(runs), common::Larger{}));
    const uint32_t signs = negate ? 0x80008000 : 0;
#pragma unroll
    for (int j = 0; j < kSteps / 2; ++j) {
      if constexpr (Config::kDequantizes) common::match_keys<kFormat>(runs[j], problem_.q.dtype, headroom);
      *run(j) = {runs[j][0] ^ signs, runs[j][1] ^ signs, runs[j][2] ^ signs, runs[j][3] ^ signs};
    }
    return headroom;
  }

  __device__ void mask(Scores& scores, int first_key) const {
    const common::Thread thread{warp_, ptx::fresh_lane()};
    const int key = first_key + 2 * thread.quad;
    if (problem_.has_tree()) {
      const int row = task().item.row_begin + 16 * warp_ + thread.row;
      return common::mask_by_tree(scores, problem_, task().item,
                                  [&](int i) { return int2{row + i / 2 % 2 * 8, key + i / 4 * 8 + i % 2}; });
    }
    const KeyRange ranges[] = {describe(thread, 0).visible, describe(thread, 1).visible};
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

  // A thread's channels come in twos. Four lanes swap theirs through shared memory, to store 16 bytes each.
  __device__ void store_sectors(const Out& out, const Ending& ending) const {
    const auto& factors = ending.factors;
    constexpr int kAtOnce = 2 * Config::kOutputRuns;  // each run of 32 channels has two rows
    const common::Thread thread{warp_, ptx::fresh_lane()};
    const auto place = [](int octet, int row) { return 8 * octet + (row + 2 * octet) % 8; };
    uint4* room = shared_.outputs[warp_];
#pragma unroll
    for (int first = 0; first < Config::kValueDim / 32; first += Config::kOutputRuns) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        uint32_t pairs[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int index = 16 * (first + i / 2) + 4 * j + i % 2 * 2;
          pairs[j] =
              common::pack<Config::kType>(out[index] * factors[i % 2], out[index + 1] * factors[i % 2]);
        }
        ptx::store_matrices(ptx::shared_address(room + 32 * i + place(thread.lane / 8, thread.lane % 8)),
                            pairs);
      }
      __syncwarp();
      uint4 octets[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) octets[i] = room[32 * i + place(thread.quad, thread.row)];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        auto* to = reinterpret_cast<uint4*>(ending.outs[i % 2]);
        if (to != nullptr) __stwb(to + 4 * (first + i / 2) + thread.quad, octets[i]);
      }
    }
  }

  const Problem& problem_;
  const WorkList& work_;
  typename Config::Shared& shared_;
  int warp_;            // of both warpgroups' eight
  unsigned count_ = 0;  // of tasks
  bool takes_turns_ = false;
  bool gathers_ = false;
  KeyRange unmasked_{};
  common::FlushClock clock_;
  float factors_[2] = {};
};

template <int kPending, class Sums>
__device__ __forceinline__ void await(Sums& sums) {
  ptx::wgmma_wait<kPending>();
  ptx::pin(sums);
}

}  // namespace latens::sm90
