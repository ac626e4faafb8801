// The entries kernel's work items and shared memory.
#pragma once

#include "cuda/common/layout.cuh"
#include "cuda/ptx/tma.cuh"
#include "problems/attention/entries.h"

namespace latens::sm90::entries {

using common::kTileKeys;
inline constexpr int kTileHeads = 64;
inline constexpr int kConsumerWarps = 8;
inline constexpr int kProducerWarps = 8;
inline constexpr int kHalf = kEntryDim / 2;  // the channels that one consumer warpgroup sums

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
  int first_tiles = 0;  // of the first list
  int tiles = 0;        // of both
  // Where keys are split. An item's output lies as the consumers hold it: see `partial_place`.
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

  // A quarter of the channels of keys 16 * step to 16 * step + 15.
  [[nodiscard]] __device__ ptx::Matrix values(int quarter, int step) const {
    return ptx::Matrix(address(), kPanel, 1024, true) + (quarter * 2 * kPanel + step * 2048);
  }
};

struct alignas(16) TileFacts {
  uint64_t present;  // a bit for each key. An absent one is zeros
  float unit;        // by which its entries are still to be multiplied
  int ends_item;
};

// From the warpgroup that finds them to the other.
struct Probabilities {
  common::Operand<kTileHeads, kTileKeys> matrix;
  float2 rescales[32];     // of each four lanes' two rows, before this tile
  float2 normalizers[32];  // and after it, if it ends the item
};

inline constexpr int kStages = 2;

// Tiles are numbered across items.
struct TileBarrier {
  ptx::Barrier ring[kStages];

  __device__ void arrive(unsigned tile) {
    __syncwarp();
    if (ptx::elect_one()) ring[tile % kStages].arrive();
  }

  // It passes at once for the kStages tiles before the first.
  __device__ void wait(unsigned tile) { ring[tile % kStages].wait(tile / kStages % 2); }
};

struct Shared {
  Tile queries;
  Tile keys[kStages];
  alignas(128) std::byte outputs[kConsumerWarps][8 * Layout::kSpan];  // on their way out, to make whole lines
  Probabilities probabilities[kStages];
  TileFacts facts[kStages];
  TileBarrier dequantized;
  TileBarrier scored;
  TileBarrier summed;
  ptx::Barrier queries_full;
};

}  // namespace latens::sm90::entries
