// 64 keys and values as they lie in shared memory, and their way into registers as wgmma's A operand.
// Dequantized values never return to shared memory: a latent is dequantized twice, as a key and as a value.
#pragma once

#include <type_traits>

#include "cuda/common/attention/fetch.cuh"
#include "cuda/common/attention/flush.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/attention/table.h"
#include "formats/mla_record.h"

namespace latens::sm90 {

using common::Thread;

// ldmatrix needs records to be padded. Other readers do without, which is faster to fill.
template <Format kFormat, class Shape, bool kPadded = true>
struct Stage {
  static constexpr Geometry kGeometry = Shape::kGeometry;
  static constexpr bool kMla = kGeometry.is_latent();
  static constexpr int kDim = kGeometry.nope_dim();
  static_assert(kGeometry.value_dim == kDim && kDim % 64 == 0, "one reader's batches serve keys and values");
  static constexpr int kRope = kGeometry.rope_dim;
  static constexpr bool kInterleaved = common::kIsInterleaved<Shape>;
  // An MLA record holds its block scales, in ScaleOrder::kQuarters. Others are fetched apart, in order.
  static constexpr bool kIsRecord = kGeometry.values == ValueChannels::kLatent;
  static_assert(kIsRecord
                    ? (kDim == 256 || kDim == 512) && (kRope == 0 || kRope == 64) &&
                          common::PairFormats::has(kFormat) && (kFormat != Format::kFP8Block || kDim == 512)
                    : kRope == 0 && common::HeadFormats::has(kFormat),
                "the readers know where these formats' block scales lie, and a record's at these widths");
  static_assert(!kInterleaved || (kFormat == Format::kNVFP4 && kDim == 128));
  static constexpr MlaRecord kRecord = mla_record(kFormat, kDim, kRope);
  using Records =
      std::conditional_t<is_16_bit(kFormat) && kRecord.size % 256 == 128, common::SwizzledLines<kRecord.size>,
                         common::Linear<kRecord.size, kRecord.size | (kPadded ? 16 : 0)>>;
  using Layout = std::conditional_t<kIsRecord, Records, common::Swizzled<code_bytes(kFormat, kDim)>>;

  static constexpr int kPlanes = kMla ? 1 : 2;
  static constexpr int kValues = kMla ? 0 : Layout::kBytes;
  static constexpr int kTmaBytes = kValues + Layout::kBytes;
  static constexpr int kScaleBytes = !kIsRecord && kFormat == Format::kNVFP4 ? kDim / 16 : 0;
  static constexpr int kScaleStride = kIsRecord ? Layout::kSpan : kScaleBytes;
  static constexpr int kKeyScales = kIsRecord ? kRecord.scales : kTmaBytes;
  static constexpr int kValueScales = kKeyScales + (kPlanes - 1) * common::kTileKeys * kScaleBytes;
  static constexpr int kQuarter = kDim / 64;  // of a record's NVFP4 scales, in bytes

  // A swizzle repeats every 8 rows, counted from address 0.
  alignas(Layout::kSwizzled ? 8 * Layout::kSpan
                            : 128) std::byte bytes[kTmaBytes + kPlanes * common::kTileKeys * kScaleBytes];

  [[nodiscard]] __device__ uint32_t address() const { return ptx::shared_address(bytes); }

  template <class T>
  __device__ T& scales(int start, int key, int byte) {
    return *reinterpret_cast<T*>(bytes + start + key * kScaleStride + byte);
  }

  static common::TensorMaps tensor_maps(const Problem& problem, bool read_once) {
    common::TensorMaps tma = common::make_tensor_maps<Layout>(problem, common::kTileKeys, read_once);
    // One warp issues all of a tile's copies, and for short rows TMA copies take it longer.
    if (tma.box_tokens == 1 && Layout::kRowBytes < 512) tma.box_tokens = 0;
    return tma;
  }

  __device__ void fill(const common::Fetch<common::kTileKeys>& fetch, const CacheView& cache, int head,
                       ptx::Barrier& full) {
    if constexpr (kScaleBytes > 0) {
      fetch.scales<kScaleBytes>(address() + kKeyScales, cache.a.scales, head);
      if constexpr (!kMla && !kInterleaved)
        fetch.scales<kScaleBytes>(address() + kValueScales, cache.b.scales, head);
    }
    fetch.rows<Layout>(address(), cache.a.codes, 0, head, full);
    if constexpr (!kMla) fetch.rows<Layout>(address() + kValues, cache.b.codes, 1, head, full);
    if constexpr (kInterleaved)
      fetch.interleaved_scales(&scales<uint2>(kValueScales, 0, 0), cache.b.scales, head);
    fetch.commit<Layout>(full, kPlanes, kScaleBytes > 0);
  }
};

// The codes for one batch of wgmmas, as ldmatrix gives them. They are loaded a batch ahead of their use.
template <Format kFormat, int kOctets = 4>
struct Codes {
  static constexpr int kPairs = common::pairs_per_word(kFormat);
  static constexpr int kLoads = ceil_div(kOctets, kPairs);
  uint32_t words[kLoads][4];
};

// Reads a warp's 16 keys, 64 channels to a batch.
template <Format kFormat, class Shape>
class KeyReader {
  using Stage = sm90::Stage<kFormat, Shape>;
  static constexpr int kDim = Stage::kDim;
  using Layout = typename Stage::Layout;

