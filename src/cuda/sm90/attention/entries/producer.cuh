// The entries kernel's producer warps. Shared memory has no room for codes, so a tile's wait in registers
// until its stage is free. They become BF16, exactly and with their channels in order.
#pragma once

#include <climits>

#include "cuda/common/attention/dequantize.cuh"
#include "cuda/common/nvfp4_to_bf16.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/load_store.cuh"
#include "cuda/sm90/attention/entries/slots.cuh"

namespace latens::sm90::entries {

// 16 channels of one key, in NVFP4 or MXFP8.
template <Format kFormat>
struct Run {
  static constexpr int kBytes = code_bytes(kFormat, kRun);

  uint32_t words[kBytes / 4];
  uint32_t scale;

  __device__ void load(const std::byte* codes, const std::byte* scale_byte) {
    ptx::load_once(words, codes);
    scale = __ldca(reinterpret_cast<const uint8_t*>(scale_byte));
  }

  [[nodiscard]] __device__ uint4 octet(int index) const {
    if constexpr (kFormat == Format::kNVFP4) {
      return common::Nvfp4Block(scale).octet(words[index]);
    } else {
      // mxfp8::decode_scale, twice in BF16 and without its branches. The least is subnormal, and the last
      // NaN.
      const uint32_t factor = (max(scale << 7, 0x40U) | (scale + 1) >> 8 << 6) * 0x10001;
      const auto pair = [&](int i) { return common::mxfp8_pair(words[2 * index + i / 2], i % 2, factor); };
      return {pair(0), pair(1), pair(2), pair(3)};
    }
  }
};

// The source of an absent key. It is as long as any record's row.
alignas(16) static __device__ std::byte zeros[kEntryDim + 64];

// A warp has eight keys. Eight neighbouring lanes take 64 channels of two, so their stores meet no bank
// twice.
class Producer {
  static constexpr int kWarpKeys = kTileKeys / kProducerWarps;

 public:
  __device__ Producer(const EntryAttention& problem, const Work& work, Shared& shared, int warp)
      : problem_(problem), work_(work), reader_(problem, work), shared_(shared), warp_(warp) {}

  // Slots are read a tile ahead. An item without keys still has one tile.
  __device__ void run() {
    const auto blocks = static_cast<int>(gridDim.x);
    unsigned tile = 0;
    TileSlots slots = reader_.first_of(static_cast<int>(blockIdx.x));
    for (auto index = static_cast<int>(blockIdx.x); index < work_.items; index += blocks) {
      const int token = work_.at(index).token;
      slots = reader_.first_with_keys(token, slots);
      for (bool ends = false; !ends; ++tile) {
        const int following = slots.tile + work_.splits.value;
        ends = following >= work_.tiles;
        TileSlots ahead = ends ? reader_.first_of(index + blocks) : reader_.read(token, following);
        const SlotList& list = problem_.lists[reader_.list_of(slots.tile)];
        const bool is_nvfp4 = list.cache.format() == Format::kNVFP4;
        const Source own = source_of(list, warp_ < kProducerWarps / 2 ? slots.low : slots.high);
        is_nvfp4 ? fill<Format::kNVFP4>(list, own, tile) : fill<Format::kMXFP8>(list, own, tile);
        if (!ends) {
          ahead = reader_.first_with_keys(token, ahead);
          ends = ahead.tile >= work_.tiles;
          if (ends) ahead = reader_.first_of(index + blocks);
        }
        const TileFacts facts{reader_.present(slots), is_nvfp4 ? common::kBf16Nvfp4Unit : 1, int{ends}};
        if (warp_ == 0 && ptx::fresh_lane() == 0) shared_.facts[tile % kStages] = facts;
        ptx::fence_proxy_async();
        shared_.dequantized.arrive(tile);
        slots = ahead;
      }
    }
  }

 private:
  struct Source {
    const std::byte* codes;
    const std::byte* scales;
  };

  __device__ static Source source_of(const SlotList& list, int slot) {
    const auto [page, offset] = list.page_size.divide(slot & INT_MAX);
    const Source held{list.cache.a.codes.at(page, offset, 0), list.cache.a.scales.at(page, offset, 0)};
    return static_cast<unsigned>(slot) < static_cast<unsigned>(list.capacity()) ? held : Source{zeros, zeros};
  }

  // Each lane has the address of one of 32 keys. This gives that of one of the warp's.
  [[nodiscard]] __device__ const std::byte* of_key(const std::byte* own, int key) const {
    return reinterpret_cast<const std::byte*>(
        __shfl_sync(~0U, reinterpret_cast<uintptr_t>(own), kWarpKeys * warp_ % 32 + key));
  }

  template <Format kFormat>
  __device__ void fill(const SlotList& list, Source own, unsigned tile) {
    const unsigned lane = ptx::fresh_lane();
    const int first_key = static_cast<int>(lane / 4 % 2);
    const unsigned channel = lane / 8 * 64 + lane % 4 * kRun;
    const unsigned shift = __ffs(kFormat == Format::kNVFP4 ? kRun : list.cache.a.block) - 1;
    const bool is_whole = kFormat == Format::kNVFP4 || list.cache.b.dim == 0;
    Run<kFormat> runs[kWarpKeys / 2][2];
#pragma unroll
    for (int i = 0; i < kWarpKeys / 2; ++i) {
      const std::byte* codes = of_key(own.codes, first_key + 2 * i);
      const std::byte* scales = of_key(own.scales, first_key + 2 * i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        runs[i][half].load(codes + channel / kRun * Run<kFormat>::kBytes + half * code_bytes(kFormat, kHalf),
                           scales + (channel >> shift) + half * (kHalf >> shift));
      }
    }
    shared_.summed.wait(tile - kStages);
    Tile& keys = shared_.keys[tile % kStages];
    if (!is_whole) copy_last_channels(own.codes, keys);
    const uint32_t first = Layout::at(kWarpKeys * warp_ + first_key, static_cast<int>(2 * channel));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && !is_whole && channel + kHalf >= kCodedDim) break;
#pragma unroll
      for (int i = 0; i < kWarpKeys / 2; ++i) {
#pragma unroll
        for (int octet = 0; octet < 2; ++octet) {
          // A key two further on has other bits in its swizzle too.
          const uint32_t to =
              (first ^ 16 * (octet + 2 * i)) + 2 * i * Layout::kSpan + half * Layout::kBytes / 2;
          *reinterpret_cast<uint4*>(keys.bytes + to) = runs[i][half].octet(octet);
        }
      }
    }
    if (!is_whole) ptx::wait_for_async_copies();
    __syncwarp();
  }

  // A record of 584 bytes keeps the channels after these in BF16.
  static constexpr int kCodedDim = kEntryDim - 64;

  __device__ void copy_last_channels(const std::byte* codes, Tile& keys) const {
    const int lane = ptx::fresh_lane();
#pragma unroll 1
    for (int first = 0; first < kWarpKeys; first += 4) {
      const int key = first + lane / 8;
      const uint32_t to = Layout::at(kWarpKeys * warp_ + key, 2 * kCodedDim + lane % 8 * 16);
      ptx::copy_async_or_zero<16>(keys.address() + to, of_key(codes, key) + kCodedDim + lane % 8 * 16, true);
    }
  }

  const EntryAttention& problem_;
  const Work& work_;
  SlotReader reader_;
  Shared& shared_;
  int warp_;
};

}  // namespace latens::sm90::entries
