// Dequantizes rows of the cache to BF16 or FP16, exactly and in their own order. That takes more instructions
// than pairs.cuh's `dequantize`, and asks nothing of the queries or the alignment. Global scales are left
// out, and so are those of fp8_block and mxfp8.
#pragma once

#include <type_traits>

#include "cuda/common/pairs.cuh"
#include "formats/plane.h"

namespace latens::common {

using Chunk = Pack<uint32_t, 4>;

// The index keys that the portable and sm90 scorers take.
using IndexFormats =
    Formats<Format::kBF16, Format::kFP16, Format::kFP8, Format::kFP8Block, Format::kNVFP4, Format::kMXFP4>;

// Decodes by moving a code's bits to the same places in a 16-bit float, and multiplying by the power of two
// between the two biases. Subnormals come out right too.
template <DType kType>
struct ExactDequantizer {
  static constexpr int kMantissaBits = kType == DType::kBFloat16 ? 7 : 10;
  static constexpr int kBias = kType == DType::kBFloat16 ? 127 : 15;

  __device__ static uint32_t twice(float value) { return pack<kType>(value, value); }

  __device__ static uint32_t product(uint32_t a, uint32_t b) {
    using Pair = std::conditional_t<kType == DType::kBFloat16, __nv_bfloat162, __half2>;
    const Pair pair = __hmul2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b));
    return reinterpret_cast<const uint32_t&>(pair);
  }

  // A NaN byte spoils its whole run, and so the same rows as it would alone.
  __device__ static void e4m3(const Chunk& codes, Chunk (&to)[2]) {
    uint32_t carries = 0;
    for (const uint32_t word : codes.at) carries |= (word & 0x7F7F7F7FU) + 0x01010101U;
    const uint32_t rebias = (carries & 0x80808080U) != 0 ? ~0U : twice(power_of_two(kBias - 7));
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const uint32_t high_bytes = __byte_perm(codes.at[i / 2], 0, i % 2 == 0 ? 0x1404 : 0x3424);
      const uint32_t moved = (high_bytes & 0x7F007F00U) >> (11 - kMantissaBits) | (high_bytes & 0x80008000U);
      to[i / 4].at[i % 4] = product(moved, rebias);
    }
  }

  __device__ static void nvfp4(const Chunk& codes, uint8_t scale, Chunk (&to)[2]) {
    e2m1(codes, E4M3::decode(scale), to);
  }

  __device__ static void mxfp4(const Chunk& codes, uint8_t scale, Chunk (&to)[2]) {
    static_assert(kType == DType::kBFloat16, "FP16 lacks the scales' range");
    e2m1(codes, mxfp4::decode_scale(scale), to);
  }

  // Of the first two words of `codes`.
  __device__ static void e2m1(const Chunk& codes, float scale, Chunk (&to)[2]) {
    const uint32_t rebias = twice(power_of_two(kBias - 1));
    const uint32_t factor = twice(scale);
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const uint32_t nibbles = __byte_perm(codes.at[i / 4], 0, 0x4440 + i % 4) * 0x1001U;  // at bits 0 and 16
      const uint32_t moved = (nibbles & 0x00070007U) << (kMantissaBits - 1) | (nibbles & 0x00080008U) << 12;
      to[i / 4].at[i % 4] = product(product(moved, rebias), factor);
    }
  }
};

// The low or high two E4M3 codes of a word, times an MXFP8 scale that is given twice. It is exact in BF16.
__device__ __forceinline__ uint32_t mxfp8_pair(uint32_t word, int half, uint32_t scale) {
  const float2 two = __half22float2(e4m3_pair(word, half));
  return ExactDequantizer<DType::kBFloat16>::product(pack<DType::kBFloat16>(two.x, two.y), scale);
}

// Of 16 values. Several are loaded before the first is dequantized.
struct CodedRun {
  static_assert(Formats<Format::kFP8, Format::kFP8Block, Format::kNVFP4, Format::kMXFP8>::has_all(
                    [](Format format) { return is_quantized(format) && !traits_of(format).index_only; }),
                "portable attention takes every format, so `load` and `dequantize` need each");

  Chunk codes;
  uint8_t scale;

  __device__ void load(const Plane& plane, Place place, int run) {
    if (plane.format == Format::kNVFP4) {
      const auto words = Pack<uint32_t, 2>::load(codes_at(plane, place) + run * (kRun / 2));
      codes = {{words.at[0], words.at[1]}};
      scale = static_cast<uint8_t>(*nvfp4_scale_at(plane, place, run));
    } else {
      codes = Chunk::load(codes_at(plane, place) + run * kRun);
    }
  }

  template <DType kType>
  __device__ void dequantize(const Plane& plane, Chunk (&to)[2]) const {
    if (plane.format == Format::kNVFP4) {
      ExactDequantizer<kType>::nvfp4(codes, scale, to);
    } else {
      ExactDequantizer<kType>::e4m3(codes, to);
    }
  }
};

// The same for MXFP4 index keys, apart so that attention's kernels carry no code for them.
struct Mxfp4Run {
  Chunk codes;
  uint8_t scale;

  __device__ void load(const Plane& plane, Place place, int run) {
    const auto words = Pack<uint32_t, 2>::load(codes_at(plane, place) + run * (kRun / 2));
    codes = {{words.at[0], words.at[1]}};
    scale = static_cast<uint8_t>(*mxfp4_scale_at(plane, place, run * kRun));
  }

  template <DType kType>
  __device__ void dequantize(const Plane& /*plane*/, Chunk (&to)[2]) const {
    ExactDequantizer<kType>::mxfp4(codes, scale, to);
  }
};

// One thread fills one row of a tile, with zeros where it is not `present`.
template <DType kType, class Layout, class Coded = CodedRun>
__device__ __forceinline__ void dequantize_row(const Plane& plane, Place place, bool present, std::byte* tile,
                                               int row) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int first = 0; first < Layout::kRowBytes / 2 / kRun; first += kBatch) {
    Coded coded[kBatch]{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (present) coded[i].load(plane, place, first + i);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      Chunk values[2];
      coded[i].template dequantize<kType>(plane, values);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        *reinterpret_cast<Chunk*>(tile + Layout::moved(Layout::at(row, 32 * first), 0, 32 * i + 16 * half)) =
            values[half];
    }
  }
}

}  // namespace latens::common
