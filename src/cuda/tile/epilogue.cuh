// Turns the sums of a group of four features into neighbouring elements of `out`: four, or two if gated.
#pragma once

#include <algorithm>

#include "cuda/tile/pairs.cuh"
#include "schedule/product.h"

namespace latens::tile {

class Epilogue {
 public:
  // `factor` is what the sums lack besides the rows' scales.
  __device__ Epilogue(const Product& product, int group, float factor)
      : product_(product), column_(product.column(group, 2, 0)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales_[i] = product.w.row_scale(product.feature(group, 2, i)) * factor;
      biases_[i] = product.bias_of(product.feature(group, 2, i));
    }
    const MatrixView& out = product.out;
    const MatrixView& residual = product.residual;
    const auto addresses =
        reinterpret_cast<uintptr_t>(out.codes) | reinterpret_cast<uintptr_t>(residual.codes);
    packs_ = out.encoding != Encoding::kFP32 && (addresses | out.stride | residual.stride) % 8 == 0 &&
             column_ + width() <= out.columns;
  }

  // It takes several tokens at once, so that their loads overlap. Those past the last are skipped.
  template <int kCount>
  __device__ void write(const int (&tokens)[kCount], float4 (&sums)[kCount]) const {
    const int last = product_.x.rows - 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float scale = product_.x.row_scale(min(tokens[i], last));
      const auto scaled = [&](float sum, int row) { return fmaf(sum * scales_[row], scale, biases_[row]); };
      sums[i] = {scaled(sums[i].x, 0), scaled(sums[i].y, 1), scaled(sums[i].z, 2), scaled(sums[i].w, 3)};
    }
    if (product_.gated()) {
#pragma unroll
      for (float4& four : sums) four = {silu(four.x) * four.z, silu(four.y) * four.w, 0, 0};
    } else if (product_.activation == Activation::kSiLU) {
#pragma unroll
      for (float4& four : sums) four = {silu(four.x), silu(four.y), silu(four.z), silu(four.w)};
    }
    if (packs_ && product_.out.encoding == Encoding::kBF16)
      return write_packed<DType::kBFloat16>(tokens, sums);
    if (packs_) return write_packed<DType::kFloat16>(tokens, sums);
#pragma unroll 1
    for (int column = column_; column < min(column_ + width(), product_.out.columns); ++column) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (tokens[i] <= last) product_.write(tokens[i], column, sums[i].x);
        sums[i] = {sums[i].y, sums[i].z, sums[i].w, 0};
      }
    }
  }

 private:
  [[nodiscard]] __device__ int width() const { return product_.gated() ? 2 : 4; }

  [[nodiscard]] __device__ uint32_t* pairs_in(const MatrixView& matrix, int token) const {
    return reinterpret_cast<uint32_t*>(matrix.codes_of(token)) + column_ / 2;
  }

  template <DType kType, int kCount>
  __device__ void write_packed(const int (&tokens)[kCount], float4 (&sums)[kCount]) const {
    if (product_.residual.rows != 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const uint32_t* from = pairs_in(product_.residual, min(tokens[i], product_.x.rows - 1));
        const float2 low = unpack<kType>(from[0]);
        const float2 high = unpack<kType>(from[width() / 2 - 1]);
        sums[i] = {sums[i].x + low.x, sums[i].y + low.y, sums[i].z + high.x, sums[i].w + high.y};
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      uint32_t* to = pairs_in(product_.out, tokens[i]);
      const uint2 pairs{pack<kType>(sums[i].x, sums[i].y), pack<kType>(sums[i].z, sums[i].w)};
      if (tokens[i] < product_.x.rows && product_.gated()) *to = pairs.x;
      if (tokens[i] < product_.x.rows && !product_.gated()) *reinterpret_cast<uint2*>(to) = pairs;
    }
  }

  const Product& product_;
  int column_;
  float scales_[4];
  float biases_[4];
  bool packs_;  // whether one store of 16-bit values can write the group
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

}  // namespace latens::tile
