// The prefill kernel's stages of keys and of values, and how codes become what its tensor cores read.
// A ring of values also says where its channels end up. A thread's sums are runs of kRun channels, 4 kRun
// apart, and `accumulator` gives the place of one in its first row.
#pragma once

#include "cuda/common/attention/rows.cuh"
#include "cuda/common/layout.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/attention/lookup.cuh"

namespace latens::sm90 {

// Two stages of keys or of values, which are read as they lie in the cache.
template <int kRowBytes, int kKeys>
struct PlainRing {
  static constexpr int kCodeStages = 0;
  using Layout = common::Swizzled<kRowBytes, kKeys>;
  using FetchedLayout = Layout;
  static constexpr int kRun = 2;
  static constexpr int accumulator(int run, int channel) { return 4 * run + channel; }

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
  static constexpr int kRun = 8;
  __device__ static constexpr int accumulator(int run, int channel) {
    return common::spread_accumulator<kFormat>(run, channel);
  }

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
  static constexpr int kRun = 4;
  static constexpr int accumulator(int run, int channel) { return 8 * run + channel % 2 * 4 + channel / 2; }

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

// Two stages of NVFP4 codes for each producer warp, which it turns into E4M3.
template <int kDim, int kKeys>
struct LookedUpRing {
  static constexpr int kWarpKeys = kKeys / 4;
  static constexpr int kScaleBytes = kDim / 16;
  static constexpr int kCodeStages = 2;
  using FetchedLayout = common::Swizzled<kDim / 2, kWarpKeys>;
  using Scales = Pack<uint32_t, kDim / 64>;

  alignas(1024) std::byte codes[kCodeStages][4][FetchedLayout::kBytes];
  Scales scales[kCodeStages][4][32];
  Tables<Format::kNVFP4> tables;
};

template <int kDim, int kKeys>
struct LookedUpKeys : LookedUpRing<kDim, kKeys> {
  using Ring = LookedUpRing<kDim, kKeys>;
  using Layout = common::Swizzled<kDim, kKeys>;

  alignas(1024) std::byte tiles[2][Layout::kBytes];

  // A lane takes a key 32 channels at a time, or every other 32 where two lanes share it.
  __device__ void fill(unsigned tile, int warp) {
    using Fetched = typename Ring::FetchedLayout;
    constexpr int kStride = 32 * 32 / Ring::kWarpKeys;  // in channels
    const int lane = ptx::fresh_lane();
    const int key = lane % Ring::kWarpKeys;
    const int first = lane / Ring::kWarpKeys * 32;
    const uint32_t from = Fetched::at(key, first / 2);
    const uint32_t to = Layout::at(Ring::kWarpKeys * warp + key, first);
    const auto own_scales = this->scales[tile % 2][warp][key];
    uint4 words;
    uint2 tables[2];
    const auto read = [&](int channel) {
      words =
          reinterpret_cast<const uint4&>(this->codes[tile % 2][warp][Fetched::moved(from, 0, channel / 2)]);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        tables[i] = this->tables.of(own_scales.at[channel / 64], (channel % 64 + first) / 16 + i);
    };
    read(0);
#pragma unroll
    for (int channel = 0; channel < kDim; channel += kStride) {
      const uint2 octets[] = {look_up(words.x, tables[0]), look_up(words.y, tables[0]),
                              look_up(words.z, tables[1]), look_up(words.w, tables[1])};
      if (channel + kStride < kDim) read(channel + kStride);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        reinterpret_cast<uint4&>(tiles[tile % 2][Layout::moved(to, 0, channel + 16 * i)]) = {
            octets[2 * i].x, octets[2 * i].y, octets[2 * i + 1].x, octets[2 * i + 1].y};
      }
    }
  }
};

// Transposed, with the keys in the order of TransposedRing.
template <int kDim, int kKeys>
struct LookedUpValues : LookedUpRing<kDim, kKeys> {
  using Ring = LookedUpRing<kDim, kKeys>;
  static constexpr int kRun = 16;
  static constexpr int accumulator(int run, int channel) { return 32 * run + channel / 2 * 4 + channel % 2; }

  common::Operand<kDim, kKeys / 2> tiles[2];
  common::Operand<8, 16> ones;

  __device__ void fill(unsigned tile, int warp) {
    using Fetched = typename Ring::FetchedLayout;
    constexpr int kSteps = kDim / 64;
    constexpr int kBlocks = Ring::kWarpKeys / 16 * kSteps;  // of 16 keys by 64 channels
    const int lane = ptx::fresh_lane();
    const int key = lane / 4 % 2 * 8 + lane / 8 * 2;
    const uint32_t to = ptx::shared_address(tiles[tile % 2].pairs[warp * Ring::kWarpKeys / 16][lane]);
    typename Ring::Scales own_scales[2];
    uint2 words[2];
    uint2 tables[2];
    const auto read = [&](int block) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int rows = block / kSteps * 16;
        if (block % kSteps == 0) own_scales[i] = this->scales[tile % 2][warp][rows + key + i];
        const uint32_t at = Fetched::moved(Fetched::at(key + i, lane % 4 * 8), rows, block % kSteps * 32);
        words[i] = reinterpret_cast<const uint2&>(this->codes[tile % 2][warp][at]);
        tables[i] = this->tables.of(own_scales[i].at[block % kSteps], lane % 4);
      }
    };
    read(0);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint2 low[] = {look_up(words[0].x, tables[0]), look_up(words[1].x, tables[1])};
      const uint2 high[] = {look_up(words[0].y, tables[0]), look_up(words[1].y, tables[1])};
      if (block + 1 < kBlocks) read(block + 1);
      store_transposed(to + 16 * 64 * block, {{low[0].x, low[1].x, low[0].y, low[1].y},
                                              {high[0].x, high[1].x, high[0].y, high[1].y}});
    }
  }
};

}  // namespace latens::sm90
