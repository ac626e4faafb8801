// The dequantization of records into the MLA kernel's 16-bit tiles. Four lanes share a key.
#pragma once

#include "cuda/common/attention/dequantize.cuh"
#include "cuda/sm90/attention/mla/stage.cuh"

namespace latens::sm90 {

// Dequantizes a quarter of one key, 32 channels at a time. Of those 32, the pair that `dequantize` gives as
// number j of octet i goes to place i of octet j. So a thread's queries and outputs are runs of eight
// neighbouring channels.
template <class Shared>
class RecordDequantizer {
  static constexpr Format kFormat = Shared::kFormat;
  static constexpr MlaRecord kRecord = Shared::kRecord;

 public:
  __device__ RecordDequantizer(const std::byte* record, KeyTile& tile) : record_(record), tile_(tile) {}

  template <class Scales>
  __device__ void run(int key, int quarter, const std::byte* entry_scales, Scales& left_out) const {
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
    if constexpr (Shared::kIsEntry) {
      const uint2 bytes = reinterpret_cast<const uint2*>(entry_scales)[quarter];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        block_scales[i] = common::e4m3_pair(__byte_perm(bytes.x, bytes.y, 0x40 + 0x11 * i), 0);
    } else if constexpr (kFormat == Format::kNVFP4) {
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
    if (!Shared::kHasRope || quarter >= 2) return;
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

// An mxfp8 entry's scales have the range of BF16, and so may its last channels. So it becomes BF16, exactly,
// with its channels in order.
template <class Shared>
__device__ void dequantize_mxfp8(const std::byte* row, const std::byte* scales, KeyTile& tile, int key,
                                 int quarter) {
  constexpr EntryRecord kEntry = Shared::kEntry;
  const auto store = [&](int byte, uint4 chunk) {
    *reinterpret_cast<uint4*>(tile.bytes + KeyLayout::moved(KeyLayout::at(key, 32 * quarter), 0, byte)) =
        chunk;
  };
#pragma unroll
  for (int first = 0; first < kEntry.coded_dim(); first += 64) {
    const auto codes = *reinterpret_cast<const common::Chunk*>(row + first + 16 * quarter);
    using Exact = common::ExactDequantizer<DType::kBFloat16>;
    const auto byte = static_cast<uint8_t>(scales[first / kEntry.block + 16 * quarter / kEntry.block]);
    const uint32_t scale = Exact::twice(mxfp8::decode_scale(byte));
    const auto pair = [&](int i) { return common::mxfp8_pair(codes.at[i / 2], i % 2, scale); };
    store(2 * first, {pair(0), pair(1), pair(2), pair(3)});
    store(2 * first + 16, {pair(4), pair(5), pair(6), pair(7)});
  }
#pragma unroll
  for (int byte = 0; byte < kEntry.bf16_dim / 2; byte += 16)
    store(2 * kEntry.coded_dim() + byte,
          *reinterpret_cast<const uint4*>(row + kEntry.coded_dim() + 32 * quarter + byte));
}

}  // namespace latens::sm90
