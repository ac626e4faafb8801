// The entries kernel's producer warpgroup. Shared memory has no room for codes, so a tile's wait in registers
// until its stage is free. They become BF16, exactly and with their channels in order.
#pragma once

#include "cuda/common/attention/dequantize.cuh"
#include "cuda/common/nvfp4_to_bf16.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/load_store.cuh"
#include "cuda/sm90/attention/entries/stage.cuh"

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
      const uint32_t factor = common::ExactDequantizer<DType::kBFloat16>::twice(mxfp8::decode_scale(scale));
      const auto pair = [&](int i) { return common::mxfp8_pair(words[2 * index + i / 2], i % 2, factor); };
      return {pair(0), pair(1), pair(2), pair(3)};
    }
  }
};

// A warp has 16 keys. Eight neighbouring lanes take 64 channels of two, so their stores meet no bank twice.
class Producer {
  static constexpr int kWarpKeys = kTileKeys / 4;

 public:
  __device__ Producer(const EntryAttention& problem, Shared& shared, int warp)
      : problem_(problem), shared_(shared), warp_(warp) {}

  __device__ void run(int items) {
    for (unsigned tile = 0; items > 0; ++tile) {
      shared_.listed.wait(tile);
      const TileList& list = shared_.lists[tile % kLists];
      items -= ptx::uniform(list.ends_item);
      const CacheView& cache = problem_.lists[ptx::uniform(list.list)].cache;
      if (cache.format() == Format::kNVFP4) {
        fill<Format::kNVFP4>(list, tile, kRun, kEntryDim);
      } else {
        fill<Format::kMXFP8>(list, tile, cache.a.block, cache.a.dim);
      }
      ptx::fence_proxy_async();
      shared_.dequantized.arrive(tile);
    }
  }

 private:
  template <Format kFormat>
  __device__ void fill(const TileList& list, unsigned tile, int block, int coded_dim) {
    const int lane = ptx::fresh_lane();
    const int first_key = kWarpKeys * warp_ + lane / 4 % 2;
    const int channel = lane / 8 * 64 + lane % 4 * kRun;
    const int shift = __ffs(block) - 1;
    Run<kFormat> runs[kWarpKeys / 2][2];
#pragma unroll
    for (int i = 0; i < kWarpKeys / 2; ++i) {
      const Source source = list.sources[first_key + 2 * i];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        runs[i][half].load(source.codes + code_bytes(kFormat, channel) + code_bytes(kFormat, kHalf) * half,
                           source.scales + ((channel + kHalf * half) >> shift));
      }
    }
    __syncwarp();  // or ptxas starts on the first codes before it has asked for the last
    shared_.summed.wait(tile - kStages);
    Tile& keys = shared_.keys[tile % kStages];
    if (coded_dim < kEntryDim) copy_last_channels(list, keys);
    const uint32_t first = Layout::at(first_key, 2 * channel);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (kFormat == Format::kMXFP8 && half == 1 && channel + kHalf >= coded_dim) break;
#pragma unroll
      for (int i = 0; i < kWarpKeys / 2; ++i) {
#pragma unroll
        for (int octet = 0; octet < 2; ++octet) {
          // A key two further on has other bits in its swizzle too.
          const uint32_t to =
              (first ^ 16 * (octet + 2 * i % 8)) + 2 * i * Layout::kSpan + half * Layout::kBytes / 2;
          *reinterpret_cast<uint4*>(keys.bytes + to) = runs[i][half].octet(octet);
        }
      }
    }
    if (coded_dim < kEntryDim) ptx::wait_for_async_copies();
  }

  // The 64 that a record of 584 bytes keeps in BF16.
  __device__ void copy_last_channels(const TileList& list, Tile& keys) const {
    constexpr int kCoded = kEntryDim - 64;
    const int lane = ptx::fresh_lane();
#pragma unroll 1
    for (int i = 0; i < kWarpKeys; i += 4) {
      const int key = kWarpKeys * warp_ + i + lane / 8;
      ptx::copy_async_or_zero<16>(keys.address() + Layout::at(key, 2 * kCoded + lane % 8 * 16),
                                  list.sources[key].codes + kCoded + lane % 8 * 16, true);
    }
  }

  const EntryAttention& problem_;
  Shared& shared_;
  int warp_;
};

}  // namespace latens::sm90::entries
