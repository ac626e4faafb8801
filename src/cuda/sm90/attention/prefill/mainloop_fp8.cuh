// The prefill kernel's mainloop on E4M3 operands. Hopper's 8-bit accumulator drops bits, so each tile is
// summed afresh and added in float32. That also lets each tile's probabilities have a scale of their own, and
// so all of E4M3's range.
#pragma once

#include <functional>

#include "cuda/sm90/attention/prefill/consumer.cuh"

namespace latens::sm90 {

template <class Config>
class PrefillMainloopFp8 {
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kChunks = Config::kValueDim / 64;  // there are no registers for a second whole output
  static constexpr float kTop = 8;                        // log2 of a tile's largest probability
  static constexpr float kDepth = 40;           // below the row's max logit that a tile's scale may sink
  static constexpr bool kSerial = kChunks > 2;  // nor then for a chunk beside the scores
  static_assert(kStretchKeys % kKeys == 0);
  using Warp = PrefillConsumer<Config>;
  // lse comes from a second sum, of unrounded probabilities, unless the keys' own rounding would drown that.
  using Row = common::SoftmaxRow<DType::kE4M3, !Config::kLooksUp>;
  using Scores = typename Warp::Scores;

  struct State {
    typename Warp::Out out = {};
    Row rows[2];
    float max_logits[2] = {-0x1p126F, -0x1p126F};
    // Of the tile that has yet to meet its values.
    uint32_t probs[kKeys / 32][4];
    float rescales[2];
    float sums[32] = {};
    float totals[4] = {};
  };

 public:
  __device__ PrefillMainloopFp8(Warp& warp, const typename Config::Values& values)
      : warp_(warp), values_(values) {}

  __device__ void run(const KeyRange& keys) {
    typename Warp::Queries queries;
    State state;
    warp_.round_queries(
        queries, [&](const float (&scores)[2], const float4* values) { start(state, scores, values); });
    // The pipeline drains for a flush. A branch for it inside the loop would keep the compiler from
    // interleaving the exponentials with the additions before them.
    int begin = ptx::uniform(keys.begin);
    while (begin < ptx::uniform(keys.end)) {
      const int end = begin + smaller(ptx::uniform(keys.end) - begin, kStretchKeys);
      run_stretch(state, queries, begin, end);
      if (ptx::uniform(keys.end - keys.begin) > kStretchKeys) {
        // A flush at a key from the last tile on brings the flushed sums back.
        const int key = end == ptx::uniform(keys.end) ? end : ptx::uniform(keys.begin);
        warp_.flush_rows(key, state.rows);
        warp_.flush_sums(key, state.out);
      }
      begin = end;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      state.rows[i].exact_total = common::across_lanes<1, 4>(state.rows[i].exact_total, std::plus{});
    warp_.store(state.out, warp_.conclude(state.rows));
  }

 private:
  // The sums begin with the request's first token.
  __device__ static void start(State& state, const float (&scores)[2], const float4* values) {
    using Values = typename Config::Values;
    const int quad = ptx::fresh_lane() % 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Row& row = state.rows[i];
      state.max_logits[i] = fmaxf(state.max_logits[i], scores[i]);
      row.running_max = __fadd_ru(state.max_logits[i], -kTop);
      row.total = row.prob(scores[i]);
      row.exact_total = row.total / 4;  // its lanes are summed at the end
    }
#pragma unroll
    for (int own = 0; own < Config::kValueDim / 4; own += 4) {
      const int run = own / Values::kRun;
      const int first = own % Values::kRun;
      const auto four =
          reinterpret_cast<const Pack<float, 4>*>(values)[((4 * run + quad) * Values::kRun + first) / 4];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        state.out[Values::accumulator(run, first + i / 2) + i % 2 * 2] =
            four.at[i / 2] * state.rows[i % 2].total;
    }
  }

  __device__ void run_stretch(State& state, typename Warp::Queries& queries, int begin, int end) {
    unsigned& tile = warp_.tile;
    Scores own = {};
    Scores& scores = *reinterpret_cast<Scores*>(kSerial ? state.sums : own);
    warp_.wait_for(0, tile);
    warp_.multiply_keys(scores, queries);
    await<0>(scores);
    softmax<false>(state, scores, begin);
    for (int key = begin + kKeys; key < end; key += kKeys) {
      warp_.wait_for(1, tile++);
      warp_.wait_for(0, tile);
      warp_.take_turn();
      start_chunk(state, 0);
      if constexpr (kSerial) {
        later_chunks<0>(state);
        end_chunks(state);
      }
      warp_.multiply_keys(scores, queries);
      if constexpr (!kSerial) later_chunks<1>(state);
      warp_.pass_turn();
      await<kChunks == 2 ? 1 : 0>(scores);
      softmax<!kSerial>(state, scores, key);
    }
    warp_.wait_for(1, tile++);
    start_chunk(state, 0);
    later_chunks<0>(state);
    end_chunks(state);
  }

