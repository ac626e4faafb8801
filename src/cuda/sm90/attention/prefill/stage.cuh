// The prefill kernel's shape and its shared memory.
#pragma once

#include "cuda/common/attention/fetch.cuh"
#include "cuda/common/attention/flush.cuh"
#include "cuda/sm90/attention/prefill/rings.cuh"
#include "cuda/sm90/attention/table.h"

namespace latens::sm90 {

inline constexpr int kPrefillRows = 128;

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

// With kFp8Products, all four operands are E4M3.
template <Format kFormat_, class Shape, bool kFp8Products_ = false>
struct PrefillConfig {
  static constexpr Format kFormat = kFormat_;
  static_assert(!Shape::kGeometry.is_latent() && common::HeadFormats::has(kFormat),
                "keys and values have a ring each");
  static constexpr int kDim = Shape::kGeometry.key_dim;
  static constexpr bool kFp8Products = kFp8Products_;
  static constexpr bool kDequantizes = !is_16_bit(kFormat) && !kFp8Products;
  static constexpr bool kLooksUp = kFormat == Format::kNVFP4 && kFp8Products;
  static constexpr DType kType = kFp8Products ? DType::kE4M3 : common::operand_type(kFormat);
  static constexpr int kValueDim = Shape::kGeometry.value_dim;
  // A wider output leaves registers for only half the keys, and so do long keys' codes shared memory.
  static constexpr int kKeys = kValueDim > 128 || (kDequantizes && kDim > 128) ? 64 : 128;
  // One warpgroup cannot do all the loading in time, but ptxas refuses a 256-wide wgmma in a block of four.
  static constexpr int kProducers = (!kFp8Products || kLooksUp) && kValueDim < 256 ? 2 : 1;
  // With nothing to dequantize the second sets up the tasks, and both leave registers for the queries.
  static constexpr bool kSetsUpApart = kProducers == 2 && is_16_bit(kFormat);
  static constexpr bool kHoldsQueries = kDim <= 128 && !kDequantizes && !kLooksUp;
  // Whether the next task's queries may come while this one runs.
  static constexpr bool kFreesQueries = kHoldsQueries || kFp8Products;
  static constexpr bool kHasRoomForRows = !kDequantizes || kFormat != Format::kFP8 || kDim < 256;
  static constexpr int kOutputRuns = kDim <= 128 ? kDim / 32 : 1;  // of 32 channels, as there is room
  static constexpr int kThreads = (2 + kProducers) * ptx::kWarpgroup;
  static constexpr int kConsumerRegisters = [] {
    if (kProducers == 2 && kDequantizes) return kKeys == 128 ? 208 : 184;
    if (kProducers == 2 && kLooksUp) return 216;
    if (kDim > 128 && kFp8Products) return 224;
    return kValueDim == 256 && !is_16_bit(kFormat) ? 216 : 232;
  }();
  static constexpr int kProducerRegisters =
      kProducers == 1 ? 504 - 2 * kConsumerRegisters : 256 - kConsumerRegisters;
  using QueryLayout = common::Swizzled<2 * kDim, kPrefillRows>;  // 8-bit queries fill half of each row
  using RoundedLayout = common::Swizzled<kDim, kPrefillRows>;
  using Keys = std::conditional_t<
      kDequantizes, DequantizedRing<kFormat, kDim, kKeys, false>,
      std::conditional_t<kLooksUp, LookedUpKeys<kDim, kKeys>, PlainRing<kDim * size_of(kType), kKeys>>>;
  using Fp8Values =
      std::conditional_t<kLooksUp, LookedUpValues<kValueDim, kKeys>, TransposedRing<kValueDim, kKeys>>;
  using Values =
      std::conditional_t<kDequantizes, DequantizedRing<kFormat, kValueDim, kKeys, true>,
                         std::conditional_t<kFp8Products, Fp8Values, PlainRing<2 * kValueDim, kKeys>>>;
  static constexpr int kFlushedRowFloats = common::kRowFloats + 2;
  using FlushScratch = common::FlushScratch<8, kValueDim / 2 + 2 * kFlushedRowFloats>;
  static_assert(!kDequantizes || Keys::kCodeStages == Values::kCodeStages,
                "both are fetched equally far ahead");

  struct Shared {
    Keys keys;
    Values values;
    alignas(1024) std::byte queries[QueryLayout::kBytes];
    std::byte rounded[kFp8Products && !kHoldsQueries ? RoundedLayout::kBytes : 1];  // the same in E4M3
    uint4 outputs[8][is_16_bit(kFormat) ? 64 * kOutputRuns : 1];  // each warp's, on their way out
    float offsets[kFp8Products ? kPrefillRows : 1];  // what centring took from the scores, in natural log
    // Each of these comes with its queries.
    PrefillRow rows[2][kHasRoomForRows ? kPrefillRows : 1];
    KeyRange unmasked[2][8];      // for each warp
    PrefillTask tasks[4];         // written before the place of their queries is free
    PrefillBarriers barriers[2];  // by plane
    ptx::Barrier queries_full;
    ptx::Barrier queries_empty;
    unsigned ticket[2];
    int2 runs[kSetsUpApart ? 1 : kProducers][4][kHasRoomForRows ? 32 : 1];  // for TilePlaces
  };
};

}  // namespace latens::sm90
