// Queries for the block-scaled MMA, which takes only 4-bit operands. Each block of 16 channels is written in
// fixed point, in base 8 with digits from -4 to 4, which E2M1 holds exactly. Each place is a term with
// columns of its own among the scores. The error is at most 2^-17 of the block's largest value, and for most
// values zero.
#pragma once

#include "cuda/sm100/attention/pipeline.cuh"

namespace latens::sm100 {

inline constexpr int kQueryTerms = 6;

template <int kRows, int kChannels>
struct alignas(1024) QueryTerms {
  static constexpr int kColumns = kQueryTerms * kRows;
  static constexpr int kSteps = kChannels / 64;
  using Layout = common::Swizzled<kChannels / 2, kColumns>;
  static_assert(32 % kRows == 0 && kColumns <= 128);

  std::byte codes[Layout::kBytes];
  alignas(16) uint8_t scales[kRows][kSteps][4];  // powers of two, which a row's terms share
  float units[kRows];                            // of the first term's products

  // Eight lanes take a row, and each has a run of FP16 values from every 64 channels.
  __device__ void split(int row, const uint32_t (&runs)[kSteps][4], float factor) {
    const int run = lane() % 8;
    int exponents[kSteps];  // FP16's field, so a block's values are below 2^(exponent - 14)
    int top = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint32_t fields = 0;
#pragma unroll
      for (const uint32_t pair : runs[step]) fields = __vmaxu2(fields, pair >> 10 & 0x001F001F);
      exponents[step] =
          common::across_lanes<1, 2>(static_cast<int>(max(fields >> 16, fields & 31)), common::Larger{});
      top = max(top, exponents[step]);
    }
    top = common::across_lanes<2, 8>(top, common::Larger{});
    constexpr int kNotFinite = 31;
    if (run == 0) units[row] = top == kNotFinite ? nanf("") : factor * power_of_two(top - 23);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int below = min(top - exponents[step], 14);  // as far as E4M3's normal values reach from 256
      if (run % 2 == 0) scales[row][step][run / 2] = static_cast<uint8_t>((15 - below) << 3);
      write_digits(row, 32 * step + 4 * run, runs[step], power_of_two(16 - top + below));
    }
  }

  // For each warp of a warpgroup. Every step takes four columns, and operand B's row n has lane n % 32.
  __device__ void store_scales(uint32_t address) const {
    uint32_t words[4 * kSteps];
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i)
      words[i] = *reinterpret_cast<const uint32_t*>(scales[lane() % kRows][i / 4]);
    ptx::store_lane(address, words);
  }

 private:
  // Times `factor`, the values lie between -4 and 4. The codes of the digits stand for half of them.
  __device__ void write_digits(int row, int byte, const uint32_t (&pairs)[4], float factor) {
    float rests[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values = common::unpack<DType::kFloat16>(pairs[i]);
      rests[2 * i] = values.x * factor;
      rests[2 * i + 1] = values.y * factor;
    }
#pragma unroll 1
    for (int term = 0; term < kQueryTerms; ++term) {
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int digit = __float2int_rn(rests[i]);
        word |= static_cast<uint32_t>(digit < 0 ? 8 - digit : digit) << 4 * i;
        rests[i] = 8 * (rests[i] - static_cast<float>(digit));
      }
      *reinterpret_cast<uint32_t*>(codes + Layout::at(term * kRows + row, byte)) = word;
    }
  }
};

}  // namespace latens::sm100