  // The last chunk also sums the probabilities, against ones, so that they are rounded as the values' are.
  __device__ void start_chunk(State& state, int chunk) const {
    const auto multiply = [&]<bool kFresh>(int step) {
      const ptx::Matrix values = values_.tiles[(warp_.tile - 1) % 2].columns(step) + 64 * 16 * chunk;
      ptx::wgmma<DType::kE4M3, false, kFresh>(state.sums, state.probs[step], values);
      if (chunk == kChunks - 1)
        ptx::wgmma<DType::kE4M3, false, kFresh>(state.totals, state.probs[step], values_.ones.columns(0));
    };
    ptx::wgmma_fence();
    multiply.template operator()<true>(0);
#pragma unroll
    for (int step = 1; step < kKeys / 32; ++step) multiply.template operator()<false>(step);
    ptx::wgmma_commit();
  }

  __device__ static void add_chunk(State& state, int chunk) {
    ptx::pin(state.sums);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      float& out = state.out[32 * chunk + i];
      out = fmaf(out, state.rescales[i / 2 % 2], state.sums[i]);
      ptx::pin(out);
    }
  }

  template <int kPending>
  __device__ void later_chunks(State& state) const {
#pragma unroll
    for (int chunk = 1; chunk < kChunks; ++chunk) {
      ptx::wgmma_wait<kPending>();
      add_chunk(state, chunk - 1);
      start_chunk(state, chunk);
    }
  }

  __device__ void end_chunks(State& state) const {
    await<0>(state.totals);
    warp_.release(1, warp_.tile - 1);
    add_chunk(state, kChunks - 1);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      state.rows[i].total = fmaf(state.rows[i].total, state.rescales[i], state.totals[2 * i]);
  }

  // With kLater, the last chunk of the tile before is still under way.
  template <bool kLater>
  __device__ void softmax(State& state, Scores& scores, int key) const {
    warp_.release(0, warp_.tile);
    float factors[2];
    warp_.adjust(scores, key, factors, [] {});
    if constexpr (!kLater) warp_.hide_first_key(scores, key);
    float largest[2];
    const auto find_largest = [&](auto of_row) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        largest[i] = common::across_lanes<1, 4>(of_row(scores, i) * factors[i], common::Larger{});
    };
    find_largest(common::bound_of_row<kKeys / 2>);
    const auto any_huge = [&] { return fmaxf(fabsf(largest[0]), fabsf(largest[1])) > Row::kHuge; };
    // NOLINTNEXTLINE(clang-diagnostic-bitwise-instead-of-logical): a short circuit would be a branch
    if (__any_sync(~0U, (fminf(largest[0], largest[1]) == 0) | any_huge())) {
      find_largest(common::largest_of_row<kKeys / 2>);
      if (__any_sync(~0U, any_huge())) common::round_scores(scores, factors);
    }
    if constexpr (kLater) end_chunks(state);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Row& row = state.rows[i];
      state.max_logits[i] = fmaxf(state.max_logits[i], largest[i]);
      const float running_max = __fadd_ru(fmaxf(largest[i], state.max_logits[i] - kDepth), -kTop);
      state.rescales[i] = ptx::exp2(row.running_max - running_max);
      row.running_max = running_max;
      row.exact_total *= state.rescales[i];
    }
#pragma unroll
    for (int word = 0; word < kKeys / 8; ++word) {
      Row& row = state.rows[word % 2];
      float four[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        four[j] = row.prob(scores[word / 2 * 8 + word % 2 * 2 + j / 2 * 4 + j % 2], factors[word % 2]);
        row.exact_total += four[j];
      }
      state.probs[word / 4][word % 4] = ptx::fp32_to_e4m3(four);
    }
    ptx::pin(state.probs);
  }

  Warp& warp_;
  const typename Config::Values& values_;
};

}  // namespace latens::sm90
