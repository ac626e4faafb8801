// Makes TMA descriptors, which CUDA calls tensor maps.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "cuda/common/tma_eligibility.h"
#include "cuda/runtime.h"

namespace latens::common {

// The innermost axis, in bytes.
struct RowBytes {
  int64_t size = 0;
  int box = 0;
  bool swizzled = box == 64 || box == 128;
  int element = 1;  // or 8, since a box may be only 256 elements wide
};

struct Axis {
  int size = 1;
  int64_t stride = 16;  // in bytes
  int box = 1;
};

// Boxes read zeros past the axes' ends.
inline CUtensorMap make_tensor_map(void* data, const RowBytes& row, const Axis (&axes)[3]) {
  static const auto encode = [] {
    void* found = nullptr;
    cuda::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault),
                "cudaGetDriverEntryPointByVersion");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(found);
  }();
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(row.size / row.element)};
  cuuint64_t strides[3];
  cuuint32_t box[4] = {static_cast<cuuint32_t>(row.box / row.element)};
  const cuuint32_t ones[4] = {1, 1, 1, 1};
  for (int i = 0; i < 3; ++i) {
    sizes[i + 1] = axes[i].size;
    strides[i] = axes[i].stride;
    box[i + 1] = axes[i].box;
  }
  const CUtensorMapSwizzle swizzle = !row.swizzled    ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : row.box == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : row.box == 64  ? CU_TENSOR_MAP_SWIZZLE_64B
                                                      : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, row.element == 8 ? CU_TENSOR_MAP_DATA_TYPE_UINT64 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, data,
             sizes, strides, box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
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
  return make_tensor_map(matrix.codes, {matrix.row_bytes(), 128}, {axis(0), axis(1), axis(2)});
}

}  // namespace latens::common
