// How a GPU multiplies more than a few tokens: it lays x out for the tensor cores, multiplies tiles, and
// sums the splits of K if there are any.
#pragma once

#include "problems/gemm/gemm.h"

namespace latens {

// A GPU kernel walks along w's rows in steps. Each of a quad's four threads takes a chunk of a step, and
// dequantizes it an octet, eight values, at a time.
inline constexpr int kChunkBytes = 16;
inline constexpr int kStepBytes = 4 * kChunkBytes;

LATENS_HD constexpr int step_values(Encoding w) { return 8 * kStepBytes / bits_per_code(w); }
LATENS_HD constexpr int step_scales(Encoding w) { return is_4_bit(w) ? step_values(w) / block_of(w) : 0; }

// What tensor cores multiply. Only BF16 has MXFP4's range.
LATENS_HD constexpr DType operand_type(const Gemm& gemm) {
  const bool has_fp16 = gemm.x.encoding == Encoding::kFP16 || gemm.w.encoding == Encoding::kFP16;
  return has_fp16 && gemm.w.encoding != Encoding::kMXFP4 ? DType::kFloat16 : DType::kBFloat16;
}

// FP16 tokens meet BF16 weights in two passes, as the sum of two BF16 parts.
LATENS_HD constexpr int passes_of(const Gemm& gemm) {
  return gemm.x.encoding == Encoding::kFP16 && operand_type(gemm) == DType::kBFloat16 ? 2 : 1;
}

struct ByteRows {
  std::byte* data = nullptr;
  int64_t stride = 0;
  int64_t bytes = 0;

  [[nodiscard]] bool is_aligned(int alignment) const {
    return bytes == 0 || (reinterpret_cast<std::uintptr_t>(data) | stride) % alignment == 0;
  }
};

LATENS_HD ByteRows codes_of(const MatrixView& matrix) {
  return {matrix.codes, matrix.stride, matrix.row_bytes()};
}

LATENS_HD ByteRows scales_of(const MatrixView& matrix) {
  return {reinterpret_cast<std::byte*>(matrix.block_scales), matrix.scale_stride,
          is_4_bit(matrix.encoding) ? matrix.columns / block_of(matrix.encoding) : 0};
}

// How much of w a kernel asks for while it waits for the one before it: a third of an H100's L2.
inline constexpr int kEarlyBytes = 16 << 20;

struct TiledGemm {
  Gemm gemm;  // with w's codes aligned to a chunk, and its scales to a step's
  // x, as [token tile][pass][step][octet][pair][token][thread of the quad] words. A word is two values.
  uint32_t* image = nullptr;
  float* partials = nullptr;  // [split][token][group of four features][4]
  int tile_tokens = 0;
  int tile_features = 0;
  int token_tiles = 0;
  int feature_tiles = 0;
  int steps = 0;  // of one pass
  int splits = 1;
  float factor = 1;     // what the sums lack besides the rows' scales
  int early_steps = 0;  // of w, that a block asks for before it waits for the prior kernel

  [[nodiscard]] LATENS_HD int all_steps() const { return passes_of(gemm) * steps; }
  [[nodiscard]] LATENS_HD int groups() const { return gemm.tiles(2); }

  [[nodiscard]] LATENS_HD uint32_t* image_of(int token_tile, int step) const {
    return image +
           (int64_t{token_tile} * all_steps() + step) * tile_tokens * (step_values(gemm.w.encoding) / 2);
  }

  [[nodiscard]] LATENS_HD float* partial(int split, int token, int group) const {
    return partials + ((int64_t{split} * gemm.x.rows + token) * groups() + group) * 4;
  }
};

struct TiledKernel {
  int tokens;
  int features;
  int resident_blocks;  // on the whole device
  float factor;
  void (*run)(const TiledGemm&, Stream);
  int own_splits = 0;        // where it chooses the splits, and sums them itself
  bool pairs_steps = false;  // whether a pass must have an even number, the last of which may lie past K
};

inline constexpr int kMaxTileTokens = 256;

}  // namespace latens
