// The entries kernel's two consumer warpgroups. Each sums half of the channels. The first also finds the
// scores and probabilities, and the second loads the queries.
#pragma once

#include <functional>

#include "cuda/common/attention/dequantize.cuh"
#include "cuda/common/attention/softmax.cuh"
#include "cuda/sm90/attention/entries/stage.cuh"

namespace latens::sm90::entries {

template <int kWarpgroup>
class Consumer {
  static constexpr DType kType = DType::kBFloat16;
  static constexpr bool kScores = kWarpgroup == 0;
  using Row = common::SoftmaxRow<kType>;
  using Scores = float[kTileKeys / 2];
  using Probs = uint32_t[kTileKeys / 16][4];
  using Sums = float[kHalf / 2];

 public:
  __device__ Consumer(const EntryAttention& problem, const Work& work, const void* queries, Shared& shared,
                      int warp)
      : problem_(problem), work_(work), queries_(queries), shared_(shared), warp_(warp) {}

  __device__ void run() {
    unsigned tile = 0;
    uint32_t phase = 0;
    if constexpr (!kScores) load_queries(static_cast<int>(blockIdx.x));
    for (int index = static_cast<int>(blockIdx.x); index < work_.items;
         index += static_cast<int>(gridDim.x), phase ^= 1) {
      Sums out = {};
      Row rows[2];
      if constexpr (kScores) shared_.queries_full.wait(phase);
      for (bool ends = false; !ends; ++tile) {
        Probs probs;
        float2 rescales{1, 1};
        ends = kScores ? find_probabilities(index, tile, rows, probs, rescales)
                       : await_probabilities(tile, rescales);
        if (!kScores && ends) load_queries(index + static_cast<int>(gridDim.x));  // this item's are done with
        if (__any_sync(~0U, rescales.x != 1 || rescales.y != 1)) scale(out, rescales);
        multiply_values(out, probs, tile);
        if (ends) scale(out, shared_.probabilities[tile % kStages].normalizers[quad_number()]);
        shared_.summed.arrive(tile);
      }
      work_.splits.value > 1 ? store_partial(out, index) : store(out, work_.at(index));
    }
  }

 private:
  __device__ static int thread_number() { return ptx::fresh_thread() % ptx::kWarpgroup; }
  __device__ static int quad_number() { return thread_number() / 4; }

  __device__ static void scale(Sums& out, float2 by_row) {
#pragma unroll
    for (int i = 0; i < kHalf / 2; ++i) out[i] *= i / 2 % 2 == 0 ? by_row.x : by_row.y;
  }

  __device__ void load_queries(int index) const {
    if (warp_ == 0 && index < work_.items && ptx::elect_one()) {
      const Item item = work_.at(index);
      shared_.queries_full.arrive_expecting(Layout::kBytes);
      ptx::tma_load(shared_.queries.address(), queries_, {0, item.first_head, 0, item.token},
                    shared_.queries_full, ptx::Eviction::kFirst);
    }
    __syncwarp();
  }

  // These two return whether the tile ends its item.
  __device__ bool await_probabilities(unsigned tile, float2& rescales) const {
    shared_.scored.wait(tile);
    rescales = shared_.probabilities[tile % kStages].rescales[quad_number()];
    return ptx::uniform(shared_.facts[tile % kStages].ends_item) != 0;
  }

  __device__ bool find_probabilities(int index, unsigned tile, Row (&rows)[2], Probs& probs,
                                     float2& rescales) const {
    shared_.dequantized.wait(tile);
    const auto [present, unit, ends_item] = shared_.facts[tile % kStages];
    const Tile& keys = shared_.keys[tile % kStages];
    Scores scores = {};
    ptx::pin(scores);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kEntryDim / 16; ++step)
      ptx::wgmma<kType>(scores, shared_.queries.channels(step), keys.channels(step));
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(scores);

