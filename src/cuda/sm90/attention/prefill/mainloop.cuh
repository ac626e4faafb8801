// Per-head attention for 128 query rows: prefill, and whatever shares a batch with it. This is the mainloop
// on 16-bit operands. A tile's scores are under way while the tile before meets its values.
#pragma once

#include <functional>

#include "cuda/sm90/attention/prefill/consumer.cuh"

namespace latens::sm90 {

template <class Config>
class PrefillMainloop {
  static constexpr int kKeys = Config::kKeys;
  using Warp = PrefillConsumer<Config>;
  using Row = common::SoftmaxRow<Config::kType>;
  using Scores = typename Warp::Scores;
  using Out = typename Warp::Out;
  using Probs = uint32_t[kKeys / 16][4];

 public:
  __device__ PrefillMainloop(Warp& warp, const typename Config::Values& values)
      : warp_(warp), values_(values) {}

  __device__ void run(const KeyRange& keys) {
    typename Warp::Queries queries;
    warp_.take_queries(queries);
    unsigned& tile = warp_.tile;
    Out out = {};
    Row rows[2];
    typename Warp::Ending ending;
    if (keys.begin < keys.end) {
      Scores scores = {};
      Probs probs;
      warp_.wait_for(0, tile);
      warp_.multiply_keys(scores, queries);
      await<0>(scores);
      warp_.release(0, tile);
      softmax<false>(scores, keys.begin, rows, probs, out);
      int key = keys.begin + kKeys;
      for (bool more = key < keys.end; more; key += kKeys) {
        more = key + kKeys < keys.end;
        warp_.wait_for(0, ++tile);
        warp_.take_turn();
        warp_.multiply_keys(scores, queries);
        warp_.wait_for(1, tile - 1);
        multiply_values(out, probs, tile - 1);
        warp_.pass_turn();
        await<1>(scores);
        warp_.release(0, tile);
        softmax<true>(scores, key, rows, probs, out);
      }
      warp_.release_queries();
      warp_.wait_for(1, tile);
      multiply_values(out, probs, tile);
#pragma unroll
      for (Row& row : rows)
        row.reduce([](float part) { return common::across_lanes<1, 4>(part, std::plus{}); });
      ending = warp_.conclude(rows);
      await<0>(out);
      warp_.release(1, tile++);
    } else {
      warp_.release_queries();
      ending = warp_.conclude(rows);
    }
    warp_.store(out, ending);
  }

 private:
  __device__ void multiply_values(Out& out, Probs& probs, unsigned tile) const {
    const ptx::Matrix values(ptx::shared_address(values_.tiles[tile % 2]), kKeys * 128, 1024, true);
    ptx::pin(out);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      ptx::wgmma<Config::kType, true>(out, probs[step], values + step * 2048);
    ptx::wgmma_commit();
  }

  // After a task's first tile, the product of the one before with its values is still under way.
  template <bool kLater>
  __device__ void softmax(Scores& scores, int key, Row (&rows)[2], Probs& probs, Out& out) const {
    float factors[2];
    warp_.adjust(scores, key, factors, [&] {
      if constexpr (kLater) await<0>(out);  // frees the probabilities' registers
    });
    float rescales[2];
    // A warp flushes by itself, so it may not wait for the product any sooner than the others do.
    const bool flushes = kLater && warp_.must_flush(key);
    const bool raised =
        !kLater || common::must_raise(scores, common::bounds_of_rows(scores), factors, rows, flushes);
    if (raised) {
      if (flushes) warp_.flush_rows(key, rows);
      common::raise_rows(scores, factors, rows, rescales, [&] { warp_.flush_early(key); });
    }
    const auto exponentiate = [&](int begin, int end) {
#pragma unroll
      for (int i = begin; i < end; ++i) {
        scores[i] = rows[i / 2 % 2].prob(scores[i], factors[i / 2 % 2]);
        rows[i / 2 % 2].total += scores[i];
      }
    };
    // Longer keys leave time for half of the probabilities before the product ends.
    constexpr int kEarly = Config::kDim > Config::kValueDim ? kKeys / 4 : 0;
    exponentiate(0, kEarly);
    if constexpr (kLater) {
      if (kEarly > 0) {
        ptx::pin(scores);
        warp_.wait_for(1, warp_.tile - 1);  // long past, but its branch keeps ptxas from reordering
      }
      await<0>(out);
      warp_.release(1, warp_.tile - 1);
      if (raised) {
        if (flushes) warp_.flush_sums(key, out);
#pragma unroll
        for (int i = 0; i < Config::kValueDim / 2; ++i) out[i] *= rescales[i / 2 % 2];
      }
    }
    exponentiate(kEarly, kKeys / 2);
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2)
      probs[i / 8][i / 2 % 4] = common::pack<Config::kType>(scores[i], scores[i + 1]);
    ptx::pin(probs);
  }

  Warp& warp_;
  const typename Config::Values& values_;
};

}  // namespace latens::sm90
