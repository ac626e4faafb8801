// Describes a matrix's codes to the copy engine, which brings 128 swizzled bytes of each row of a box.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "cuda/runtime.h"
#include "formats/matrix.h"

namespace latens::tile {

struct RowAxis {
  int size;
  int64_t rows_apart;
  int box;
};

// The map's first axis is a row's bytes. A box reads zeros past the end of any.
inline CUtensorMap matrix_map(const MatrixView& matrix, const RowAxis (&axes)[3]) {
  static const auto encode = [] {
    PFN_cuTensorMapEncodeTiled_v12000 function = nullptr;
    cuda::check(cudaGetDriverEntryPointByVersion(
                    "cuTensorMapEncodeTiled", reinterpret_cast<void**>(&function), 12000, cudaEnableDefault),
                "cudaGetDriverEntryPointByVersion");
    return function;
  }();
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(matrix.row_bytes())};
  cuuint64_t strides[3];
  cuuint32_t box[4] = {128};
  for (int i = 0; i < 3; ++i) {
    sizes[i + 1] = axes[i].size;
    strides[i] = axes[i].rows_apart * matrix.stride;
    box[i + 1] = axes[i].box;
  }
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, matrix.codes, sizes, strides, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status == CUDA_SUCCESS) return map;
  throw Error(Error::Kind::kDevice, "cuTensorMapEncodeTiled: error " + std::to_string(status));
}

}  // namespace latens::tile
