// MLA's two MMAs, QK and PV. The MMA reads a 16-bit record where it lies, and at few rows NVFP4 keys too.
// Other codes are dequantized, as keys and again as transposed values, and go from registers to tensor memory
// a slab at a time: so they cross shared memory only as codes, and leave it room for more stages.
#pragma once

#include "cuda/sm100/attention/mla/stage.cuh"

namespace latens::sm100 {

// The block scales of a pair of values. A float32 scale takes two terms, so that a value is rounded once.
struct PairScale {
  __half2 high{};
  __half2 low{};

  __device__ static PairScale of(float first, float second) {
    const __half2 high = __floats2half2_rn(first, second);
    return {high, __floats2half2_rn(first - __low2float(high), second - __high2float(high))};
  }

  // With `rest`, what that rounding lost.
  template <Format kFormat>
  [[nodiscard]] __device__ uint32_t dequantize(uint32_t word, int index, bool rest = false) const {
    if constexpr (kFormat == Format::kFP8Block) {
      const __half2 codes = common::e4m3_pair(word, index);
      __half2 values = __hfma2(codes, high, __hmul2_rn(codes, low));
      if (rest) values = __hfma2(codes, low, __hfma2(codes, high, __hneg2(values)));
      return reinterpret_cast<const uint32_t&>(values);
    } else {
      return common::dequantize<kFormat>(word, index, high);
    }
  }
};

// One of the QK warps or of the PV warps. The first of each issues the MMAs.
template <class Shared>
class MlaMmas {
  static constexpr Format kFormat = Shared::kFormat;
  static constexpr MlaRecord kRecord = Shared::kRecord;
  static constexpr int kRows = Shared::kRows;
  static constexpr int kKeys = Shared::kKeys;

 public:
  __device__ MlaMmas(Shared& shared, uint32_t columns, int warp)
      : shared_(shared), columns_(columns), warp_(warp) {}

  __device__ void score(const Progress& progress) {
    const unsigned stage = await(progress.tiles);
    auto& handoffs = shared_.handoffs;
    uint32_t scores = columns_ + Shared::kScoresAt;
    if (warp_ == 0) {
      handoffs.queries.wait_full(progress.tasks);
      scores += handoffs.scores.wait_empty(progress.tiles) * Shared::kScoreColumns;
    }
    // keys(step) gives 16 of the channels that meet this panel of the queries.
    const auto multiply = [&](DType type, int panel, bool adds, auto keys) {
      const auto queries = ptx::SharedMatrix::swizzled(shared_.queries + panel * kRows * 128);
      const bool apart = Shared::kRopeApart && panel >= Shared::kRopePanel;
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        ptx::mma(type, {kKeys, kRows}, apart ? scores + Shared::kRopeOffset : scores, keys(step),
                 queries.at(32 * step), adds || step > 0);
      }
    };
    if constexpr (Shared::kNative) {
      uint32_t words[Shared::kSlabColumns];
      gather_scales(words, stage);
      pass_slab(0, words, [&](auto scales) { multiply_codes(scores, stage, scales(0)); });
      dequantize_rope(words, stage);
      pass_slab(0, words, [&](auto keys) { multiply(Shared::kType, 0, false, keys); });
    } else if constexpr (Shared::kQuantized) {
      constexpr Format kRopeFormat = common::rope_format(kFormat);
      uint32_t pairs[16];
      const int slabs = dequantizes_exactly(stage) ? kLatentPanels : 2 * kLatentPanels;
#pragma unroll 1
      for (int slab = 0; slab < slabs; ++slab) {
        const int panel = slab % kLatentPanels;
        dequantize_keys<kFormat>(pairs, stage, code_bytes(kFormat, 64) * panel, panel, slab >= kLatentPanels);
        pass_slab(0, pairs, [&](auto keys) { multiply(Shared::kType, panel, slab > 0, keys); });
      }
      dequantize_keys<kRopeFormat>(pairs, stage, kRecord.rope, 0, false);
      pass_slab<Shared::kRopeLanes>(0, pairs, [&](auto keys) {
#pragma unroll
        for (int term = 0; term < Shared::kRopeTerms; ++term)
          multiply(common::operand_type(kRopeFormat), kLatentPanels + term, !Shared::kRopeApart || term > 0,
                   keys);
      });
    } else {
      const auto keys = ptx::SharedMatrix::swizzled(shared_.stages[stage]);
#pragma unroll 1
      for (int panel = 0; panel <= kLatentPanels; ++panel) {
        in_one_lane([&] {
          multiply(Shared::kType, panel, panel > 0,
                   [&](int step) { return keys.at(panel * kPanelBytes + 32 * step); });
        });
      }
    }
    if (warp_ == 0) in_one_lane([&] { ptx::commit(handoffs.scores.full(progress.tiles)); });
  }

