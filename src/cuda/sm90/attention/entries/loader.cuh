// How a scorer of the entries kernel fills its stage. Shared memory has no room for codes, so a tile's wait
// in registers until the stage is free. They become BF16, exactly and with their channels in order.
#pragma once

#include <climits>

#include "cuda/common/attention/dequantize.cuh"
#include "cuda/common/nvfp4_to_bf16.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/load_store.cuh"
#include "cuda/sm90/attention/entries/stage.cuh"

namespace latens::sm90::entries {

// 16 bytes of one key's codes, in NVFP4 or MXFP8.
template <Format kFormat>
struct Chunk {
  static constexpr int kOctets = 16 / code_bytes(kFormat, 8);

  uint32_t words[4];
  uint32_t scales;

  __device__ void load(const std::byte* codes, const std::byte* scale_bytes) {
    using Scales = std::conditional_t<kFormat == Format::kNVFP4, uint16_t, uint8_t>;
    ptx::load_once(words, codes);
    scales = __ldca(reinterpret_cast<const Scales*>(scale_bytes));
  }

  [[nodiscard]] __device__ uint4 octet(int index) const {
    if constexpr (kFormat == Format::kNVFP4) {
      return common::Nvfp4Block(scales, index / 2).octet(words[index]);
    } else {
      // mxfp8::decode_scale, twice in BF16 and without its branches. The least is subnormal, and the last
      // NaN.
      const uint32_t factor = (max(scales << 7, 0x40U) | (scales + 1) >> 8 << 6) * 0x10001;
      const auto pair = [&](int i) { return common::mxfp8_pair(words[2 * index + i / 2], i % 2, factor); };
      return {pair(0), pair(1), pair(2), pair(3)};
    }
  }
};

// The source of an absent key. It is as long as any record's row.
alignas(16) static __device__ std::byte zeros[kEntryDim + 64];

// One warp's 16 keys of a tile.
class Loader {
 public:
  static constexpr int kKeys = kTileKeys / 4;

  __device__ Loader(Shared& shared, unsigned stage, int warp)
      : keys_(shared.keys[stage]), sources_(shared.sources[stage] + kKeys * warp), first_key_(kKeys * warp) {}

  // Notes where the keys of the next fill lie, and asks L2 for them. Lane i gives the slot of key i % kKeys.
  __device__ void locate(const SlotList& list, int slot) const {
    const auto [page, offset] = list.page_size.divide(slot & INT_MAX);
    const Source held{list.cache.a.codes.at(page, offset, 0), list.cache.a.scales.at(page, offset, 0)};
    const bool is_held = static_cast<unsigned>(slot) < static_cast<unsigned>(list.capacity());
    const int lane = ptx::fresh_lane();
    if (lane < kKeys) sources_[lane] = is_held ? held : Source{zeros, zeros};
    // Two lanes share a key's cache lines.
    if (is_held) {
      ptx::prefetch_to_l2(held.codes + lane / kKeys * 128);
      ptx::prefetch_to_l2(lane < kKeys ? held.codes + 255 : held.scales);
    }
    if (is_held && list.cache.format() != Format::kNVFP4) {
      ptx::prefetch_to_l2(held.codes + 256 + lane / kKeys * 128);
      ptx::prefetch_to_l2(held.codes + 511 + lane / kKeys * list.cache.b.dim);
    }
    __syncwarp();
  }

  template <class Await>
  __device__ void fill(const CacheView& cache, Await await_stage) const {
    cache.format() == Format::kNVFP4 ? fill_from<Format::kNVFP4>(cache, await_stage)
                                     : fill_from<Format::kMXFP8>(cache, await_stage);
  }

 private:
  // Eight neighbouring lanes take 64 channels of a group of keys, so their stores meet no bank twice.
  template <Format kFormat, class Await>
  __device__ void fill_from(const CacheView& cache, Await await_stage) const {
    constexpr int kGroup = Chunk<kFormat>::kOctets;
    constexpr int kGroups = kKeys / kGroup;
    constexpr int kAhead = std::min(kGroups, 5);  // as registers allow
    const unsigned lane = ptx::fresh_lane();
    const int key = static_cast<int>(lane % 8 * kGroup / 8);
    const unsigned channel = lane / 8 * 64 + lane * kGroup % 8 * 8;
    const unsigned shift = __ffs(kFormat == Format::kNVFP4 ? nvfp4::kBlock : cache.a.block) - 1;
    const bool is_whole = kFormat == Format::kNVFP4 || cache.b.dim == 0;
    Chunk<kFormat> chunks[kGroups][2];
    const auto load = [&](int group) {
      const Source source = sources_[kGroup * group + key];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        chunks[group][half].load(source.codes + channel * 2 / kGroup + half * code_bytes(kFormat, kHalf),
                                 source.scales + (channel >> shift) + half * (kHalf >> shift));
      }
    };
#pragma unroll
    for (int group = 0; group < kAhead; ++group) load(group);
    await_stage();
    if (!is_whole) copy_last_channels();
    const uint32_t first = Layout::at(first_key_ + key, static_cast<int>(2 * channel));
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 2 * kGroup; ++i) {
        const int half = i / kGroup;
        // A later group's keys have other bits in their swizzle too.
        const uint32_t to = (first ^ 16 * (i % kGroup + kGroup * group % 8)) +
                            kGroup * group * Layout::kSpan + half * Layout::kBytes / 2;
        const uint4 values = chunks[group][half].octet(i % kGroup);
        if (half == 0 || is_whole || channel + kHalf < kCodedDim)
          *reinterpret_cast<uint4*>(keys_.bytes + to) = values;
      }
      if (group + kAhead < kGroups) load(group + kAhead);
    }
    if (!is_whole) ptx::wait_for_async_copies();
  }

  // A record of 584 bytes keeps the channels after these in BF16.
  static constexpr int kCodedDim = kEntryDim - 64;

  __device__ void copy_last_channels() const {
    const int lane = ptx::fresh_lane();
#pragma unroll
    for (int first = 0; first < kKeys; first += 4) {
      const int key = first + lane / 8;
      const uint32_t to = Layout::at(first_key_ + key, 2 * kCodedDim + lane % 8 * 16);
      ptx::copy_async_or_zero<16>(keys_.address() + to, sources_[key].codes + kCodedDim + lane % 8 * 16,
                                  true);
    }
  }

  Tile& keys_;
  Source* sources_;
  int first_key_;
};

}  // namespace latens::sm90::entries
