// The stages that both attention kernels have, each with warps of its own:
//
//   producer -> QK -> softmax -> PV
//
// The first is the softmax warpgroup, which also stages the queries and writes the results. One warp issues
// the QK MMAs and one the PV MMAs, or a warpgroup each where they have codes to dequantize. The last two
// warps are the producers. Tiles of keys are numbered across a block's tasks, and that number is the use of
// each channel.
#pragma once

#include "cuda/common/attention/fetch.cuh"
#include "cuda/common/attention/flush.cuh"
#include "cuda/common/attention/rows.cuh"
#include "cuda/sm100/attention/table.h"
#include "cuda/sm100/block.cuh"

namespace latens::sm100 {

using common::kTileKeys;

// 64 channels of a tile's keys, in 16 bits.
inline constexpr int kPanelBytes = kTileKeys * 128;

template <Format kFormat>
struct WarpRoles {
  static constexpr int kMmaWarps = is_16_bit(kFormat) ? 1 : 4;
  static constexpr int kFirstQk = 4;
  static constexpr int kFirstPv = kFirstQk + kMmaWarps;
  static constexpr int kFirstProducer = kFirstPv + kMmaWarps;
  static constexpr int kThreads = 32 * (kFirstProducer + 2);
};

template <int kScoreBuffers>
struct Handoffs {
  Channel<1> queries;  // used once a task. None are replaced before their last scores are read
  Channel<kScoreBuffers> scores;
  Channel<1> probs;  // they are empty when the sums hold them, and those can then be rescaled or read

  __device__ void init() {
    queries.init(4, 1);
    scores.init(1, 4);
    probs.init(4, 1);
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
__device__ __forceinline__ void rescale_columns(uint32_t address, Factor factor) {
  float sums[16];
  ptx::load_lane(sums, address);
#pragma unroll
  for (int i = 0; i < 16; ++i) sums[i] *= factor(i);
  ptx::store_lane(address, sums);
}

// common::flush_sums for the first `columns` of each of the warp's lanes. `factors` takes a column.
template <class Room, class Factors>
__device__ __forceinline__ void flush_columns(const Room& room, bool has_flushed, bool is_last,
                                              uint32_t address, int columns, Factors factors) {
#pragma unroll 1
  for (int first = 0; first < columns; first += 16) {
    float sums[16];
    ptx::load_lane(sums, address + first);
    common::flush_sums(room.from(first), has_flushed, is_last, sums,
                       [&](int i) { return factors(first + i); });
    ptx::store_lane(address + first, sums);
  }
}

// Runs of eight query values, kStride values apart, or zeros where `from` is null.
template <int kStride, int kRuns>
__device__ __forceinline__ void read_queries(uint32_t (&runs)[kRuns][4], const std::byte* from) {
  if (from == nullptr) {
    memset(runs, 0, sizeof(runs));
  } else if (common::is_aligned(from, 16)) {
    common::load_runs<uint4, kStride>(runs, from);
  } else {
    common::load_runs<uint16_t, kStride>(runs, from);
  }
}

}  // namespace latens::sm100
