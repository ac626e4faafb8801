// quantize, dequantize and linear on sm_80 and later. This header needs no CUDA.
// Arguments are already checked, and the tensors' device is current.
#pragma once

#include "problems/gemm/tiled_gemm.h"

namespace latens::portable {

// Of a plain matrix. It is NaN if any element is. It waits for `stream`.
float largest_magnitude(const MatrixView& x, Stream stream);
// NVFP4's global scale is already in `to`.
void quantize(const MatrixView& from, const MatrixView& to, Method method, Stream stream);
void dequantize(const MatrixView& from, const MatrixView& to, Stream stream);

inline constexpr int kSkinnyTokens = 8;

// x is of the operand type. Its rows and w's are whole, aligned chunks, and each chunk's scales are aligned.
void multiply_skinny(const Gemm& gemm, Stream stream);

// The rows of `to` are aligned, and have room for whole chunks.
void copy_rows(const ByteRows& from, const ByteRows& to, int rows, Stream stream);
void stage_tokens(const TiledGemm& job, Stream stream);
TiledKernel tiled_kernel(const Gemm& gemm);
void sum_splits(const TiledGemm& job, Stream stream);

}  // namespace latens::portable
