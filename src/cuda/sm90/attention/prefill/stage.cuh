// The prefill kernel's shared memory, and how codes become what its tensor cores read.
#pragma once

#include "cuda/common/attention/fetch.cuh"
#include "cuda/common/attention/flush.cuh"
#include "cuda/common/attention/rows.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/attention/table.h"

namespace latens::sm90 {

inline constexpr int kPrefillRows = 128;

// Two stages of keys or of values, which are read as they lie in the cache.
template <int kRowBytes, int kKeys>
struct PlainRing {
  static constexpr int kCodeStages = 0;
  using Layout = common::Swizzled<kRowBytes, kKeys>;
  using FetchedLayout = Layout;

  alignas(1024) std::byte tiles[2][Layout::kBytes];
};

// The same as FP16 rows, with the codes from which each producer warp dequantizes its quarter. Keys keep
// their octets, which the queries then match in place. Values are spread, so that a thread's outputs are runs
// of eight.
template <Format kFormat, int kDim, int kKeys, bool kSpread>
struct DequantizedRing {
  static constexpr int kWarpKeys = kKeys / 4;
  static constexpr int kScaleBytes = kFormat == Format::kNVFP4 ? kDim / 16 : 0;
  static constexpr int kCodeStages = code_bytes(kFormat, kDim) <= 96 ? 2 : 1;  // as there is room
  using Layout = common::Swizzled<2 * kDim, kKeys>;
  using FetchedLayout = common::Swizzled<code_bytes(kFormat, kDim), kWarpKeys>;

  alignas(1024) std::byte tiles[2][Layout::kBytes];
  std::byte codes[kCodeStages][4][FetchedLayout::kBytes];
  uint8_t scales[kCodeStages][4][larger(16, 32 * kScaleBytes)];

  // A lane takes a key 32 channels at a time, or every other 32 where two lanes share it.
  __device__ void fill(unsigned tile, int warp) {
    constexpr int kPairs = common::pairs_per_word(kFormat);
    constexpr int kChannels = kDim * kWarpKeys / 32;
    const int lane = ptx::fresh_lane();
    const int key = lane % kWarpKeys;
    constexpr int kStride = 32 * 32 / kWarpKeys;  // in channels
    const int first = lane / kWarpKeys * 32;
    const uint32_t from = FetchedLayout::at(key, code_bytes(kFormat, first));
    const uint32_t to = Layout::at(kWarpKeys * warp + key, 2 * first);
    alignas(16) uint32_t words[kChannels / 32][4][4 / kPairs];
    alignas(16) uint32_t own_scales[kDim / 64] = {};
    if constexpr (kScaleBytes > 0) {
      const uint8_t* held = scales[tile % kCodeStages][warp] + key * kScaleBytes;
      constexpr int kAlignment = std::gcd(kScaleBytes, 16);
      memcpy(own_scales, __builtin_assume_aligned(held, kAlignment), kScaleBytes);
    }
    const auto read = [&](int group) {
#pragma unroll
      for (int i = 0; i < 4 / kPairs; ++i) {
        const uint32_t at = FetchedLayout::moved(from, 0, code_bytes(kFormat, kStride * group) + 16 * i);
        reinterpret_cast<uint4*>(words[group])[i] =
            *reinterpret_cast<const uint4*>(codes[tile % kCodeStages][warp] + at);
      }
    };
    constexpr int kAhead = kFormat == Format::kNVFP4 ? 1 : 0;  // as there are registers
    if (kAhead > 0) read(0);
#pragma unroll
    for (int group = 0; group < kChannels / 32; ++group) {
      if (group + kAhead < kChannels / 32) read(group + kAhead);
      const __half2 two_scales =
          common::e4m3_pair(own_scales[kStride * group / 64] >> first / 2, kStride * group / 32 % 2);
      const auto pair = [&](int octet, int j) {
        return common::dequantize<kFormat>(words[group][octet][j / kPairs], j % kPairs,
                                           common::both(two_scales, octet / 2));
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<uint4*>(tiles[tile % 2] + Layout::moved(to, 0, 2 * kStride * group + 16 * i)) =
            kSpread ? uint4{pair(0, i), pair(1, i), pair(2, i), pair(3, i)}
                    : uint4{pair(i, 0), pair(i, 1), pair(i, 2), pair(i, 3)};
      }
    }
  }
};

// An 8-bit wgmma cannot transpose, so the producers do. Of each 16 channels the even come first, and of each
// 16 keys pairs alternate between the halves: the order in which a thread holds its probabilities.
template <int kDim, int kKeys>
struct TransposedRing {
  static constexpr int kWarpKeys = kKeys / 4;
  static constexpr int kScaleBytes = 0;
  static constexpr int kCodeStages = 2;
  using FetchedLayout = common::Swizzled<kDim, kWarpKeys>;

  alignas(1024) common::Operand<kDim, kKeys / 2> tiles[2];
  std::byte codes[kCodeStages][4][FetchedLayout::kBytes];
  common::Operand<8, 16> ones;

  __device__ void fill(unsigned tile, int warp) {
    const int lane = ptx::fresh_lane();
    const uint32_t from =
        ptx::shared_address(codes[tile % kCodeStages][warp]) + FetchedLayout::at(lane % 16, lane / 16 * 16);
    const uint32_t to = ptx::shared_address(tiles[tile % 2].pairs[warp * kWarpKeys / 16][lane]);
#pragma unroll
    for (int channel = 0; channel < kDim; channel += 64) {
      constexpr int kBlocks = kWarpKeys / 8;  // of 16 keys by 32 channels
      uint32_t blocks[kBlocks][4];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
        ptx::load_matrices_transposed(blocks[i],
                                      FetchedLayout::moved(from, i / 2 * 16, channel + i % 2 * 32));
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const auto& [a, b, c, d] = blocks[i];
        ptx::store_matrices(to + 16 * (i / 2 * kDim + channel + i % 2 * 32),
                            {__byte_perm(a, b, 0x6420), __byte_perm(a, b, 0x7531), __byte_perm(c, d, 0x6420),
                             __byte_perm(c, d, 0x7531)});
      }
    }
  }
};

