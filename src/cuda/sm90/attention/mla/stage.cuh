// The MLA kernel's shared memory.
#pragma once

#include "cuda/common/attention/fetch.cuh"
#include "cuda/common/attention/flush.cuh"
#include "cuda/common/attention/rows.cuh"
#include "cuda/sm90/attention/table.h"
#include "formats/entry_record.h"
#include "formats/mla_record.h"

namespace latens::sm90 {

// Each PV warpgroup holds 256 channels, and each producer warp dequantizes 128. A tile has room for RoPE
// even where its keys have none.
inline constexpr int kLatent = 512;
inline constexpr int kRope = 64;

inline constexpr int kMlaRows = 64;
inline constexpr int kPvWarps = 8;
inline constexpr int kWarpKeys = common::kTileKeys / kPvWarps;  // that each of them loads

// Before its keys, an item's queries pass through the ring as a tile of their own.
inline constexpr int kKeys = -1;
inline constexpr int kQueries = -2;

// A PV thread's sums. There follows one of the softmax thread's two rows, by the PV warpgroup's number, and
// for each stage that row's factors.
inline constexpr int kFlushedRow = 128;
using MlaFlushScratch = common::FlushScratch<kPvWarps, kFlushedRow + common::kRowFloats + 3 * 2>;

using KeyLayout = common::SwizzledByEights<2 * (kLatent + kRope)>;

// 64 keys. Their probabilities take the place of their RoPE, once that has been used.
struct alignas(1024) KeyTile {
  static constexpr int kPanel = 8 * KeyLayout::kSpan;       // 8 keys of 64 channels
  static constexpr int kEights = 8 * KeyLayout::kRowBytes;  // 8 whole keys
  static constexpr int kProbs = kLatent / 64 * kPanel;

  std::byte bytes[KeyLayout::kBytes];

  [[nodiscard]] __device__ uint32_t address() const { return ptx::shared_address(bytes); }

  // Channels 16 * step to 16 * step + 15 of every key.
  [[nodiscard]] __device__ ptx::Matrix keys(int step) const {
    return ptx::Matrix(address(), 16, kEights, true) + (step / 4 * kPanel + step % 4 * 32);
  }

  // These two are of keys 16 * step to 16 * step + 15.
  [[nodiscard]] __device__ ptx::Matrix probs(int step) const { return keys(kLatent / 16 + step); }
  [[nodiscard]] __device__ ptx::Matrix values(int half, int step) const {
    return ptx::Matrix(address() + half * kProbs / 2, kPanel, kEights, true) + step * 2 * kEights;
  }
};

// What a tile of fp8_block keys leaves out of its scales. Latens writes powers of two, which FP16 takes
// exactly. Other writers' mantissas would round the keys, so they go into the scores, and into the tile only
// after that.
template <int kKeys>
struct alignas(8) BlockScales {
  bool has_mantissas[kPvWarps];
  float exponents[kKeys];  // see token_exponent
  float mantissas[4][kKeys];

  [[nodiscard]] __device__ bool any_mantissas() const {
    return *reinterpret_cast<const uint64_t*>(has_mantissas) != 0;
  }
};

template <Format kCacheFormat_, class Shape>
struct MlaShared {
  static constexpr Format kCacheFormat = kCacheFormat_;
  static constexpr Geometry kGeometry = Shape::kGeometry;
  static constexpr bool kIsEntry = kGeometry.values == ValueChannels::kWholeKey;
  static constexpr bool kHasRope = kGeometry.key_dim > kLatent;
  static_assert(kGeometry.is_latent() && kGeometry.value_dim == kLatent &&
                (!kHasRope || kGeometry.key_dim == kLatent + kRope));
  // What the softmax and the sums take a tile for. Dequantized mxfp8 is like a BF16 cache, in every way.
  static constexpr Format kFormat = kCacheFormat == Format::kMXFP8 ? Format::kBF16 : kCacheFormat;
  static_assert(common::PairFormats::has(kFormat));
  static constexpr bool kQuantized = !is_16_bit(kCacheFormat);
  static constexpr bool kSpread = !is_16_bit(kFormat);  // see RecordDequantizer

  // An entry's block scales may lie at its page's end, so they are fetched apart.
  static constexpr EntryRecord kEntry = [] {
    return kIsEntry ? entry_record(kCacheFormat, kGeometry.rope_dim) : EntryRecord{};
  }();
  static constexpr MlaRecord kRecord = mla_record(kFormat, kLatent, kGeometry.rope_dim);
  static constexpr int kRowBytes = kIsEntry ? kEntry.row_bytes() : kRecord.size;
  static constexpr int kScaleBytes = kIsEntry ? kEntry.bytes - kRowBytes : 0;
  using CodeLayout = common::Padded<kRowBytes>;
  // A warp's eight keys lie alike in KeyLayout.
  using FetchedLayout =
      std::conditional_t<kQuantized, CodeLayout, common::SwizzledByEights<2 * kGeometry.key_dim>>;
  static constexpr int kCodeBytes = CodeLayout::kBytes + common::kTileKeys * kScaleBytes;

  static constexpr int kStages = kQuantized ? 2 : 3;
  static constexpr int kRopeTerms = kHasRope ? 1 + int{kFormat == Format::kFP8Block} : 0;
  // Steps of 16 query channels that the softmax warpgroup keeps in registers. wgmma cannot use a thread's
  // first 24, and the PV warpgroups need a larger share of the file when they dequantize keys.
  static constexpr int kHeldSteps = kQuantized ? 28 - larger(kRopeTerms, 1) : 31;
  using Queries = common::Operand<kMlaRows, kLatent + kRopeTerms * kRope - 16 * kHeldSteps>;
  static constexpr int kCodeStages =
      std::min<int>(2, (common::kSharedBytes - kStages * sizeof(KeyTile) - sizeof(Queries)) / kCodeBytes);
  static constexpr int kDequantizingWarps = kQuantized ? kPvWarps : 1;
  // A thread's queries and outputs come in runs of this many pairs of channels.
  static constexpr int kRunPairs = kSpread ? 4 : 1;

  KeyTile tiles[kStages];
  Queries queries;  // the rest
  alignas(128) std::byte codes[std::max(1, kCodeStages* kCodeBytes)];
  // For each four lanes' two rows. Queries have none, so their place takes the item before's normalizers.
  // A sign on the first asks for a flush.
  float2 rescales[kStages][32];
  int finished_item[kStages];  // the item that ends with this tile, or kKeys, or kQueries
  // Whose queries stand in for these codes, or kKeys.
  int query_item[std::max(1, kCodeStages)][kDequantizingWarps];
  KeyRange seen_by_all[4];  // each softmax warp's copy
  BlockScales<kFormat == Format::kFP8Block ? common::kTileKeys : 1> scales[kStages];
  ptx::Barrier loaded[kStages];
  ptx::Barrier probs_full[kStages];
  ptx::Barrier emptied[kStages];
  ptx::Barrier codes_loaded[std::max(1, kCodeStages)][kDequantizingWarps];
};

}  // namespace latens::sm90