 public:
  // fp8_block: the powers of two taken out of this thread's two tokens' values.
  int exponents[2] = {};

  __device__ KeyReader(Stage& stage, const Thread& thread)
      : stage_(stage),
        key_(16 * thread.warp + thread.row),
        parity_(thread.quad / 2),
        address_(stage.address() + Layout::at(16 * thread.warp + thread.lane % 16, thread.lane / 16 * 16)) {}

  // fp8_block's scales are left to the scores, so that no key is rounded.
  [[nodiscard]] __device__ float block_scale(int key, int block) const {
    return stage_.template scales<float>(Stage::kKeyScales, key_ + 8 * key, 4 * block);
  }

  // Then they become FP16 in place, for the ValueReader, and each token's power of two moves into its
  // probabilities.
  template <int kCount>
  __device__ void convert_scales(float (&scores)[kCount]) {
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      const auto four = stage_.template scales<float4>(Stage::kKeyScales, key_ + 8 * key, 0);
      exponents[key] = common::token_exponent(four);
      const float inverse = power_of_two(-exponents[key]);
      __syncwarp();
      if (threadIdx.x % 4 == 0) {
        stage_.template scales<uint2>(Stage::kKeyScales, key_ + 8 * key, 0) = {
            common::pack<DType::kFloat16>(four.x * inverse, four.y * inverse),
            common::pack<DType::kFloat16>(four.z * inverse, four.w * inverse)};
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] += static_cast<float>(exponents[i / 2 % 2]);
  }

  template <Format kPart>
  [[nodiscard]] __device__ Codes<kPart> load(int batch) {
    const int first_byte = batch < kDim / 64 ? code_bytes(kFormat, 64 * batch) : Stage::kRecord.rope;
    if constexpr (kPart == Format::kNVFP4) read_nvfp4_scales(batch);
    Codes<kPart> codes;
#pragma unroll
    for (int i = 0; i < codes.kLoads; ++i) {
      ptx::load_matrices(codes.words[i], Layout::moved(address_, 0, first_byte + 32 * i));
    }
    return codes;
  }

  // Gives four steps of 16 channels. The channels come out permuted, and the queries are staged to match.
  template <Format kPart>
  __device__ void dequantize(uint32_t (&steps)[4][4], const Codes<kPart>& codes, int batch) const {
#pragma unroll
    for (int octet = 0; octet < 8; ++octet) {
      const int chunk = octet / codes.kPairs;  // of 16 bytes
#pragma unroll
      for (int key = 0; key < 2; ++key) {
        const uint32_t word = codes.words[chunk / 2][chunk % 2 * 2 + key];
        steps[octet / 2][octet % 2 * 2 + key] =
            common::dequantize<kPart == Format::kFP8Block ? Format::kFP8 : kPart>(
                word, octet % codes.kPairs,
                kPart == Format::kNVFP4 ? nvfp4_scale(key, batch, chunk) : __half2{});
      }
    }
  }

 private:
  // A thread's word of a chunk lies in the chunk's first or second block, by `parity_`.
  __device__ void read_nvfp4_scales(int batch) {
    const auto word = [&](int key, int byte) {
      return stage_.template scales<uint32_t>(Stage::kKeyScales, key_ + 8 * key, byte);
    };
    if constexpr (!Stage::kIsRecord) {
      scales_[0] = __byte_perm(word(0, 4 * batch), word(1, 4 * batch), 0x6420 + parity_ * 0x1111);
    } else if (batch % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) scales_[i] = word(i / 2, (i % 2 * 2 + parity_) * Stage::kQuarter + batch);
    }
  }

  [[nodiscard]] __device__ __half2 nvfp4_scale(int key, int batch, int chunk) const {
    if constexpr (Stage::kIsRecord)
      return common::both(common::e4m3_pair(scales_[2 * key + chunk], batch / 2 % 2), batch % 2);
    return common::both(common::e4m3_pair(scales_[0], key), chunk);
  }

  Stage& stage_;
  int key_;
  int parity_;
  uint32_t address_;
  uint32_t scales_[4];
};

// Reads a warp's quarter of the channels, transposed. A batch is 32 tokens by up to 32 channels.
// A slice is 8 channels, one for each `Thread::row`, and two slices make a warp's part of one wgmma.
template <Format kFormat, class Shape>
class ValueReader {
  using Stage = sm90::Stage<kFormat, Shape>;
  static constexpr int kDim = Stage::kDim;
  using Layout = typename Stage::Layout;
  static constexpr int kPairs = common::pairs_per_word(kFormat);
  // Where a warp's quarter is not whole batches, a batch is its quarter of 64 channels.
  static constexpr bool kByPanels = kDim % 128 != 0;
  // In NVFP4 two warps then share a chunk of 16 bytes, and take two nibbles in four each.
  static constexpr bool kSharesChunks = kByPanels && kFormat == Format::kNVFP4;
  // An NVFP4 record has the scales of every second chunk side by side.
  static constexpr bool kByQuarters = Stage::kIsRecord && kFormat == Format::kNVFP4;
  static constexpr int kChunkStep = kByPanels && kDim > 64 ? (kSharesChunks ? 2 : 4) : kByQuarters ? 2 : 1;

