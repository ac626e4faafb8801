// The entries kernel's two summing warpgroups. Each multiplies the probabilities by half of the channels, and
// writes those. They also load the queries.
#pragma once

#include <functional>

#include "cuda/ptx/load_store.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/attention/entries/stage.cuh"

namespace latens::sm90::entries {

class Summer {
  static constexpr DType kType = DType::kBFloat16;
  using Sums = float[kHalf / 2];

 public:
  __device__ Summer(const EntryAttention& problem, const Work& work, const void* queries, Shared& shared,
                    int warp)
      : problem_(problem), work_(work), queries_(queries), shared_(shared), warp_(warp) {}

  __device__ void run() const {
    const auto blocks = static_cast<int>(gridDim.x);
    unsigned tile = 0;
    load_queries(static_cast<int>(blockIdx.x));
    for (auto index = static_cast<int>(blockIdx.x); index < work_.items; index += blocks) {
      Sums out = {};
      for (bool ends = false; !ends; ++tile) {
        shared_.scored.wait(tile);
        const Probabilities& given = shared_.probabilities[tile % kStages];
        const float2 rescales = given.rescales[thread_number() / 4];
        ends = ptx::uniform(given.ends_item) != 0;
        if (ends) load_queries(index + blocks);  // this item's are done with
        if (__any_sync(~0U, rescales.x != 1 || rescales.y != 1)) scale(out, rescales);
        start_product(out, tile);
        const float2 normalizers = ends ? finish(index, given) : float2{};
        ptx::wgmma_wait<0>();
        ptx::pin(out);
        shared_.summed.arrive(tile);
        if (ends) scale(out, normalizers);
      }
      work_.splits.value > 1 ? store_partial(out, index) : store(out, work_.at(index));
    }
  }

 private:
  __device__ static void scale(Sums& out, float2 by_row) {
#pragma unroll
    for (int i = 0; i < kHalf / 2; ++i) out[i] *= i / 2 % 2 == 0 ? by_row.x : by_row.y;
  }

  // It also asks L2 for the slots of the item after.
  __device__ void load_queries(int index) const {
    if (warp_ == 0 && index < work_.items && ptx::elect_one()) {
      const Item item = work_.at(index);
      shared_.queries_full.arrive_expecting(Layout::kBytes);
      ptx::tma_load(shared_.queries.address(), queries_, {0, item.first_head, 0, item.token},
                    shared_.queries_full, ptx::Eviction::kFirst);
      if (const int next = index + static_cast<int>(gridDim.x); next < work_.items) {
#pragma unroll 1
        for (const SlotList& list : problem_.lists)
          ptx::tma_prefetch_1d(list.slots.at(work_.at(next).token, 0), list.k * int{sizeof(int)});
      }
    }
    __syncwarp();
  }

  __device__ void start_product(Sums& out, unsigned tile) const {
    const Tile& keys = shared_.keys[tile % kStages];
    const auto& probs = shared_.probabilities[tile % kStages].matrix;
    ptx::pin(out);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kTileKeys / 16; ++i) {
      // In a block of 512 threads, ptxas refuses one wgmma on all 128 sums.
      auto& quarter = *reinterpret_cast<float (*)[kHalf / 4]>(out + i % 2 * kHalf / 4);
      ptx::wgmma<kType, true>(quarter, probs.columns(i / 2), keys.values(warp_ / 4, i % 2, i / 2));
    }
    ptx::wgmma_commit();
  }

  // Writes the lse of this thread's two rows, and returns the factors of their sums.
  __device__ float2 finish(int index, const Probabilities& given) const {
    Row rows[2];
    given.rows[thread_number()].read(rows);
    return {finish_row(index, rows[0], 0), finish_row(index, rows[1], 1)};
  }

  __device__ float finish_row(int index, Row& row, int which) const {
    row.reduce([](float part) { return common::across_lanes<1, 4>(part, std::plus{}); });
    const int number = 16 * (warp_ % 4) + 8 * which + ptx::fresh_lane() / 4;
    const bool writes = warp_ < 4 && ptx::fresh_lane() % 4 == 0;
    if (work_.splits.value > 1) {
      if (writes) work_.partial_lse[index * kTileHeads + number] = row.lse();
      return row.normalizer();
    }
    const Item item = work_.at(index);
    const int head = item.first_head + number;
    const auto [of_keys, lse] = problem_.with_sink(smaller(head, problem_.heads - 1), row.lse());
    if (writes && head < problem_.heads) *reinterpret_cast<float*>(problem_.lse.at(item.token, head)) = lse;
    return row.normalizer() * of_keys;
  }

  __device__ void store_partial(const Sums& out, int index) const {
    float4* partial = work_.partial_out + int64_t{index} * kPartialFours;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (work_.at(index).first_head + 16 * (warp_ % 4) + 8 * row >= problem_.heads) return;
#pragma unroll
      for (int i = 0; i < kHalf / 16; ++i) {
        const float* four = out + 8 * i + 2 * row;
        partial[partial_place(warp_, row, i, ptx::fresh_lane())] = {four[0], four[1], four[4], four[5]};
      }
    }
  }

  // Eight rows of 64 channels at a time.
  __device__ void store(const Sums& out, const Item& item) const {
    using Staged = common::Swizzled<Layout::kSpan, 8>;
    std::byte* staged = shared_.outputs[warp_];
    const int lane = ptx::fresh_lane();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int first_head = item.first_head + 16 * (warp_ % 4) + 8 * row;
      if (first_head >= problem_.heads) return;
      const int head = first_head + lane / 8;
      std::byte* to = problem_.out.at(item.token, head) + 2 * kHalf * (warp_ / 4) + lane % 8 * 16;
#pragma unroll
      for (int panel = 0; panel < kHalf / 64; ++panel) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto pair = [&](int octet) {
            const float* two = out + 32 * panel + 16 * half + 4 * octet + 2 * row;
            return common::pack<kType>(two[0], two[1]);
          };
          ptx::store_matrices(ptx::shared_address(staged) + Staged::at(lane % 8, 64 * half + lane / 8 * 16),
                              {pair(0), pair(1), pair(2), pair(3)});
        }
        __syncwarp();
        uint4 lines[2];
#pragma unroll
        for (int i = 0; i < 2; ++i)
          lines[i] = *reinterpret_cast<const uint4*>(staged + Staged::at(4 * i + lane / 8, lane % 8 * 16));
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (head + 4 * i < problem_.heads)
            __stcs(reinterpret_cast<uint4*>(to + 4 * i * problem_.out.head_stride + panel * Layout::kSpan),
                   lines[i]);
        }
      }
    }
  }

  const EntryAttention& problem_;
  const Work& work_;
  const void* queries_;  // their tensor map
  Shared& shared_;
  int warp_;  // of both warpgroups
};

}  // namespace latens::sm90::entries
