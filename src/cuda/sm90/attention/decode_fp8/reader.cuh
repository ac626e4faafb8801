// A stage's codes on their way to registers as E4M3. An NVFP4 block's scale picks a table of its magnitudes,
// and prmt looks the codes up there. The idea is that of FlashInfer's and Humming's GEMMs.
#pragma once

#include "cuda/sm90/attention/decode_fp8/config.cuh"

namespace latens::sm90 {

template <class Config>
__device__ void fill_tables(typename Config::Tables& tables) {
  if (Config::kFormat != Format::kNVFP4 || threadIdx.x >= 256) return;
  const float unit = __low2float(common::e4m3_pair(threadIdx.x, 0)) / Config::kUnit;
  tables[threadIdx.x] = {ptx::fp32_to_e4m3({0 * unit, 0.5F * unit, unit, 1.5F * unit}),
                         ptx::fp32_to_e4m3({2 * unit, 3 * unit, 4 * unit, 6 * unit})};
}

// Not constexpr: ptxas would turn a multiplication by it into a shift, and the lookups already fill that
// pipe.
static __constant__ uint32_t two_to_the_16 = 1 << 16;

// Reads one plane of a warp's 16 keys. A step is 64 channels, of which a thread has 16 of two keys.
template <class Config>
class RunReader {
  using Stage = typename Config::Stage;
  using Layout = typename Stage::Layout;
  static constexpr int kScaledSteps = Config::kFormat == Format::kNVFP4 ? Stage::kDim / 64 : 0;

  // A record has every fourth block's scales side by side, and so a thread's.
  using Scales = Pack<uint32_t, Stage::kIsRecord ? Stage::kQuarter / 4 : Stage::kDim / 64>;

 public:
  struct Coded {
    uint4 codes[2];
    uint2 tables[2];
  };

  // The first of a thread's keys, in an order that keeps the lanes of one load in different banks.
  __device__ static int key_of(int warp, int lane) {
    constexpr uint32_t kOrder = Layout::kSpan == 32   ? 0x76543210
                                : Layout::kSpan == 64 ? 0x76325410
                                                      : 0x73516240;
    return 16 * (warp % 4) + static_cast<int>(kOrder >> (lane & ~3) & 7);
  }

  RunReader() = default;
  __device__ RunReader(Stage& stage, bool of_values, const uint2* tables, int key, int quad)
      : rows_(stage.bytes + (of_values ? Stage::kValues : 0)), tables_(tables), key_(key), quad_(quad) {
    const int start = of_values ? Stage::kValueScales : Stage::kKeyScales;
#pragma unroll
    for (int i = 0; i < 2 && kScaledSteps > 0; ++i)
      scales_[i] =
          stage.template scales<Scales>(start, key + 8 * i, Stage::kIsRecord ? Stage::kQuarter * quad : 0);
  }

  [[nodiscard]] __device__ Coded load(int step) const {
    Coded coded;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (step < kScaledSteps) {
        const auto codes = read<uint2>(i, 32 * step);
        coded.codes[i] = {codes.x, codes.y, 0, 0};
        // A dot product picks the byte, on a pipe that the lookups leave idle.
        const uint32_t offset =
            __dp4a(scales_[i].at[Stage::kIsRecord ? step / 4 : step],
                   uint32_t{sizeof(uint2)} << 8 * (Stage::kIsRecord ? step % 4 : quad_), 0U);
        coded.tables[i] =
            *reinterpret_cast<const uint2*>(reinterpret_cast<const std::byte*>(tables_) + offset);
      } else {
        coded.codes[i] = read<uint4>(i, 64 * step - 32 * kScaledSteps);
      }
    }
    return coded;
  }

  // Gives the A operands of two wgmmas.
  __device__ static void decode(const Coded& coded, int step, uint32_t (&halves)[2][4]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4& codes = coded.codes[i];
      const bool is_scaled = step < kScaledSteps;
      const uint2 low = is_scaled ? look_up(codes.x, coded.tables[i]) : uint2{codes.x, codes.y};
      const uint2 high = is_scaled ? look_up(codes.y, coded.tables[i]) : uint2{codes.z, codes.w};
      halves[0][i] = low.x;
      halves[0][i + 2] = low.y;
      halves[1][i] = high.x;
      halves[1][i + 2] = high.y;
    }
  }

 private:
  template <class Word>
  [[nodiscard]] __device__ Word read(int key, int byte) const {
    return *reinterpret_cast<const Word*>(
        rows_ + Layout::moved(Layout::at(key_, quad_ * int{sizeof(Word)}), 8 * key, byte));
  }

  // Eight codes in nine instructions.
  __device__ static uint2 look_up(uint32_t codes, uint2 table) {
    constexpr uint32_t kSigns = 0x80808080;
    const uint32_t magnitudes = codes & 0x77777777;
    const uint32_t even_signs = codes << 4;
    return {ptx::permute(table.x, table.y, magnitudes) ^ (ptx::permute(even_signs, codes, 0x5140) & kSigns),
            ptx::permute(table.x, table.y, __umulhi(magnitudes, two_to_the_16)) ^
                (ptx::permute(even_signs, codes, 0x7362) & kSigns)};
  }

  const std::byte* rows_;
  const uint2* tables_;
  int key_;
  int quad_;
  Scales scales_[2];
};

// An 8-bit wgmma cannot transpose, so a step's values go to 64 rows of V^T, from the one of this lane at
// `address`. They come out in the order that `write_rows` undoes.
__device__ __forceinline__ void store_transposed(uint32_t address, const uint32_t (&halves)[2][4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto& words = halves[half];
    ptx::store_matrices_transposed(
        address + 512 * half,
        {ptx::permute(words[0], words[1], 0x5140), ptx::permute(words[0], words[1], 0x7362),
         ptx::permute(words[2], words[3], 0x5140), ptx::permute(words[2], words[3], 0x7362)});
  }
}

}  // namespace latens::sm90
