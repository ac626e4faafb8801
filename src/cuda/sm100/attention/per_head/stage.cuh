// What per-head attention and block scores share. 128 query rows lie in tensor memory, a lane and a thread
// each, and meet tiles of 16-bit keys in shared memory.
#pragma once

#include "cuda/sm100/attention/pipeline.cuh"

namespace latens::sm100 {

inline constexpr int kHeadRows = 128;

// One plane's way to the tensor core, in half of shared memory.
template <Format kFormat, int kDim>
struct alignas(1024) PlaneRing {
  static constexpr bool kQuantized = !is_16_bit(kFormat);
  static constexpr int kScales = kFormat == Format::kNVFP4 ? kDim / 16 : 0;  // bytes in a row
  using Layout = common::Swizzled<code_bytes(kFormat, kDim)>;
  using Dequantized = common::Swizzled<2 * kDim>;
  static constexpr int kDequantizedBytes = kQuantized ? 2 * Dequantized::kBytes : 0;
  static constexpr int kStages =
      smaller((112 * 1024 - kDequantizedBytes) / (Layout::kBytes + kTileKeys * kScales), 8);

  std::byte bytes[kDequantizedBytes + kStages * (Layout::kBytes + kTileKeys * kScales)];
  Channel<kStages> fetched;
  Channel<2> dequantized;

  __device__ void init() {
    fetched.init(1, kQuantized ? 4 : 1);
    dequantized.init(4, 1);
  }

  __device__ void fetch(const Problem& problem, const common::TensorMaps& tma, int plane, const Item& item,
                        int kv_head, int key, unsigned use) {
    const Plane& from = plane == 0 ? problem.cache.a : problem.cache.b;
    const common::Fetch<kTileKeys> keys(problem, tma, item, key);
    const unsigned stage = fetched.wait_empty(use);
    keys.rows<Layout>(ptx::shared_address(codes(stage)), from.codes, plane, kv_head, fetched.full(use));
    if constexpr (kScales > 0) keys.scales<kScales>(ptx::shared_address(scales(stage)), from.scales, kv_head);
    keys.commit<Layout>(fetched.full(use), 1, kScales > 0);
  }

  // For each warp of a product. The first gets a tile that the MMA can read, and must `commit` after it.
  __device__ const std::byte* take(unsigned use, int warp) {
    const unsigned stage = fetched.wait_full(use);
    std::byte* tile = codes(stage);
    if constexpr (kQuantized) {
      tile = bytes + dequantized.wait_empty(use) * Dequantized::kBytes;
      dequantize(tile, stage, warp);
    }
    ptx::fence_proxy_async();  // 16-bit rows too, as they may have come by cp.async
    if constexpr (kQuantized) {
      fetched.release(use);
      dequantized.fill(use);
      if (warp == 0) dequantized.wait_full(use);
    }
    return tile;
  }

  __device__ void commit(unsigned use) {
    ptx::commit(kQuantized ? dequantized.empty(use) : fetched.empty(use));
  }
  __device__ void drain(unsigned uses) { kQuantized ? dequantized.drain(uses) : fetched.drain(uses); }

 private:
  __device__ std::byte* codes(unsigned stage) { return bytes + kDequantizedBytes + stage * Layout::kBytes; }
  __device__ std::byte* scales(unsigned stage) { return codes(kStages) + stage * kTileKeys * kScales; }

  // Two threads take a key. NVFP4 leaves each eight channels in the order 0, 4, 1, 5, 2, 6, 3, 7.
  __device__ void dequantize(std::byte* to, unsigned stage, int warp) {
    constexpr int kPairs = common::pairs_per_word(kFormat);
    const int key = warp % 2 * 32 + lane();
#pragma unroll 2
    for (int chunk = warp / 2; chunk < Layout::kRowBytes / 16; chunk += 2) {
      const auto four = *reinterpret_cast<const uint4*>(codes(stage) + Layout::at(key, 16 * chunk));
      const uint32_t words[] = {four.x, four.y, four.z, four.w};
      __half2 blocks{};
      if constexpr (kScales > 0)
        blocks =
            common::e4m3_pair(reinterpret_cast<const uint16_t*>(scales(stage) + key * kScales)[chunk], 0);
#pragma unroll
      for (int octet = 0; octet < kPairs; ++octet) {
        const auto pair = [&](int i) {
          return common::dequantize<kFormat>(words[(4 * octet + i) / kPairs], i % kPairs,
                                             common::both(blocks, octet / 2));
        };
        *reinterpret_cast<uint4*>(to + Dequantized::at(key, 16 * (chunk * kPairs + octet))) = {
            pair(0), pair(1), pair(2), pair(3)};
      }
    }
  }
};

// Stores a thread's query, or zeros, in its lane. Returns what undoes the power of two that it is scaled by.
template <Format kFormat, int kDim>
__device__ __forceinline__ float stage_query(uint32_t to, const std::byte* from, DType dtype) {
  uint32_t runs[4][4];
  const auto read = [&](int first) { read_queries<8>(runs, from != nullptr ? from + 2 * first : nullptr); };
  int headroom = 0;
  if (!is_16_bit(kFormat) && dtype == DType::kBFloat16) {
    uint32_t largest = 0;
#pragma unroll 1
    for (int first = 0; first < kDim; first += 32) {
      read(first);
      largest = max(largest, common::largest_bf16(runs));
    }
    headroom = common::fp16_headroom(largest);
  }
#pragma unroll 1
  for (int first = 0; first < kDim; first += 32) {
    read(first);
    uint32_t pairs[16];
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      if constexpr (!is_16_bit(kFormat)) common::match_keys<kFormat>(runs[run], dtype, headroom);
      memcpy(&pairs[4 * run], runs[run], sizeof(runs[run]));
    }
    __syncwarp();
    ptx::store_lane(to + first / 2, pairs);
  }
  return power_of_two(-headroom);
}

// A QK warp's part in one tile. `queries` and `scores` are columns.
template <Format kFormat, int kDim, int kBuffers>
__device__ __forceinline__ void score_tile(PlaneRing<kFormat, kDim>& ring, Handoffs<kBuffers>& handoffs,
                                           const Progress& progress, int warp, uint32_t queries,
                                           uint32_t scores) {
  const auto keys = ptx::SharedMatrix::swizzled(ring.take(progress.tiles, warp));
  if (warp != 0) return;
  handoffs.queries.wait_full(progress.tasks);
  const uint32_t to = scores + handoffs.scores.wait_empty(progress.tiles) * kTileKeys;
  in_one_lane([&] {
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      ptx::mma(common::operand_type(kFormat), {kHeadRows, kTileKeys}, to, queries + 8 * step,
               keys.at(step / 4 * kPanelBytes + step % 4 * 32), step > 0);
    }
    ring.commit(progress.tiles);
    ptx::commit(handoffs.scores.full(progress.tiles));
  });
}

}  // namespace latens::sm100
