// Where a producer warp's keys lie. Beside busy consumers every instruction costs time, so its lanes look up
// the pages of several tiles at once, and each has one run of eight keys.
#pragma once

#include "cuda/common/attention/fetch.cuh"

namespace latens::sm90 {

template <int kKeys>
class TilePlaces {
  static constexpr int kWarpKeys = kKeys / 4;
  static constexpr int kTileLanes = kWarpKeys / 8;
  static constexpr unsigned kTiles = 32 / kTileLanes;

 public:
  using Fetch = common::Fetch<kWarpKeys>;

  __device__ TilePlaces(const Problem& problem, const common::TensorMaps& tma, const Item& item, int2* runs)
      : problem_(problem),
        tma_(tma),
        item_(item),
        runs_(runs),
        whole_{ptx::uniform(problem.first_used_key(item)),
               tma.box_tokens != 0 ? ptx::uniform(item.key_end) : 0} {}

  // Of the warp's keys from `key` on. It is called for each tile in turn, and `is_first` marks the task's
  // first.
  __device__ Fetch fetch(int key, bool is_first) {
    const int lane = ptx::fresh_lane();
    const int tile = static_cast<int>(static_cast<unsigned>(key) / kKeys % kTiles);
    if (is_first || tile == 0) {
      const int own = key + (lane / kTileLanes - tile) * kKeys + lane % kTileLanes * 8;
      __syncwarp();
      if (whole_.holds(own)) {
        const Place place = problem_.place_of(item_.request, problem_.key_offset(item_.request) + own);
        runs_[lane] = {place.page, place.offset};
      }
      __syncwarp();
    }
    if (!whole_.holds(key, kWarpKeys)) return {problem_, tma_, item_, key};
    const auto [page, offset] = runs_[tile * kTileLanes + lane % kWarpKeys / 8];
    return {tma_, {page, offset + lane % 8, 0}};
  }

 private:
  const Problem& problem_;
  const common::TensorMaps& tma_;
  const Item& item_;
  int2* runs_;      // each lane's page and offset, in shared memory
  KeyRange whole_;  // the keys that may come by TMA
};

}  // namespace latens::sm90
