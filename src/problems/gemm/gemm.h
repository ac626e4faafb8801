// A GEMM: a checked call of `linear`, and what every kernel does with its sums.
#pragma once

#include <cmath>

#include "formats/matrix.h"

namespace latens {

// An element of a plain matrix, in two stages.
LATENS_HD uint32_t bits_at(const MatrixView& matrix, int row, int column) {
  const std::byte* from = matrix.codes_of(row);
  if (matrix.encoding == Encoding::kFP32) return bits_of(reinterpret_cast<const float*>(from)[column]);
  return reinterpret_cast<const uint16_t*>(from)[column];
}

LATENS_HD float decode(const MatrixView& matrix, uint32_t bits) {
  if (matrix.encoding == Encoding::kFP32) return float_of(bits);
  const auto half = static_cast<uint16_t>(bits);
  return matrix.encoding == Encoding::kBF16 ? BF16::decode(half) : FP16::decode(half);
}

LATENS_HD float element_of(const MatrixView& matrix, int row, int column) {
  return decode(matrix, bits_at(matrix, row, column));
}

LATENS_HD float silu(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(x, 1.0F + __expf(-x));
#else
  return x / (1.0F + __builtin_expf(-x));
#endif
}

// Rows of x are called tokens, and rows of w features.
struct Gemm {
  MatrixView x;
  MatrixView w;
  MatrixView out;
  MatrixView bias;  // one row, or none
  MatrixView residual;
  Activation activation = Activation::kNone;

  [[nodiscard]] LATENS_HD bool gated() const { return activation == Activation::kSwiGLU; }

  // A tile of 2 * `half` features gives that many columns of `out`. If gated it gives half as many, and its
  // second half holds the first's partners.
  [[nodiscard]] LATENS_HD int tiles(int half) const {
    return ceil_div(out.columns, gated() ? half : 2 * half);
  }

  // The column of `out` that row `index` of a tile is for. It may be past the last.
  [[nodiscard]] LATENS_HD int column(int tile, int half, int index) const {
    return gated() ? tile * half + index % half : tile * 2 * half + index;
  }

  // The feature in that row. Past the last column, the last is repeated.
  [[nodiscard]] LATENS_HD int feature(int tile, int half, int index) const {
    return smaller(column(tile, half, index), out.columns - 1) + (gated() && index >= half ? out.columns : 0);
  }

  // The feature in the first row of one half of a tile, 0 or 1. It may be past the last.
  [[nodiscard]] LATENS_HD int first_feature(int tile, int half, int which) const {
    return gated() ? tile * half + which * out.columns : (2 * tile + which) * half;
  }

  [[nodiscard]] LATENS_HD float bias_of(int feature) const {
    return bias.rows != 0 ? element_of(bias, 0, feature) : 0.0F;
  }

  // x . w + bias, from a sum that has neither row's scale.
  [[nodiscard]] LATENS_HD float scaled(int token, int feature, float sum) const {
    return sum * w.row_scale(feature) * x.row_scale(token) + bias_of(feature);
  }

  // `up` counts only if gated.
  [[nodiscard]] LATENS_HD float activated(float value, float up) const {
    if (activation == Activation::kNone) return value;
    return gated() ? silu(value) * up : silu(value);
  }

  LATENS_HD void write(int token, int column, float value) const {
    store(token, column, residual.rows != 0 ? value + element_of(residual, token, column) : value);
  }

  LATENS_HD void store(int token, int column, float value) const {
    std::byte* to = out.codes_of(token);
    if (out.encoding == Encoding::kFP32) {
      reinterpret_cast<float*>(to)[column] = value;
    } else {
      reinterpret_cast<uint16_t*>(to)[column] =
          out.encoding == Encoding::kBF16 ? BF16::encode(value) : FP16::encode(value);
    }
  }

  // All of the above, for one element of `out`.
  LATENS_HD void finish(int token, int column, float sum, float up_sum) const {
    const float up = gated() ? scaled(token, column + out.columns, up_sum) : 0.0F;
    write(token, column, activated(scaled(token, column, sum), up));
  }
};

}  // namespace latens
