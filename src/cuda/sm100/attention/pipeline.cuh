// The stages that both attention kernels have, each with warps of its own:
//
//   fetch -> score -> weigh -> sum
//
// The first warpgroup weighs: it stages the queries, runs the softmax and writes the results. One warp scores
// and one sums, or a warpgroup each where they have codes to expand. The last two warps fetch. Tiles of keys
// are numbered across a block's tasks, and that number is the use of each channel.
#pragma once

#include "cuda/common/attention/fetch.cuh"
#include "cuda/common/attention/flush.cuh"
#include "cuda/common/attention/rows.cuh"
#include "cuda/sm100/attention/table.h"
#include "cuda/sm100/block.cuh"

namespace latens::sm100 {

using tile::kTileKeys;

// 64 channels of a tile's keys, in 16 bits.
inline constexpr int kPanelBytes = kTileKeys * 128;

template <Format kFormat>
struct Crew {
  static constexpr int kProductWarps = tile::is_16_bit(kFormat) ? 1 : 4;
  static constexpr int kFirstScorer = 4;
  static constexpr int kFirstSummer = kFirstScorer + kProductWarps;
  static constexpr int kFirstFetcher = kFirstSummer + kProductWarps;
  static constexpr int kThreads = 32 * (kFirstFetcher + 2);
};

template <int kScoreBuffers>
struct Handoffs {
  Channel<1> queries;  // used once a task. None are replaced before their last scores are read
  Channel<kScoreBuffers> scores;
  Channel<1> weights;  // they are empty when the sums hold them, and those can then be rescaled or read

  __device__ void init() {
    queries.init(4, 1);
    scores.init(1, 4);
    weights.init(4, 1);
  }
};

// Where a warp stands in its block's work.
struct Progress {
  unsigned tasks = 0;  // of those with any keys
  unsigned tiles = 0;

  // Calls visit(first key).
  template <int kKeys = kTileKeys, class Visit>
  __device__ void for_each_tile(const Item& item, Visit visit) {
    const int begin = ptx::uniform(item.key_begin);
    const int end = ptx::uniform(item.key_end);
#pragma unroll 1
    for (int key = begin; key < end; key += kKeys, ++tiles) visit(key);
    tasks += begin < end ? 1 : 0;
  }
};

// Multiplies 16 columns of each of the warp's lanes by factor(column).
template <class Factor>
__device__ __forceinline__ void rescale(uint32_t address, Factor factor) {
  float sums[16];
  ptx::load_lane(sums, address);
#pragma unroll
  for (int i = 0; i < 16; ++i) sums[i] *= factor(i);
  ptx::store_lane(address, sums);
}

// tile::flush_sums for the first `columns` of each of the warp's lanes. `factors` takes a column.
template <class Room, class Factors>
__device__ __forceinline__ void flush_columns(const Room& room, bool has_flushed, bool is_last,
                                              uint32_t address, int columns, Factors factors) {
#pragma unroll 1
  for (int first = 0; first < columns; first += 16) {
    float sums[16];
    ptx::load_lane(sums, address + first);
    tile::flush_sums(room.from(first), has_flushed, is_last, sums, [&](int i) { return factors(first + i); });
    ptx::store_lane(address + first, sums);
  }
}

// Runs of eight query values, kStride values apart, or zeros where `from` is null.
template <int kStride, int kRuns>
__device__ __forceinline__ void read_queries(uint32_t (&runs)[kRuns][4], const std::byte* from) {
  if (from == nullptr) {
    memset(runs, 0, sizeof(runs));
  } else if (tile::is_aligned(from, 16)) {
    tile::load_runs<uint4, kStride>(runs, from);
  } else {
    tile::load_runs<uint16_t, kStride>(runs, from);
  }
}

}  // namespace latens::sm100
