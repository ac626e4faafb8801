// Makes the TMA descriptors, or tensor maps, of a GEMM's matrices.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "cuda/runtime.h"
#include "problems/gemm/tiled_gemm.h"

namespace latens::common {

// Whether TMA can read its codes and block scales.
inline bool suits_tma(const MatrixView& matrix) {
  const auto fits = [](const ByteRows& rows) {
    return rows.is_aligned(kChunkBytes) && rows.stride >= rows.bytes;
  };
  return matrix.columns > 0 && fits(codes_of(matrix)) && fits(scales_of(matrix));
}

struct Axis {
  int size = 1;
  int64_t stride = 16;  // in bytes
  int box = 1;
};

// The bytes of a row, and three more axes. Boxes read zeros past their ends, and a `span` of 64 or 128 bytes
// is swizzled.
inline CUtensorMap make_tensor_map(void* data, int64_t bytes, int span, const Axis (&axes)[3]) {
  static void* const encode = [] {
    void* found = nullptr;
    cuda::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault),
                "cudaGetDriverEntryPointByVersion");
    return found;
  }();
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(bytes)};
  cuuint64_t strides[3];
  cuuint32_t box[4] = {static_cast<cuuint32_t>(span)};
  const cuuint32_t ones[4] = {1, 1, 1, 1};
  for (int i = 0; i < 3; ++i) {
    sizes[i + 1] = axes[i].size;
    strides[i] = axes[i].stride;
    box[i + 1] = axes[i].box;
  }
  const CUtensorMapSwizzle swizzle = span == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : span == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                  : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  const CUresult status = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, data, sizes, strides, box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE,
      swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status == CUDA_SUCCESS) return map;
  throw Error(Error::Kind::kDevice, "cuTensorMapEncodeTiled: error " + std::to_string(status));
}

struct RowAxis {
  int size = 1;
  int64_t rows_apart = 1;
  int box = 1;
};

// Of a matrix's codes, 128 bytes of a row at a time.
inline CUtensorMap make_matrix_tensor_map(const MatrixView& matrix, const RowAxis (&axes)[3]) {
  const auto axis = [&](int i) {
    return Axis{axes[i].size, axes[i].rows_apart * matrix.stride, axes[i].box};
  };
  return make_tensor_map(matrix.codes, matrix.row_bytes(), 128, {axis(0), axis(1), axis(2)});
}

}  // namespace latens::common