__device__ __forceinline__ KeyRange uniform(KeyRange keys) {
  return {ptx::uniform(keys.begin), ptx::uniform(keys.end)};
}

inline constexpr int kNoTask = -1;

struct PrefillTask {
  Item item;      // whose `row_end` is this call's
  KeyRange keys;  // from the first tile that some row sees
  int kv_head;    // or kNoTask
  bool gathers;   // whether any tile comes by cp.async
  bool negates;   // the queries, as `score_factor` is kept positive
  DType out_dtype;
  float score_factor;
  float out_factor;
};

// The producers work these out, as a lone warp runs such code slowly and the tensor cores would wait for it.
struct alignas(16) PrefillRow {
  std::byte* out = nullptr;  // null past the task's rows
  float* lse = nullptr;
  KeyRange visible{};
  float sink = -kInfinity;
  float empty_lse = -kInfinity;

  PrefillRow() = default;
  __device__ PrefillRow(const Problem& problem, const WorkList& work, const PrefillTask& task, int index) {
    const int row = task.item.row_begin + index;
    visible = problem.visible(task.item, row);
    if (row >= task.item.row_end) return;
    const Destination to = problem.destination(work, task.item, task.kv_head, row);
    out = to.out;
    lse = to.lse;
    empty_lse = to.empty_lse;
    sink = problem.sink(task.item, task.kv_head, row);
  }

  [[nodiscard]] __device__ Destination destination(DType dtype) const { return {out, lse, dtype, empty_lse}; }
};

struct PrefillBarriers {
  ptx::Barrier full[2];
  ptx::Barrier empty[2];
  ptx::Barrier codes_full[2][4];
};

// With kFp8Queries, queries and probabilities are E4M3 too.
template <Format kFormat_, class Shape, bool kFp8Queries_ = false>
struct PrefillConfig {
  static constexpr Format kFormat = kFormat_;
  static_assert(!Shape::kGeometry.is_latent() && common::HeadFormats::has(kFormat),
                "keys and values have a ring each");
  static constexpr int kDim = Shape::kGeometry.key_dim;
  static constexpr bool kFp8Queries = kFp8Queries_;
  static constexpr bool kDequantizes = !is_16_bit(kFormat) && !kFp8Queries;
  static constexpr DType kType = kFp8Queries ? DType::kE4M3 : common::operand_type(kFormat);
  static constexpr int kValueDim = Shape::kGeometry.value_dim;
  // A wider output leaves registers for only half the keys, and so do long keys' codes shared memory.
  static constexpr int kKeys = kValueDim > 128 || (kDequantizes && kDim > 128) ? 64 : 128;
  // One warpgroup cannot do all the loading in time, but ptxas refuses a 256-wide wgmma in a block of four.
  static constexpr int kProducers = !kFp8Queries && kValueDim < 256 ? 2 : 1;
  // With nothing to dequantize the second sets up the tasks, and both leave registers for the queries.
  static constexpr bool kSetsUpApart = kProducers == 2 && !kDequantizes;
  static constexpr bool kHoldsQueries = kDim <= 128 && !kDequantizes;
  static constexpr bool kHasRoomForRows = !kDequantizes || kFormat != Format::kFP8 || kDim < 256;
  static constexpr int kOutputRuns = kDim <= 128 ? kDim / 32 : 1;  // of 32 channels, as there is room
  static constexpr int kThreads = (2 + kProducers) * ptx::kWarpgroup;
  static constexpr int kConsumerRegisters = [] {
    if (kProducers == 2 && kDequantizes) return kKeys == 128 ? 208 : 184;
    return kValueDim == 256 && !is_16_bit(kFormat) ? 216 : 232;
  }();
  static constexpr int kProducerRegisters =
      kProducers == 1 ? 504 - 2 * kConsumerRegisters : 256 - kConsumerRegisters;
  using QueryLayout = common::Swizzled<kDim * size_of(kType), kPrefillRows>;
  using Keys = std::conditional_t<kDequantizes, DequantizedRing<kFormat, kDim, kKeys, false>,
                                  PlainRing<kDim * size_of(kType), kKeys>>;
  using Values = std::conditional_t<
      kDequantizes, DequantizedRing<kFormat, kValueDim, kKeys, true>,
      std::conditional_t<kFp8Queries, TransposedRing<kValueDim, kKeys>, PlainRing<2 * kValueDim, kKeys>>>;
  static constexpr int kFlushedRowFloats = common::kRowFloats + 2;
  using FlushScratch = common::FlushScratch<8, kValueDim / 2 + 2 * kFlushedRowFloats>;
  static_assert(!kDequantizes || Keys::kCodeStages == Values::kCodeStages,
                "both are fetched equally far ahead");

  struct Shared {
    Keys keys;
    Values values;
    alignas(1024) std::byte queries[QueryLayout::kBytes];
    uint4 outputs[8][is_16_bit(kFormat) ? 64 * kOutputRuns : 1];  // each warp's, on their way out
    // Each of these comes with its queries.
    PrefillRow rows[2][kHasRoomForRows ? kPrefillRows : 1];
    KeyRange unmasked[2][8];      // for each warp
    PrefillTask tasks[4];         // written before the place of their queries is free
    PrefillBarriers barriers[2];  // by plane
    ptx::Barrier queries_full;
    ptx::Barrier queries_empty;
    unsigned ticket[2];
  };
};

}  // namespace latens::sm90
