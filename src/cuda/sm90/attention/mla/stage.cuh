// The MLA kernel's shared memory, and the dequantization of records into its 16-bit tiles.
#pragma once

#include "cuda/common/attention/fetch.cuh"
#include "cuda/common/attention/flush.cuh"
#include "cuda/common/attention/rows.cuh"
#include "cuda/sm90/attention/table.h"
#include "formats/mla_record.h"

namespace latens::sm90 {

inline constexpr Geometry kMlaGeometry = common::DeepSeekMla::kGeometry;
inline constexpr int kLatent = kMlaGeometry.nope_dim();
inline constexpr int kRope = kMlaGeometry.rope_dim;
static_assert(kMlaGeometry.values == ValueChannels::kLatent && kLatent == 512 && kRope == 64,
              "each PV warpgroup holds 256 channels, and each producer warp dequantizes 128");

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

template <Format kFormat>
struct MlaShared {
  static constexpr bool kQuantized = !is_16_bit(kFormat);
  static constexpr MlaRecord kRecord = mla_record(kFormat, kLatent, kRope);
  using CodeLayout = common::Padded<kRecord.size>;
  static constexpr int kStages = kQuantized ? 2 : 3;
  static constexpr int kRopeTerms = 1 + int{kFormat == Format::kFP8Block};
  // Steps of 16 query channels that the softmax warpgroup keeps in registers. wgmma cannot use a thread's
  // first 24, and the PV warpgroups need a larger share of the file when they dequantize keys.
  static constexpr int kHeldSteps = kQuantized ? 28 - kRopeTerms : 31;
  using Queries = common::Operand<kMlaRows, kLatent + kRopeTerms * kRope - 16 * kHeldSteps>;
  static constexpr int kCodeStages =
      (common::kSharedBytes - kStages * sizeof(KeyTile) - sizeof(Queries)) / CodeLayout::kBytes;
  static constexpr int kDequantizingWarps = kQuantized ? kPvWarps : 1;
  // A thread's queries and outputs come in runs of this many pairs of channels.
  static constexpr int kRunPairs = kQuantized ? 4 : 1;

  KeyTile tiles[kStages];
  Queries queries;  // the rest
  alignas(128) std::byte codes[std::max(1, kCodeStages* CodeLayout::kBytes)];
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

// Dequantizes a quarter of one key, 32 channels at a time. Of those 32, the pair that `dequantize` gives as
// number j of octet i goes to place i of octet j. So a thread's queries and outputs are runs of eight
// neighbouring channels.
template <Format kFormat>
class RecordDequantizer {
  static constexpr MlaRecord kRecord = MlaShared<kFormat>::kRecord;

 public:
  __device__ RecordDequantizer(const std::byte* record, KeyTile& tile) : record_(record), tile_(tile) {}

  template <class Scales>
  __device__ void run(int key, int quarter, Scales& left_out) const {
    __half2 scales[2] = {};
    if constexpr (kFormat == Format::kFP8Block) {
      constexpr uint32_t kMantissa = 0x7FFFFF;
      const int exponent = common::token_exponent(read<float4>(kRecord.scales));
      const auto scale = read<uint32_t>(kRecord.scales + 4 * quarter);
      scales[0] = scales[1] = __float2half2_rn(float_of(scale & ~kMantissa) * power_of_two(-exponent));
      left_out.exponents[key] = static_cast<float>(exponent);
      left_out.mantissas[quarter][key] = float_of((scale & kMantissa) | bits_of(1.0F));
      left_out.has_mantissas[key / kWarpKeys] = __any_sync(~0U, (scale & kMantissa) != 0);
    }
    __half2 block_scales[4];  // blocks i and i + 4 of the quarter
    if constexpr (kFormat == Format::kNVFP4) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        block_scales[i] = common::e4m3_pair(read<uint16_t>(kRecord.scales + 8 * i + 2 * quarter), 0);
    }
    // The tensor cores keep shared memory busy, so reads go a step ahead where registers allow.
    constexpr Format kRopeFormat = common::rope_format(kFormat);
    const int from = code_bytes(kFormat, 128) * quarter;
    auto words = read<Words<kFormat>>(from);
#pragma unroll
    for (unsigned i = 0; i < 4; ++i) {
      if constexpr (kFormat == Format::kNVFP4) {
#pragma unroll
        for (int block = 0; block < 2; ++block)
          scales[block] = common::both(block_scales[i % 2 * 2 + block], i / 2);
      }
      const auto current =
          kFormat == Format::kNVFP4 ? words : read<Words<kFormat>>(from + code_bytes(kFormat, 32) * i);
      if (i < 3) words = read<Words<kFormat>>(from + code_bytes(kFormat, 32) * (i + 1));
      dequantize(KeyLayout::moved(KeyLayout::at(key, 256 * quarter), 0, 64 * i), current, scales);
    }
    if (quarter >= 2) return;
    const auto rope = read<Words<kRopeFormat>>(kRecord.rope + code_bytes(kRopeFormat, 32) * quarter);
    dequantize(KeyLayout::at(key, 2 * kLatent + 64 * quarter), rope, scales);
  }

 private:
  template <Format kPart>
  struct alignas(16) Words {
    uint32_t of_octet[4][4 / common::pairs_per_word(kPart)];
  };

  template <class T>
  [[nodiscard]] __device__ T read(int byte) const {
    return *reinterpret_cast<const T*>(record_ + byte);
  }

  template <Format kPart>
  __device__ void dequantize(uint32_t to, const Words<kPart>& words, const __half2 (&scales)[2]) const {
    constexpr int kPairs = common::pairs_per_word(kPart);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto pair = [&](int i) {
        return common::dequantize<kPart>(words.of_octet[i][j / kPairs], j % kPairs, scales[i / 2]);
      };
      *reinterpret_cast<uint4*>(tile_.bytes + KeyLayout::moved(to, 0, 16 * j)) = {pair(0), pair(1), pair(2),
                                                                                  pair(3)};
    }
  }

  const std::byte* record_;
  KeyTile& tile_;
};

}  // namespace latens::sm90
