// How the FP8 decode kernel's producers fetch a tile. On short rows they set the pace. So where all of a
// per-head tile comes by TMA, a lane looks up two keys at once, and one loop issues both planes' boxes.
#pragma once

#include "cuda/common/attention/tasks.cuh"
#include "cuda/sm90/attention/decode/stage.cuh"

namespace latens::sm90 {

template <class Stage>
class WholeTileFetch {
  using Layout = typename Stage::Layout;
  static_assert(!Stage::kMla && !Stage::kInterleaved && Layout::kPanels == 1);

 public:
  __device__ static bool suits(const Problem& problem, const common::TensorMaps& tma, const Item& item,
                               int first_key) {
    const KeyRange used{problem.first_used_key(item), item.key_end};
    return ptx::uniform(tma.box_tokens > 1 && used.holds(first_key, common::kTileKeys)) != 0;
  }

  __device__ WholeTileFetch(const Problem& problem, const common::Task& task, int first_key)
      : place_(problem.place_of(task.item.request, problem.key_offset(task.item.request) + first_key + row(),
                                task.kv_head)) {}

  __device__ void fill(Stage& stage, const CacheView& cache, const common::TensorMaps& tma,
                       ptx::Barrier& full) const {
    if constexpr (Stage::kScaleBytes > 0) {
      fetch_scales(stage, cache);
      full.hold_for_copies();
    }
    const int head = ptx::uniform(place_.head);
#pragma unroll 1
    for (int first = 0; first < common::kTileKeys; first += tma.box_tokens) {
      const int page = __shfl_sync(~0U, place_.page, first / 2);
      const int offset = __shfl_sync(~0U, place_.offset, first / 2);
      if (!ptx::elect_one()) continue;
#pragma unroll
      for (int plane = 0; plane < 2; ++plane) {
        ptx::tma_load(stage.address() + plane * Stage::kValues + first * Layout::kSpan, &tma.maps[plane],
                      {0, offset, head, page}, full, tma.eviction);
      }
    }
    __syncwarp();
    if (ptx::elect_one()) full.arrive_expecting(Stage::kTmaBytes);
  }

 private:
  __device__ static int row() { return 2 * static_cast<int>(threadIdx.x % 32); }

  // Neighbouring lanes take neighbouring rows, as each cache line that a copy touches holds up the consumers'
  // reads of shared memory.
  __device__ void fetch_scales(Stage& stage, const CacheView& cache) const {
    constexpr int kBytes = Stage::kScaleBytes;
    static_assert(kBytes <= 16);
#pragma unroll
    for (int first = 0; first < common::kTileKeys; first += 32) {
      const int key = first + row() / 2;
      const int page = __shfl_sync(~0U, place_.page, key / 2);
      const int offset = __shfl_sync(~0U, place_.offset, key / 2) + key % 2;
      ptx::copy_async_or_zero<kBytes>(stage.address() + Stage::kKeyScales + key * kBytes,
                                      cache.a.scales.at(page, offset, place_.head), true);
      ptx::copy_async_or_zero<kBytes>(stage.address() + Stage::kValueScales + key * kBytes,
                                      cache.b.scales.at(page, offset, place_.head), true);
    }
  }

  Place place_;
};

// The page table is read before `await_stage`.
template <class Stage, class Await>
__device__ __forceinline__ void fetch_tile(const Problem& problem, const common::TensorMaps& tma,
                                           const common::Task& task, int first_key, Stage& stage,
                                           ptx::Barrier& full, Await await_stage) {
  if constexpr (!Stage::kMla && Stage::Layout::kSwizzled && Stage::Layout::kPanels == 1) {
    if (WholeTileFetch<Stage>::suits(problem, tma, task.item, first_key)) {
      const WholeTileFetch<Stage> fetch(problem, task, first_key);
      await_stage();
      return fetch.fill(stage, problem.cache, tma, full);
    }
  }
  const common::Fetch<common::kTileKeys> fetch(problem, tma, task.item, first_key);
  await_stage();
  stage.fill(fetch, problem.cache, task.kv_head, full);
}

}  // namespace latens::sm90
