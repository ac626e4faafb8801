// What the two kinds of scorer share: the ring of keys, its producer, and the folding of products into
// scores.
#pragma once

#include <algorithm>

#include "cuda/common/attention/dequantize.cuh"
#include "cuda/common/attention/fetch.cuh"
#include "problems/indexer/scoring.h"

namespace latens::sm90::scores {

inline constexpr int kDim = 128;
inline constexpr int kKeys = 128;
inline constexpr int kRows = 256;
inline constexpr int kStages = 4;
inline constexpr int kWarpKeys = kKeys / 4;  // that each producer warp brings
using Layout = common::Swizzled<2 * kDim, kKeys>;
using Cursor = common::RingCursor<kStages>;

struct Ring {
  alignas(1024) std::byte keys[kStages][Layout::kBytes];  // in the queries' type
  float scales[kStages][kKeys];                           // fp8_block's, or else 1
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];

  __device__ ptx::Matrix await(Cursor cursor, const common::TensorMaps& tma, bool is_whole) {
    full[cursor.stage].wait(cursor.phase);
    if (tma.box_tokens == 0 || !is_whole) ptx::fence_proxy_async();  // it came without TMA
    return {ptx::shared_address(keys[cursor.stage]), 16, 1024, true};
  }

  __device__ void release(Cursor cursor) {
    __syncwarp();
    if (ptx::fresh_lane() == 0) empty[cursor.stage].arrive();
  }
};

// Where channels 16 * step to 16 * step + 15 begin, in a tile of that many rows.
__device__ constexpr int step_offset(int step, int rows) { return step / 4 * rows * 128 + step % 4 * 32; }

// Every warp of a block walks the same tasks, and passes each of their tiles once.
template <class Visit>
__device__ __forceinline__ void for_each_task(const Scoring& scoring, Visit visit) {
  for (int64_t index = blockIdx.x; ptx::uniform(index < scoring.first_tasks[scoring.requests]);
       index += gridDim.x) {
    ScoringTask task = scoring.task(index);
    Item& item = task.item;
    for (int* value : {&item.key_begin, &item.key_end, &item.row_begin, &item.row_end})
      *value = ptx::uniform(*value);
    if (item.key_begin < item.key_end) visit(task);
  }
}

template <DType kType, class Coded>
__device__ __forceinline__ void load_keys(const Scoring& scoring, const common::TensorMaps& tma, Ring& ring,
                                          int warp) {
  const Plane& plane = scoring.cache.a;
  Cursor cursor;
  for_each_task(scoring, [&](const ScoringTask& task) {
    const Item& item = task.item;
    for (int key = item.key_begin; key < item.key_end; key += kKeys, cursor.advance()) {
      ptx::Barrier& full = ring.full[cursor.stage];
      if (is_16_bit(plane.format)) {
        const common::Fetch<kWarpKeys> fetch(scoring, tma, item, key + kWarpKeys * warp);
        ring.empty[cursor.stage].wait(cursor.phase ^ 1);
        const uint32_t to = ptx::shared_address(ring.keys[cursor.stage]) + kWarpKeys * warp * Layout::kSpan;
        fetch.rows<Layout>(to, plane.codes, 0, task.kv_head, full);
        fetch.commit<Layout>(full, 1);
        continue;
      }
      const int own = kWarpKeys * warp + ptx::fresh_lane();
      const bool present = key + own < item.key_end;
      const Place place = present ? scoring.place_of(item.request, key + own, task.kv_head) : Place{};
      const float scale = present && plane.format == Format::kFP8Block ? fp8_scale(plane, place, 0) : 1;
      ring.empty[cursor.stage].wait(cursor.phase ^ 1);
      common::dequantize_row<kType, Layout, Coded>(plane, place, present, ring.keys[cursor.stage], own);
      ring.scales[cursor.stage][own] = scale;
      __syncwarp();
      if (ptx::elect_one()) full.arrive();
    }
  });
}

// `parts` are of a thread's two rows, by each 2^kShift of 128 columns. Joins them into runs of 2^`shift`, and
// calls write(first column, value) in two lanes of four: for the lower row, in the odd one.
template <int kShift = 4, class Join, class Write>
__device__ __forceinline__ void fold(float (&parts)[2][8], int shift, int lane, Join join, Write write) {
  constexpr int kRuns = 128 >> kShift;
  if constexpr (kRuns > 1) {
    if (shift > kShift) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i)
        parts[i % 2][i / 2] = join(parts[i % 2][i / 2 * 2], parts[i % 2][i / 2 * 2 + 1]);
      return fold<kShift + 1>(parts, shift, lane, join, write);
    }
  }
  const bool odd = lane % 2 != 0;
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    const float upper = parts[0][i];
    const float lower = parts[1][i];
    float value = join(odd ? lower : upper, __shfl_xor_sync(~0U, odd ? upper : lower, 1));
    value = join(value, __shfl_xor_sync(~0U, value, 2));
    if (lane % 4 < 2) write(i << kShift, value);
  }
}

}  // namespace latens::sm90::scores
