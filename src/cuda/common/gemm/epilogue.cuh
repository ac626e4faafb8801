// Turns the sums of a group of four features into neighbouring elements of `out`: four, or two if gated.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/common/pairs.cuh"
#include "problems/gemm/gemm.h"

namespace latens::common {

class Epilogue {
 public:
  // `factor` is what the sums lack besides the rows' scales.
  __device__ Epilogue(const Gemm& gemm, int group, float factor)
      : gemm_(gemm), column_(gemm.column(group, 2, 0)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales_[i] = gemm.w.row_scale(gemm.feature(group, 2, i)) * factor;
      biases_[i] = gemm.bias_of(gemm.feature(group, 2, i));
    }
    const MatrixView& out = gemm.out;
    const MatrixView& residual = gemm.residual;
    const auto addresses =
        reinterpret_cast<uintptr_t>(out.codes) | reinterpret_cast<uintptr_t>(residual.codes);
    const int alignment = out.encoding == Encoding::kFP32 ? 16 : 8;
    packs_ = ((addresses | out.stride | residual.stride) & (alignment - 1)) == 0 &&
             column_ + width() <= out.columns;
  }

  // It takes several tokens at once, so that their loads overlap. Those past the last are skipped.
  template <int kCount>
  __device__ void write(const int (&tokens)[kCount], float4 (&sums)[kCount]) const {
    const int last = gemm_.x.rows - 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float scale = gemm_.x.row_scale(min(tokens[i], last));
      const auto scaled = [&](float sum, int row) { return fmaf(sum * scales_[row], scale, biases_[row]); };
      sums[i] = {scaled(sums[i].x, 0), scaled(sums[i].y, 1), scaled(sums[i].z, 2), scaled(sums[i].w, 3)};
    }
    if (gemm_.gated()) {
#pragma unroll
      for (float4& four : sums) four = {silu(four.x) * four.z, silu(four.y) * four.w, 0, 0};
    } else if (gemm_.activation == Activation::kSiLU) {
#pragma unroll
      for (float4& four : sums) four = {silu(four.x), silu(four.y), silu(four.z), silu(four.w)};
    }
    if (packs_ && gemm_.out.encoding == Encoding::kBF16) return write_packed<DType::kBFloat16>(tokens, sums);
    if (packs_ && gemm_.out.encoding == Encoding::kFP16) return write_packed<DType::kFloat16>(tokens, sums);
    if (packs_) return write_packed<DType::kFloat32>(tokens, sums);
#pragma unroll 1
    for (int column = column_; column < min(column_ + width(), gemm_.out.columns); ++column) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (tokens[i] <= last) gemm_.write(tokens[i], column, sums[i].x);
        sums[i] = {sums[i].y, sums[i].z, sums[i].w, 0};
      }
    }
  }

  // The usual case, which then needs none of `write`'s branches.
  [[nodiscard]] __device__ bool is_plain() const {
    return packs_ && gemm_.activation == Activation::kNone && gemm_.residual.rows == 0 &&
           gemm_.out.encoding != Encoding::kFP32 && !is_quantized(gemm_.x.encoding);
  }

  __device__ void write_plain(int token, float4 sums) const {
    const auto pair = [&](float low, float high, int row) {
      low = __fmul_rn(low, scales_[row]) + biases_[row];
      high = __fmul_rn(high, scales_[row + 1]) + biases_[row + 1];
      return gemm_.out.encoding == Encoding::kBF16 ? pack<DType::kBFloat16>(low, high)
                                                   : pack<DType::kFloat16>(low, high);
    };
    if (token < gemm_.x.rows)
      reinterpret_cast<uint2*>(gemm_.out.codes_of(token))[column_ / 4] = {pair(sums.x, sums.y, 0),
                                                                          pair(sums.z, sums.w, 2)};
  }

 private:
  [[nodiscard]] __device__ int width() const { return gemm_.gated() ? 2 : 4; }

  template <DType kType, int kCount>
  __device__ void write_packed(const int (&tokens)[kCount], float4 (&sums)[kCount]) const {
    constexpr bool kWide = kType == DType::kFloat32;
    using Pair = std::conditional_t<kWide, float2, uint32_t>;
    const auto pairs_in = [&](const MatrixView& matrix, int token) {
      return reinterpret_cast<Pair*>(matrix.codes_of(token)) + column_ / 2;
    };
    const auto decode = [](Pair pair) {
      if constexpr (kWide) {
        return pair;
      } else {
        return unpack<kType>(pair);
      }
    };
    const auto encode = [](float low, float high) {
      if constexpr (kWide) {
        return float2{low, high};
      } else {
        return pack<kType>(low, high);
      }
    };
    if (gemm_.residual.rows != 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Pair* from = pairs_in(gemm_.residual, min(tokens[i], gemm_.x.rows - 1));
        const float2 low = decode(from[0]);
        const float2 high = decode(from[width() / 2 - 1]);
        sums[i] = {sums[i].x + low.x, sums[i].y + low.y, sums[i].z + high.x, sums[i].w + high.y};
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Pair* to = pairs_in(gemm_.out, tokens[i]);
      const Pack<Pair, 2> pairs{{encode(sums[i].x, sums[i].y), encode(sums[i].z, sums[i].w)}};
      if (tokens[i] < gemm_.x.rows && gemm_.gated()) *to = pairs.at[0];
      if (tokens[i] < gemm_.x.rows && !gemm_.gated()) *reinterpret_cast<Pack<Pair, 2>*>(to) = pairs;
    }
  }

  const Gemm& gemm_;
  int column_;
  float scales_[4];
  float biases_[4];
  bool packs_;  // whether one store can write the group
};

// In two accumulators whose columns are tokens, a thread's four rows are a group. These are its `i`th token
// and that token's sums.
__device__ __forceinline__ int held_token(int i) {
  return i / 2 * 8 + static_cast<int>(threadIdx.x % 4) * 2 + i % 2;
}

template <int kCount>
__device__ __forceinline__ float4 held_sums(const float (&sums)[2][kCount], int i) {
  const int at = i / 2 * 4 + i % 2;
  return {sums[0][at], sums[0][at + 2], sums[1][at], sums[1][at + 2]};
}

// Adds part(0) to part(count - 1) in order, with several loads under way.
template <class Part>
__device__ __forceinline__ float4 sum_parts(int count, Part part) {
  constexpr int kAtOnce = 4;
  float4 sum{};
#pragma unroll 1
  for (int first = 0; first < count; first += kAtOnce) {
    float4 parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) parts[i] = first + i < count ? part(first + i) : float4{};
#pragma unroll
    for (const float4& four : parts) sum = {sum.x + four.x, sum.y + four.y, sum.z + four.z, sum.w + four.w};
  }
  return sum;
}

// A block's tile. Neighbouring blocks take a band of token tiles through all the features, so that the band
// stays in L2.
struct TilePlace {
  int token_tile;
  int feature_tile;

  __device__ TilePlace(int index, int token_tiles, int feature_tiles) {
    constexpr int kBand = 12;
    const int first = index / (kBand * feature_tiles) * kBand;
    const int height = min(kBand, token_tiles - first);
    index -= first * feature_tiles;
    token_tile = first + index % height;
    feature_tile = index / height;
  }
};

}  // namespace latens::common
