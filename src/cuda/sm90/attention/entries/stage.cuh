// The entries kernel's work items and shared memory.
#pragma once

#include "cuda/common/attention/softmax.cuh"
#include "cuda/common/layout.cuh"
#include "cuda/ptx/tma.cuh"
#include "problems/attention/entries.h"

namespace latens::sm90::entries {

using common::kTileKeys;
inline constexpr int kTileHeads = 64;
inline constexpr int kSummerWarps = 8;
inline constexpr int kHalf = kEntryDim / 2;  // the channels that one warpgroup sums

// One token's heads from `first_head` on, and every `splits`-th tile of its keys from `split` on.
struct Item {
  int token;
  int first_head;
  int split;
};

struct Work {
  int items = 0;
  Divisor splits{1};
  Divisor head_tiles{1};
  Divisor blocks{1};
  int first_tiles = 0;  // of the first list
  int tiles = 0;        // of both
  // Where keys are split. An item's output lies as the summers hold it: see `partial_place`.
  float4* partial_out = nullptr;
  float* partial_lse = nullptr;  // [items, kTileHeads]

  [[nodiscard]] __device__ Item at(int index) const {
    const auto [unit, split] = splits.divide(index);
    const auto [token, head_tile] = head_tiles.divide(unit);
    return {token, head_tile * kTileHeads, split};
  }
};

// A thread's four sums of its first or second row, among 16 channels. A warp's stores are then contiguous.
inline constexpr int kPartialFours = kTileHeads * kEntryDim / 4;
__device__ __forceinline__ int partial_place(int warp, int row, int sixteen, int lane) {
  return ((2 * warp + row) * (kHalf / 16) + sixteen) * 32 + lane;
}

__device__ __forceinline__ int thread_number() { return ptx::fresh_thread() % ptx::kWarpgroup; }

using Layout = common::Swizzled<2 * kEntryDim>;

// 64 queries or keys in BF16.
struct alignas(1024) Tile {
  static constexpr int kPanel = kTileKeys * Layout::kSpan;  // 64 channels of each

  std::byte bytes[Layout::kBytes];

  [[nodiscard]] __device__ uint32_t address() const { return ptx::shared_address(bytes); }

  // Channels 16 * step to 16 * step + 15 of every row.
  [[nodiscard]] __device__ ptx::Matrix channels(int step) const {
    return ptx::Matrix(address(), 16, 1024, true) + (step / 4 * kPanel + step % 4 * 32);
  }

  // A quarter of the channels of keys 16 * step to 16 * step + 15. Only `half` need not be a constant.
  [[nodiscard]] __device__ ptx::Matrix values(int half, int quarter, int step) const {
    return ptx::Matrix(address() + half * 4 * kPanel, kPanel, 1024, true) +
           (quarter * 2 * kPanel + step * 2048);
  }
};

struct alignas(16) Source {
  const std::byte* codes;
  const std::byte* scales;
};

using Row = common::SoftmaxRow<DType::kBFloat16>;

// A thread's part of its two rows' softmax.
struct alignas(16) TwoRows {
  float2 running_maxes;
  float2 totals;

  __device__ void read(Row (&rows)[2]) const {
    rows[0] = {running_maxes.x, totals.x};
    rows[1] = {running_maxes.y, totals.y};
  }
};

// From a scorer to the summers, and to the other scorer.
struct Probabilities {
  common::Operand<kTileHeads, kTileKeys> matrix;
  float2 rescales[32];            // of each four lanes' two rows, before this tile
  TwoRows rows[ptx::kWarpgroup];  // after it
  int ends_item;
};

inline constexpr int kStages = 2;  // each has a scorer

// Tiles are numbered across items.
struct TileBarrier {
  ptx::Barrier ring[kStages];

  __device__ void arrive(unsigned tile) {
    __syncwarp();
    if (ptx::elect_one()) ring[tile % kStages].arrive();
  }

  // It passes at once for the kStages tiles before the first.
  __device__ void wait(unsigned tile) { ring[tile % kStages].wait(tile / kStages % 2); }

  // The same. ptxas moves code across a plain wait, and would await a tile's first codes before it had asked
  // for the last.
  __device__ void wait_in_order(unsigned tile) {
#pragma unroll 1
    while (!__all_sync(~0U, ring[tile % kStages].passed(tile / kStages % 2))) {
    }
  }
};

struct Shared {
  Tile queries;
  Tile keys[kStages];
  alignas(128) std::byte outputs[kSummerWarps][8 * Layout::kSpan];  // on their way out, to make whole lines
  Probabilities probabilities[kStages];
  Source sources[kStages][kTileKeys];  // of each scorer's next tile
  TileBarrier scored;
  TileBarrier summed;
  ptx::Barrier queries_full;
};

}  // namespace latens::sm90::entries
