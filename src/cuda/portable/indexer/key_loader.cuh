// A warp's keys, from the cache straight to mma's B operand. A dot product does not care in which order its
// channels come, so each lane takes whole 16-byte chunks, and the queries are permuted to suit.
#pragma once

#include "cuda/portable/attention/loader.cuh"
#include "problems/indexer/scoring.h"

namespace latens::portable {

inline constexpr int kLoaderKeys = 32;  // in a tile
inline constexpr int kSlab = 128;       // channels that are in registers at once

// A slab of a tile. A lane holds octets of keys 8 * n + lane / 4, each as four pairs.
struct KeySlab {
  uint32_t pairs[4][4][4];  // [n][octet][pair]
  float scales[4][2];       // fp8_block's, of keys 8 * n + 2 * (lane % 4) + j, as the products lie
};

// Where a lane's octet begins within a slab.
template <Format kFormat>
__device__ __forceinline__ int channel_of(int octet, int quad) {
  constexpr int kOctets = common::pairs_per_word(kFormat);  // in a chunk
  // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): it misreads the table of traits
  return 8 * ((octet / kOctets * 4 + quad) * kOctets + octet % kOctets);
}

// Holds one slab's codes, which are on their way while the slab before them is multiplied. Without kAligned,
// a row may begin anywhere and end within a chunk.
template <Format kFormat, bool kAligned>
class KeyLoader {
 public:
  // The last key stands in for those from `end` on, so no unused slot is read.
  __device__ KeyLoader(const Scoring& scoring, const Divisor& page_size, const ScoringTask& task, int begin,
                       int end)
      : scoring_(scoring),
        page_size_(page_size),
        table_(scoring.pages.data + task.item.request * scoring.pages.stride),
        kv_head_(task.kv_head),
        next_key_(begin + lane()),
        last_key_(end - 1) {
    if (begin >= end) return;
    look_up();
    advance();
    fetch(0);
  }

  // Dequantizes the slab that has come, and asks for slab `next` of this tile or of the one after it.
  // Four-bit codes take long to dequantize and leave registers to spare, so they ask first.
  __device__ void take(KeySlab& to, int next, bool leaves_tile) {
    const Codes codes = codes_;
    if constexpr (kPairs != 4) dequantize(codes, to);
    if (leaves_tile) advance();
    fetch(next);
    if constexpr (kPairs == 4) dequantize(codes, to);
  }

 private:
  static constexpr int kPairs = common::pairs_per_word(kFormat);
  static constexpr int kChunks = 4 / kPairs;  // that a lane has of a key's slab

  struct Codes {
    Chunk chunks[4][kChunks];
    // NVFP4's two for each chunk, MXFP4's one, or in the first, fp8_block's for the lane's own key.
    uint32_t scales[4];
  };

  __device__ void advance() {
    const Plane& plane = scoring_.cache.a;
    const auto page = static_cast<int>(min(page_, static_cast<uint32_t>(scoring_.cache.num_pages - 1)));
    row_ = plane.codes.at(page, offset_, kv_head_);
    row_scales_ = plane.scales.at(page, offset_, kv_head_);
    look_up();
  }

