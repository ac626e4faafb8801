// MLA's shared and tensor memory. Its products are transposed: scores are keys by query rows, and sums are
// channels by query rows. So 512 channels take four columns for each row, and few rows cost few columns.
#pragma once

#include "cuda/sm100/pipeline.cuh"
#include "formats/mla_record.h"

namespace latens::sm100 {

inline constexpr int kLatent = 512;
inline constexpr int kRope = 64;

template <Format kFormat_, int kRows_>
struct MlaShared {
  static constexpr Format kFormat = kFormat_;
  static constexpr int kRows = kRows_;
  static constexpr DType kType = tile::operand_type(kFormat);
  static constexpr bool kQuantized = !tile::is_16_bit(kFormat);
  static constexpr MlaRecord kRecord = mla_record(kFormat, kLatent, kRope);
  // Where only the latent has a scale, RoPE's scores are summed apart.
  static constexpr bool kRopeApart = tile::kScalesLatent<kFormat, true>;
  static constexpr int kRopeTerms = kFormat == Format::kFP8Block ? 2 : 1;  // see tile::bf16_terms

  // Tensor memory: the sums, the scores, and a ring each of expanded keys and values.
  static constexpr int kScoresAt = 4 * kRows;
  static constexpr int kScoreColumns = kRopeApart ? 2 * kRows : kRows;
  static constexpr int kSlabColumns = 32;
  static constexpr int kScoreBuffers =
      kScoresAt + 2 * kScoreColumns + 4 * kSlabColumns <= ptx::kTensorColumns ? 2 : 1;
  static constexpr int kSlabsAt = kScoresAt + kScoreBuffers * kScoreColumns;
  static constexpr int kSlabs = (ptx::kTensorColumns - kSlabsAt) / kSlabColumns / 2;

  using Layout = std::conditional_t<kQuantized, tile::Padded<kRecord.size>, tile::Swizzled<kRecord.size>>;
  using QueryLayout = tile::Swizzled<2 * (kLatent + kRopeTerms * kRope), kRows>;
  using Weights = tile::Operand<kTileKeys, kRows>;
  static constexpr int kStages =
      smaller((tile::kSharedBytes - QueryLayout::kBytes - sizeof(Weights) - 3072) / Layout::kBytes, 8);

  // What the rows' threads tell each other when a task ends.
  struct Ending {
    float2 totals[4][kRows];
    Destination destinations[kRows];
  };

  alignas(1024) std::byte queries[QueryLayout::kBytes];
  alignas(1024) std::byte stages[kStages][Layout::kBytes];
  union {
    Weights weights;
    Ending ending;
  };
  alignas(16) float factors[kRows];  // from a row's products to its scores
  float references[kRows];
  float multipliers[kRows];  // of a row's sums
  float largest[4][kRows];   // by warp
  Channel<kStages> records;
  Channel<kSlabs> slabs[2];
  Handoffs<kScoreBuffers> handoffs;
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

  // Of an fp8_block key: the power of two that is left out of its expanded values.
  [[nodiscard]] __device__ int exponent(unsigned stage, int key) const {
    return tile::token_exponent(read<float4>(stage, key, kRecord.scales));
  }
};

}  // namespace latens::sm100