  // Every other use of the tile's stage comes before its sums, so their end frees it.
  __device__ void sum(unsigned use, bool is_first, bool paired) {
    const unsigned stage = await(use);
    auto& probs = shared_.handoffs.probs;
    if (warp_ == 0) probs.wait_full(use);
#pragma unroll 1
    for (int step = 0; step < kKeys / 16; ++step) {
      // values(block) gives 128 channels of this step's keys.
      const auto multiply = [&](auto values) {
        constexpr ptx::MmaShape kShape{128, kRows, !Shared::kQuantized, true};
        const uint64_t rows = ptx::SharedMatrix::plain(&shared_.probs, 128, 16 * kKeys).at(256 * step);
#pragma unroll
        for (int block = 0; block < 4; ++block)
          ptx::mma(Shared::kType, kShape, columns_ + block * kRows, values(block), rows,
                   !is_first || step > 0);
      };
      if constexpr (Shared::kQuantized) {
        uint32_t pairs[32];
        dequantize_values(pairs, stage, 16 * step);
        pass_slab(1, pairs, multiply);
      } else {
        const auto values = ptx::SharedMatrix::swizzled(shared_.stages[stage], kPanelBytes);
        in_one_lane([&] {
          multiply([&](int block) { return values.at(2 * block * kPanelBytes + 16 * 128 * step); });
        });
      }
    }
    if (warp_ != 0) return;
    if constexpr (Shared::kQuantized) ptx::fence_proxy_async();  // a TMA copy follows these warps' reads
    in_one_lane([&] {
      paired ? ptx::commit_to_pair(shared_.records.empty(use)) : ptx::commit(shared_.records.empty(use));
      ptx::commit(probs.empty(use));
    });
  }

  __device__ void finish(int ring) {
    if (Shared::kQuantized && warp_ == 0) shared_.slabs[ring].drain(slabs_);
  }

 private:
  __device__ unsigned await(unsigned use) {
    const unsigned stage = shared_.records.wait_full(use);
    if constexpr (!Shared::kDequantizesKeys) ptx::fence_proxy_async();  // it may have come by cp.async
    return stage;
  }

  // A thread gives a whole lane, or its fragment of 16. `multiply` gets the columns of each of four operands.
  template <uint32_t kLanes = 0, int kCount, class Multiply>
  __device__ void pass_slab(int ring, const uint32_t (&pairs)[kCount], Multiply multiply) {
    auto& slabs = shared_.slabs[ring];
    const unsigned use = slabs_++;
    const uint32_t slab = columns_ + kLanes + Shared::kSlabsAt +
                          (ring * Shared::kSlabs + slabs.wait_empty(use)) * Shared::kSlabColumns;
    if constexpr (kCount == Shared::kSlabColumns) {
      ptx::store_lane(ptx::in_quarter(slab, warp_), pairs);
    } else {
      ptx::store_fragment(ptx::in_quarter(slab, warp_), pairs);
    }
    slabs.fill(use);
    if (warp_ != 0) return;
    slabs.wait_full(use);
    in_one_lane([&] {
      multiply([&](int operand) -> uint32_t { return slab + 8 * operand; });
      ptx::commit(slabs.empty(use));
    });
  }

  __device__ void multiply_codes(uint32_t scores, unsigned stage, uint32_t key_scales) const {
    using Terms = typename Shared::Terms;
    const auto keys = ptx::SharedMatrix::swizzled(shared_.stages[stage]);
    const auto terms = ptx::SharedMatrix::swizzled(shared_.terms.codes);
#pragma unroll
    for (int step = 0; step < kLatentPanels; ++step) {
      ptx::mma_nvfp4({kKeys, Terms::kColumns}, scores, keys.at(Shared::Layout::at(0, 32 * step)),
                     terms.at(Terms::Layout::at(0, 32 * step)), key_scales + 4 * step,
                     columns_ + Shared::kTermScalesAt + 4 * step, step > 0);
    }
  }