  __device__ void fetch(int slab) {
    const int dim = scoring_.cache.a.dim;
    if constexpr (kFormat == Format::kFP8Block)
      codes_.scales[0] = __ldca(reinterpret_cast<const uint32_t*>(row_scales_));
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int first = kSlab * slab + channel_of<kFormat>(0, lane() % 4);
      const std::byte* codes = of_key(row_, n) + first / 8 * code_bytes(kFormat, 8);
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int left = dim - first - kSlab / kChunks * i;
        codes_.chunks[n][i] = {};
        if constexpr (kAligned) {
          if (left > 0) ptx::load_once(codes_.chunks[n][i].at, codes + 64 * i);
        } else {
          codes_.chunks[n][i] = Chunk::load(codes + 64 * i, smaller(larger(left, 0) / (2 * kPairs), 4));
        }
      }
      if constexpr (kFormat == Format::kNVFP4) {
        const auto* scales = reinterpret_cast<const uint8_t*>(of_key(row_scales_, n)) + first / 16;
        codes_.scales[n] = 0;
        if constexpr (kAligned) {
          if (first < dim) codes_.scales[n] = __ldca(reinterpret_cast<const uint16_t*>(scales));
        } else {
          if (first < dim) codes_.scales[n] = scales[0] | (first + 16 < dim ? scales[1] << 8 : 0);
        }
      } else if constexpr (kFormat == Format::kMXFP4) {
        const auto* scale = reinterpret_cast<const uint8_t*>(of_key(row_scales_, n)) + first / mxfp4::kBlock;
        codes_.scales[n] = 0;
        if (first < dim) codes_.scales[n] = __ldca(scale);
      }
    }
  }

  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  // Each lane finds one key of a tile, and tells the lanes that read it.
  __device__ static const std::byte* of_key(const std::byte* address, int n) {
    return reinterpret_cast<const std::byte*>(
        __shfl_sync(~0U, reinterpret_cast<uintptr_t>(address), 8 * n + lane() / 4));
  }

  // The entry is not looked at until the next `advance`, so that nothing waits for it.
  __device__ void look_up() {
    const auto [index, offset] = page_size_.divide(smaller(next_key_, last_key_));
    page_ = table_[index];
    offset_ = offset;
    next_key_ += kLoaderKeys;
  }

  __device__ static void dequantize(const Codes& codes, KeySlab& to) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if constexpr (kFormat == Format::kMXFP4) {
        dequantize_mxfp4(codes.chunks[n][0], static_cast<uint8_t>(codes.scales[n]), to.pairs[n]);
      } else {
#pragma unroll
        for (int i = 0; i < kChunks; ++i)
          dequantize(codes.chunks[n][i], codes.scales[n], to.pairs[n] + kPairs * i);
      }
      if constexpr (kFormat == Format::kFP8Block) {
#pragma unroll
        for (int j = 0; j < 2; ++j)
          to.scales[n][j] = float_of(__shfl_sync(~0U, codes.scales[0], 8 * n + lane() % 4 * 2 + j));
      }
    }
  }

  // A chunk is one block. Its values come out in BF16 and in their own order, as the queries are.
  __device__ static void dequantize_mxfp4(const Chunk& codes, uint8_t scale, uint32_t (*octets)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      Chunk values[2];
      common::ExactDequantizer<DType::kBFloat16>::mxfp4({{codes.at[i], codes.at[i + 1]}}, scale, values);
      memcpy(octets + i, values, sizeof(values));
    }
  }

  __device__ static void dequantize(const Chunk& codes, uint32_t scales, uint32_t (*octets)[4]) {
#if __CUDA_ARCH__ >= 890
    const __half2 scale_pair = common::e4m3_pair(scales, 0);
#else
    // These GPUs have no instruction for E4M3.
    const __half2 scale_pair =
        __floats2half2_rn(E4M3::decode(scales & 0xFF), E4M3::decode(scales >> 8 & 0xFF));
    if constexpr (kPairs == 2) {
      Chunk values[2];
      common::ExactDequantizer<DType::kFloat16>::e4m3(codes, values);
      memcpy(octets, values, sizeof(values));
    } else
#endif
    {
      constexpr Format kCodes = kFormat == Format::kFP8Block ? Format::kFP8 : kFormat;
#pragma unroll
      for (int i = 0; i < 4 * kPairs; ++i) {
        octets[i / 4][i % 4] =
            common::dequantize<kCodes>(codes.at[i / kPairs], i % kPairs, common::both(scale_pair, i / 8));
      }
    }
  }

  const Scoring& scoring_;
  const Divisor& page_size_;
  const int* table_;
  int kv_head_;
  int next_key_;
  int last_key_;
  uint32_t page_ = 0;
  int offset_ = 0;
  const std::byte* row_ = nullptr;
  const std::byte* row_scales_ = nullptr;
  Codes codes_{};
};

}  // namespace latens::portable
