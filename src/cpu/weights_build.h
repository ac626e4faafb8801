// What each build of the weights' kernels offers.
#pragma once

#include "cpu/isa.h"
#include "problems/gemm/gemm.h"

namespace latens::cpu {

inline constexpr int kTileFeatures = 8;
inline constexpr int kTileTokens = 96;

// The floats that a token takes in the workspace.
LATENS_HD int64_t staged_length(const Gemm& gemm) { return round_up(gemm.x.columns, +kRun); }

// Each function is the work of one thread.
struct WeightsBuild {
  int (*largest_bits)(const MatrixView&, int row);
  void (*quantize)(const MatrixView& from, const MatrixView& to, int row, Method);
  void (*dequantize)(const MatrixView& from, const MatrixView& to, int row);
  void (*stage)(const Gemm&, int token, float* workspace);
  void (*multiply)(const Gemm&, const float* workspace, int first_token, int tile);
};

}  // namespace latens::cpu