  // Every quarter of the lanes holds all the keys' scales: a step's four for key k in lane k % 32 of column
  // k / 32. In a record they lie eight bytes apart.
  __device__ void gather_scales(uint32_t (&words)[32], unsigned stage) const {
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const auto low = shared_.template read<uint4>(stage, 32 * column + lane(), kRecord.scales);
      const auto high = shared_.template read<uint4>(stage, 32 * column + lane(), kRecord.scales + 16);
#pragma unroll
      for (int step = 0; step < kLatentPanels; ++step) {
        const auto two = [&](const uint4& from) {
          return __byte_perm(step < 4 ? from.x : from.y, step < 4 ? from.z : from.w,
                             step % 4 < 2 ? 0x5140 : 0x7362);
        };
        words[4 * step + column] = __byte_perm(two(low), two(high), step % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
  }

  // A thread takes a key.
  __device__ void dequantize_rope(uint32_t (&pairs)[32], unsigned stage) const {
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      const auto four = shared_.template read<uint4>(stage, 32 * warp_ + lane(), kRecord.rope + 16 * chunk);
      const uint32_t words[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) pairs[8 * chunk + i] = ptx::e4m3_to_fp16(words[i / 2], i % 2);
    }
  }

  // A rounded key would show in lse. So fp8_block's take two terms unless all the tile's scales are powers of
  // two, as Latens writes them. Every warp comes to the same answer.
  [[nodiscard]] __device__ bool dequantizes_exactly([[maybe_unused]] unsigned stage) const {
    uint32_t bits = 0;
    if constexpr (kFormat == Format::kFP8Block) {
#pragma unroll
      for (int first = 0; first < kKeys; first += 32) {
        const auto scales = shared_.template read<uint4>(stage, first + lane(), kRecord.scales);
        bits |= scales.x | scales.y | scales.z | scales.w;
      }
      bits = __reduce_or_sync(~0U, bits);
    }
    return (bits & 0x7FFFFF) == 0;
  }

  [[nodiscard]] __device__ float block_scale(unsigned stage, int key, int block) const {
    return shared_.template read<float>(stage, key, kRecord.scales + 4 * block) *
           power_of_two(-shared_.exponent(stage, key));
  }

  // A thread takes 16 neighbouring channels of two keys. The queries are staged in the order that results.
  template <Format kPart>
  __device__ void dequantize_keys(uint32_t (&pairs)[16], unsigned stage, int first_byte, int panel,
                                  bool rest) const {
    constexpr int kPairs = common::pairs_per_word(kPart);
    struct alignas(kPairs == 4 ? 8 : 16) Words {
      uint32_t at[8 / kPairs];
    };
    const int quad = lane() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = 16 * warp_ + lane() / 4 + 8 * half;
      const auto words = shared_.template read<Words>(stage, key, first_byte + quad * sizeof(Words));
      PairScale scale;
      if constexpr (kPart == Format::kNVFP4) {
        const auto byte = shared_.template read<uint8_t>(stage, key, kRecord.scales + 8 * quad + panel);
        scale.high = common::e4m3_pair(byte * 0x101U, 0);
      } else if constexpr (kPart == Format::kFP8Block) {
        scale = PairScale::of(block_scale(stage, key, panel / 2), block_scale(stage, key, panel / 2));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i)
        pairs[i / 2 * 4 + 2 * half + i % 2] = scale.dequantize<kPart>(words.at[i / kPairs], i % kPairs, rest);
    }
  }

  // Thread t takes channels 4t to 4t + 3 of 16 keys, one for each block of the sums. A pair is of two keys.
  __device__ void dequantize_values(uint32_t (&pairs)[32], unsigned stage, int first_key) const {
    const int thread = 32 * warp_ + lane();
    [[maybe_unused]] PairScale own;  // each of eight lanes works out one pair's
    if constexpr (kFormat == Format::kFP8Block) {
      const int key = first_key + lane() % 8 * 2;
      own = PairScale::of(block_scale(stage, key, warp_), block_scale(stage, key + 1, warp_));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto join = [&]<class T>(T, int byte, uint32_t selector) {
        return __byte_perm(shared_.template read<T>(stage, first_key + 2 * i, byte),
                           shared_.template read<T>(stage, first_key + 2 * i + 1, byte), selector);
      };
      PairScale scale;
      uint32_t words[2];
      if constexpr (kFormat == Format::kNVFP4) {
        scale.high =
            common::e4m3_pair(join(uint8_t{}, kRecord.scales + thread / 4 % 4 * 8 + thread / 16, 0x40), 0);
        words[0] = join(uint16_t{}, 2 * thread, 0x5410);
      } else {
        if constexpr (kFormat == Format::kFP8Block)
          scale = {__shfl_sync(~0U, own.high, i), __shfl_sync(~0U, own.low, i)};
        words[0] = join(uint32_t{}, 4 * thread, 0x5140);
        words[1] = join(uint32_t{}, 4 * thread, 0x7362);
      }
      constexpr int kPairs = common::pairs_per_word(kFormat);
#pragma unroll
      for (int block = 0; block < 4; ++block)
        pairs[8 * block + i] = scale.dequantize<kFormat>(words[block / kPairs], block % kPairs);
    }
  }

  Shared& shared_;
  uint32_t columns_;
  int warp_;
  unsigned slabs_ = 0;  // that this warp has passed
};

}  // namespace latens::sm100
