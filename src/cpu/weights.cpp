// Chooses a build, and shares rows or tiles among threads.
#include "cpu/weights.h"

#include "cpu/weights_build.h"

namespace latens::cpu {
namespace {

// For less, waking threads costs more than it saves.
bool is_large(const MatrixView& matrix) { return int64_t{matrix.rows} * matrix.columns >= 1 << 14; }

}  // namespace

float largest_magnitude(const MatrixView& x) {
  const auto& build = chosen_table<WeightsBuild>();
  int bits = 0;
#pragma omp parallel for schedule(static) reduction(max : bits) if (is_large(x))
  for (int row = 0; row < x.rows; ++row) bits = larger(bits, build.largest_bits(x, row));
  return float_of(bits);
}

void quantize(const MatrixView& from, const MatrixView& to, Method method) {
  const auto& build = chosen_table<WeightsBuild>();
#pragma omp parallel for schedule(static) if (is_large(from))
  for (int row = 0; row < from.rows; ++row) build.quantize(from, to, row, method);
}

void dequantize(const MatrixView& from, const MatrixView& to) {
  const auto& build = chosen_table<WeightsBuild>();
#pragma omp parallel for schedule(static) if (is_large(from))
  for (int row = 0; row < from.rows; ++row) build.dequantize(from, to, row);
}

std::size_t linear_workspace_size(const Gemm& gemm) {
  return gemm.x.rows * staged_length(gemm) * sizeof(float);
}

void linear(const Gemm& gemm, void* workspace) {
  const auto& build = chosen_table<WeightsBuild>();
  auto* staged = static_cast<float*>(workspace);
  const int tokens = gemm.x.rows;
  const int tiles = gemm.tiles(kTileFeatures / 2);
#pragma omp parallel for schedule(static) if (tokens > 1 && is_large(gemm.x))
  for (int token = 0; token < tokens; ++token) build.stage(gemm, token, staged);
#pragma omp parallel if (is_large(gemm.w) || is_large(gemm.x))
  for (int token = 0; token < tokens; token += kTileTokens) {
#pragma omp for schedule(static) nowait
    for (int tile = 0; tile < tiles; ++tile) build.multiply(gemm, staged, token, tile);
  }
}

}  // namespace latens::cpu