    const bool ends = ptx::uniform(ends_item) != 0;
    if (present != ~uint64_t{0}) mask(scores, present);
    softmax(scores, unit, rows, probs, rescales);
    Probabilities& given = shared_.probabilities[tile % kStages];
    const int lane = ptx::fresh_lane();
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      const auto* row = given.matrix.pairs[2 * step + lane / 16][16 * warp_ + lane % 16];
      ptx::store_matrices(ptx::shared_address(row), probs[step]);
    }
    ptx::fence_proxy_async();
    if (thread_number() % 4 == 0) given.rescales[quad_number()] = rescales;
    if (ends) {
      const float2 normalizers{finish(index, rows[0], 0), finish(index, rows[1], 1)};
      if (thread_number() % 4 == 0) given.normalizers[quad_number()] = normalizers;
    }
    shared_.scored.arrive(tile);
    return ends;
  }

  __device__ static void mask(Scores& scores, uint64_t present) {
    const uint64_t own = present >> 2 * (ptx::fresh_lane() % 4);
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      if ((own >> (i / 4 * 8 + i % 2) & 1) == 0) scores[i] = -kInfinity;
    }
  }

  __device__ void softmax(Scores& scores, float unit, Row (&rows)[2], Probs& probs, float2& rescales) const {
    float factors[2];
    factors[0] = factors[1] = problem_.scale * kLog2E * unit;
    if (common::must_raise(scores, common::bounds_of_rows(scores), factors, rows)) {
      const bool has_sums[] = {rows[0].running_max != Row::kUnset, rows[1].running_max != Row::kUnset};
      float raised[2];
      common::raise_rows(scores, factors, rows, raised, [] {});
      rescales = {has_sums[0] ? raised[0] : 1, has_sums[1] ? raised[1] : 1};
    }
    using Exact = common::ExactDequantizer<kType>;
    const uint32_t units = Exact::twice(unit);
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; i += 2) {
      Row& row = rows[i / 2 % 2];
      const float pair[] = {row.prob(scores[i], factors[0]), row.prob(scores[i + 1], factors[0])};
      row.total += pair[0] + pair[1];
      probs[i / 8][i / 2 % 4] = Exact::product(common::pack<kType>(pair[0], pair[1]), units);
    }
  }

  // Writes the lse of this thread's first or second row, and returns the factor of its sums.
  __device__ float finish(int index, Row& row, int which) const {
    row.reduce([](float part) { return common::across_lanes<1, 4>(part, std::plus{}); });
    const int number = 16 * warp_ + 8 * which + ptx::fresh_lane() / 4;
    const bool writes = ptx::fresh_lane() % 4 == 0;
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

  __device__ void multiply_values(Sums& out, Probs& probs, unsigned tile) const {
    const Tile& keys = shared_.keys[tile % kStages];
    if constexpr (kScores) ptx::pin(probs);
    ptx::pin(out);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kTileKeys / 16; ++i) {
      // In a block of 512 threads, ptxas refuses one wgmma on all 128 sums.
      auto& quarter = *reinterpret_cast<float (*)[kHalf / 4]>(out + i % 2 * kHalf / 4);
      const ptx::Matrix values = keys.values(2 * kWarpgroup + i % 2, i / 2);
      if constexpr (kScores) {
        ptx::wgmma<kType, true>(quarter, probs[i / 2], values);
      } else {
        ptx::wgmma<kType, true>(quarter, shared_.probabilities[tile % kStages].matrix.columns(i / 2), values);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(out);
  }

  __device__ void store_partial(const Sums& out, int index) const {
    float4* partial = work_.partial_out + int64_t{index} * kPartialFours;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (work_.at(index).first_head + 16 * warp_ + 8 * row >= problem_.heads) return;
#pragma unroll
      for (int i = 0; i < kHalf / 16; ++i) {
        const float* four = out + 8 * i + 2 * row;
        partial[partial_place(4 * kWarpgroup + warp_, row, i, ptx::fresh_lane())] = {four[0], four[1],
                                                                                     four[4], four[5]};
      }
    }
  }

  // Eight rows of 64 channels at a time.
  __device__ void store(const Sums& out, const Item& item) const {
    using Staged = common::Swizzled<Layout::kSpan, 8>;
    std::byte* staged = shared_.outputs[4 * kWarpgroup + warp_];
    const int lane = ptx::fresh_lane();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int first_head = item.first_head + 16 * warp_ + 8 * row;
      if (first_head >= problem_.heads) return;
      const int head = first_head + lane / 8;
      std::byte* to = problem_.out.at(item.token, head) + 2 * kHalf * kWarpgroup + lane % 8 * 16;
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
            *reinterpret_cast<uint4*>(to + 4 * i * problem_.out.head_stride + panel * Layout::kSpan) =
                lines[i];
        }
      }
    }
  }

  const EntryAttention& problem_;
  const Work& work_;
  const void* queries_;  // their tensor map
  Shared& shared_;
  int warp_;  // within the warpgroup
};

}  // namespace latens::sm90::entries
