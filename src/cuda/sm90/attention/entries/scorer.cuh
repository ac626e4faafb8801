// The entries kernel's two scoring warpgroups, which take tiles in turn. Each dequantizes its tile, and finds
// the scores and probabilities.
#pragma once

#include "cuda/sm90/attention/entries/loader.cuh"
#include "cuda/sm90/attention/entries/slots.cuh"

namespace latens::sm90::entries {

class Scorer {
  static constexpr DType kType = DType::kBFloat16;
  using Scores = float[kTileKeys / 2];

 public:
  __device__ Scorer(const EntryAttention& problem, const Work& work, Shared& shared, unsigned stage, int warp)
      : problem_(problem),
        work_(work),
        reader_(problem, work),
        loader_(shared, stage, warp),
        shared_(shared),
        tile_(stage),
        warp_(warp) {}

  // The next turn is prepared while this one waits for its codes, and then for its scores.
  __device__ void run() {
    TileSlots next = reader_.first_of(static_cast<int>(blockIdx.x));
    if (tile_ > 0) next = reader_.after(next.place);
    for (Turn turn = prepare(next); turn.place.item < work_.items; tile_ += kStages) {
      const CacheView& cache = problem_.lists[reader_.list_of(turn.place.tile)].cache;
      TileSlots others{};  // the other scorer's next tile, which tells whether the item ends
      loader_.fill(cache, [&] {
        others = reader_.after(turn.place);
        next = reader_.after(others.place);
        shared_.summed.wait_in_order(tile_ - kStages);
      });
      ptx::fence_proxy_async();
      ptx::warpgroup_sync(1 + static_cast<int>(tile_ % kStages));
      Scores scores = {};
      start_product(scores, turn.place);
      if (reader_.is_skipped(others)) [[unlikely]] {
        others = reader_.skip(others);
        next = reader_.after(others.place);
      }
      const Turn following = prepare(next);
      ptx::wgmma_wait<0>();
      ptx::pin(scores);
      if (turn.present != ~uint64_t{0}) mask(scores, turn.present);
      const float unit = cache.format() == Format::kNVFP4 ? common::kBf16Nvfp4Unit : 1;
      give_probabilities(scores, unit, reader_.starts_item(turn.place), others.place.item != turn.place.item);
      turn = following;
    }
  }

 private:
  struct Turn {
    TilePlace place;
    uint64_t present;  // a bit for each key. An absent one is zeros
  };

  [[nodiscard]] __device__ Turn prepare(TileSlots slots) const {
    if (reader_.is_skipped(slots)) [[unlikely]]
      slots = reader_.skip(slots);
    const int key = Loader::kKeys * warp_ + ptx::fresh_lane() % Loader::kKeys;
    loader_.locate(problem_.lists[reader_.list_of(slots.place.tile)],
                   __shfl_sync(~0U, key < 32 ? slots.low : slots.high, key % 32));
    return {slots.place, reader_.present(slots)};
  }

  __device__ void start_product(Scores& scores, TilePlace place) const {
    // This scorer may have had no tile of the item before, and so not have seen that phase.
    if (reader_.starts_item(place)) shared_.scored.wait(tile_ - 1);
    shared_.queries_full.wait(work_.blocks.divide(place.item).quotient % 2);
    const Tile& keys = shared_.keys[tile_ % kStages];
    ptx::pin(scores);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kEntryDim / 16; ++step)
      ptx::wgmma<kType>(scores, shared_.queries.channels(step), keys.channels(step));
    ptx::wgmma_commit();
  }

  __device__ void give_probabilities(Scores& scores, float unit, bool starts_item, bool ends_item) const {
    Probabilities& given = shared_.probabilities[tile_ % kStages];
    const int thread = thread_number();
    Row rows[2];
    if (!starts_item) {
      shared_.scored.wait(tile_ - 1);
      shared_.probabilities[(tile_ - 1) % kStages].rows[thread].read(rows);
    }
    const float2 rescales = softmax(scores, unit, rows, given);
    given.rows[thread] = {{rows[0].running_max, rows[1].running_max}, {rows[0].total, rows[1].total}};
    if (thread % 4 == 0) given.rescales[thread / 4] = rescales;
    if (thread == 0) given.ends_item = int{ends_item};
    ptx::fence_proxy_async();
    shared_.scored.arrive(tile_);
  }

  __device__ static void mask(Scores& scores, uint64_t present) {
    const uint64_t own = present >> 2 * (ptx::fresh_lane() % 4);
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      if ((own >> (i / 4 * 8 + i % 2) & 1) == 0) scores[i] = -kInfinity;
    }
  }

  // Returns the factors of the sums so far.
  __device__ float2 softmax(Scores& scores, float unit, Row (&rows)[2], Probabilities& given) const {
    float2 rescales{1, 1};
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
    const int lane = ptx::fresh_lane();
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; ++step) {
      uint32_t probs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Row& row = rows[i % 2];
        const float* two = scores + 8 * step + 2 * i;
        const float pair[] = {row.prob(two[0], factors[0]), row.prob(two[1], factors[0])};
        row.total += pair[0] + pair[1];
        probs[i] = Exact::product(common::pack<kType>(pair[0], pair[1]), units);
      }
      const auto* to = given.matrix.pairs[2 * step + lane / 16][16 * warp_ + lane % 16];
      ptx::store_matrices(ptx::shared_address(to), probs);
    }
    return rescales;
  }

  const EntryAttention& problem_;
  const Work& work_;
  SlotReader reader_;
  Loader loader_;
  Shared& shared_;
  unsigned tile_;
  int warp_;  // within the warpgroup
};

}  // namespace latens::sm90::entries