 public:
  static constexpr int kSlices = kByPanels ? 2 : 4;    // in a batch
  static constexpr int kGroups = kDim / 32 / kSlices;  // batches for each 32 tokens
  using Batch = Codes<kFormat, kSlices>;

  // Slice kRun * i + j is channel first_channel + kRunStride * i + j.
  static constexpr int kRun = std::min(kPairs, kSlices);
  static constexpr int kRunStride = 8 * kPairs * kChunkStep;
  __device__ static int first_channel(const Thread& thread) {
    return (8 * first_chunk(thread.warp) + thread.row) * kPairs + (kSharesChunks ? thread.warp % 2 * 2 : 0);
  }

  __device__ ValueReader(Stage& stage, const Thread& thread)
      : stage_(stage),
        thread_(thread),
        address_(stage.address() + Stage::kValues + Layout::at(thread.lane, 16 * first_chunk(thread.warp))) {}

  [[nodiscard]] __device__ Batch load(int half, int group) const {
    Batch codes;
#pragma unroll
    for (int i = 0; i < Batch::kLoads; ++i) {
      const int byte = 16 * kChunkStep * (group * Batch::kLoads + i);
      ptx::load_matrices_transposed(codes.words[i], Layout::moved(address_, 32 * half, byte));
    }
    return codes;
  }

  // A word holds two tokens, so its scales are a pair too.
  __device__ void read_scales(int half) {
#pragma unroll
    for (int octet = 0; octet < 4; ++octet) {
      const int key = 32 * half + 8 * octet + 2 * thread_.quad;
      if constexpr (kFormat == Format::kFP8Block) {
        scales_[octet][0] = stage_.template scales<uint16_t>(Stage::kValueScales, key, 2 * thread_.warp) |
                            stage_.template scales<uint16_t>(Stage::kValueScales, key + 1, 2 * thread_.warp)
                                << 16;
      } else if constexpr (kFormat == Format::kNVFP4) {
        const int block = 2 * first_chunk(thread_.warp) + thread_.row / 4;
        const int byte = kByQuarters ? block % 4 * Stage::kQuarter + block / 4 : block;
        // The bytes that `selector` picks from both tokens' words.
        const auto pick = [&](int word, uint32_t selector) {
          const int at = (byte & ~3) + 4 * word;
          return __byte_perm(stage_.template scales<uint32_t>(Stage::kValueScales, key, at),
                             stage_.template scales<uint32_t>(Stage::kValueScales, key + 1, at), selector);
        };
        const uint32_t own = kByQuarters && kGroups == 4 ? 0 : byte % 4 * 0x1111;
        if constexpr (kByQuarters) {
          scales_[octet][0] = pick(0, 0x5140 + own);
          scales_[octet][1] = pick(0, 0x7362);
        } else if constexpr (kByPanels && kGroups == 3) {
          scales_[octet][0] = __byte_perm(pick(0, 0x4040 + own), pick(1, 0x4040 + own), 0x5410);
          scales_[octet][1] = pick(2, 0x4040 + own);
        } else {
          scales_[octet][0] = pick(0, 0x6240 + own);
          if constexpr (kGroups == 4) scales_[octet][1] = pick(1, 0x6240 + own);
        }
      }
    }
  }

  // Fragment 2 * i + j is slices 2 * i and 2 * i + 1 of the batch's 16 tokens number j.
  __device__ void dequantize(uint32_t (&fragments)[kSlices][4], const Batch& codes, int group) const {
#pragma unroll
    for (int octet = 0; octet < 4; ++octet) {
      const __half2 scale = kFormat == Format::kNVFP4
                                ? common::e4m3_pair(scales_[octet][group / 2 % 2], group % 2)
                                : reinterpret_cast<const __half2&>(scales_[octet][0]);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        uint32_t word = codes.words[slice / kPairs][octet];
        if constexpr (kPairs == 2) word = __byte_perm(word, 0, 0x3120);  // a channel's two tokens together
        if constexpr (kSharesChunks) word >>= thread_.warp % 2 * 8;
        fragments[slice / 2 * 2 + octet / 2][octet % 2 * 2 + slice % 2] =
            common::dequantize<kFormat>(word, slice % kPairs, scale);
      }
    }
  }

 private:
  __device__ static int first_chunk(int warp) {
    if constexpr (kByPanels && kDim > 64) return kSharesChunks ? warp / 2 : warp;
    return kByQuarters ? warp % 2 + warp / 2 * Stage::kQuarter : warp * (kDim / 32) / kPairs;
  }

  Stage& stage_;
  const Thread& thread_;
  uint32_t address_;
  uint32_t scales_[4][2] = {};
};

}  // namespace latens::sm90
