// MLA's shared and tensor memory. Its products are transposed: scores are keys by query rows, and sums are
// channels by query rows. So 512 channels take four columns for each row, and few rows cost few columns.
#pragma once

#include <variant>

#include "cuda/sm100/attention/mla/terms.cuh"
#include "cuda/sm100/attention/table.h"
#include "formats/mla_record.h"

namespace latens::sm100 {

inline constexpr Geometry kMlaGeometry = common::DeepSeekMla::kGeometry;
inline constexpr int kLatent = kMlaGeometry.nope_dim();
inline constexpr int kRope = kMlaGeometry.rope_dim;
static_assert(kMlaGeometry.values == ValueChannels::kLatent && kLatent == 512 && kRope == 64,
              "tensor memory is laid out for these widths");
inline constexpr int kLatentPanels = kLatent / 64;

// Swizzled panels of records whose size is no multiple of a panel's. A TMA copy pads the last with zeros.
template <int kRecordBytes, int kKeys>
struct SwizzledRecords : common::Swizzled<round_up(kRecordBytes, 128), kKeys> {
  static constexpr int kRowBytes = kRecordBytes;
};

template <Format kFormat_, int kRows_>
struct MlaShared {
  static constexpr Format kFormat = kFormat_;
  static constexpr int kRows = kRows_;
  static constexpr DType kType = common::operand_type(kFormat);
  static constexpr bool kQuantized = !is_16_bit(kFormat);
  static constexpr MlaRecord kRecord = mla_record(kFormat, kLatent, kRope);
  // At few rows the block-scaled MMA reads NVFP4 keys where they lie. It needs 128 of them.
  static constexpr bool kNative = kFormat == Format::kNVFP4 && kRows <= 16;
  static constexpr bool kDequantizesKeys = kQuantized && !kNative;
  static constexpr int kKeys = kNative ? 128 : kTileKeys;
  using Terms = std::conditional_t<kNative, QueryTerms<kRows, kLatent>, std::monostate>;
  static constexpr int kRopePanel = kNative ? 0 : kLatentPanels;           // of `queries`
  static constexpr int kRopeTerms = kFormat == Format::kFP8Block ? 2 : 1;  // see common::bf16_terms

  // Tensor memory: the sums, the terms' scales, two buffers of scores, and a ring of slabs for each product.
  static constexpr int kTermScalesAt = 4 * kRows;
  static constexpr int kSlabColumns = 32;
  static constexpr int kScoresAt = kTermScalesAt + (kNative ? kSlabColumns : 0);
  static constexpr int kScoreColumns = kNative ? (kQueryTerms + 1) * kRows : kRows;
  static constexpr int kSlabsAt = kScoresAt + 2 * kScoreColumns;
  static constexpr int kSlabs = (ptx::kTensorColumns - kSlabsAt) / kSlabColumns / 2;
  // Where only the latent has a scale, RoPE's scores are summed apart: after the terms', or in the lanes that
  // an MMA of 64 keys leaves free.
  static constexpr bool kRopeApart = common::kScalesLatent<kFormat, true>;
  static constexpr uint32_t kRopeLanes = kRopeApart && !kNative ? ptx::kUpperLanes : 0;
  static constexpr uint32_t kRopeOffset = kNative ? kQueryTerms * kRows : kRopeLanes;

  using Layout = std::conditional_t<kDequantizesKeys, common::Padded<kRecord.size>,
                                    SwizzledRecords<kRecord.size, kKeys>>;
  using QueryLayout = common::Swizzled<128 * (kRopePanel + kRopeTerms), kRows>;
  using Probs = common::Operand<kKeys, kRows>;
  static constexpr int kStages =
      (common::kSharedBytes - QueryLayout::kBytes - sizeof(Terms) - sizeof(Probs) - 3000) / Layout::kBytes;

  // What the rows' threads tell each other when a task ends.
  struct Ending {
    float2 totals[4][kRows];
    Destination destinations[kRows];
  };

  alignas(1024) std::byte queries[QueryLayout::kBytes];
  alignas(1024) std::byte stages[kStages][Layout::kBytes];
  union {
    Probs probs;
    Ending ending;
  };
  Terms terms;
  alignas(16) float factors[kRows];  // from a row's products to its scores
  float running_maxes[kRows];
  float multipliers[kRows];  // of a row's sums
  float largest[4][kRows];   // by warp
  Channel<kStages> records;
  Channel<kSlabs> slabs[2];
  Handoffs<2> handoffs;
  uint32_t first_column;

  __device__ void init(bool paired) {
    records.init(2, paired ? 2 : 1);
    for (auto& ring : slabs) ring.init(4, 1);
    handoffs.init();
  }

  template <class T>
  [[nodiscard]] __device__ T read(unsigned stage, int key, int byte) const {
    return *reinterpret_cast<const T*>(stages[stage] + Layout::at(key, byte));
  }

  // Of an fp8_block key: the power of two that is left out of its dequantized values.
  [[nodiscard]] __device__ int exponent(unsigned stage, int key) const {
    return common::token_exponent(read<float4>(stage, key, kRecord.scales));
  }
};

}  // namespace latens::sm100
