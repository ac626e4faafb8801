// Checks the API's matrices, and turns them into views.
#pragma once

#include "core/checks.h"
#include "formats/matrix.h"

namespace latens {

template <>
inline constexpr auto kNames<Quantization> = std::to_array<std::string_view>({"nvfp4", "mxfp4", "fp8"});
template <>
inline constexpr auto kNames<Activation> = std::to_array<std::string_view>({"none", "silu", "swiglu"});

// What errors call a matrix and its parts.
struct MatrixNames {
  const char* whole;
  const char* codes = "codes";
  const char* scales = "scales";
  const char* global_scale = "global_scale";
};

enum class Access : uint8_t { kRead, kWrite };

MatrixView view_of(const Checks& checks, const char* name, const Tensor& matrix, Access access, Shape shape);
MatrixView view_of(const Checks& checks, const MatrixNames& names, const QuantizedTensor& matrix,
                   Access access);

}  // namespace latens
