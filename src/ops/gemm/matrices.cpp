#include "ops/gemm/matrices.h"

#include "ops/limits.h"

namespace latens {
namespace {

constexpr std::array kBytes{DType::kUInt8};
constexpr std::array kE4M3Bytes{DType::kE4M3, DType::kUInt8};

void check(const Checks& checks, Access access, const char* name, const Tensor& tensor, DTypes dtypes,
           Shape shape) {
  if (access == Access::kRead) return checks.input(name, tensor, dtypes, shape);
  checks.output(name, tensor, dtypes, shape);
}

// Of a checked tensor. One with a single axis is a single row.
MatrixView codes_in(const Checks& checks, const char* name, const Tensor& codes, Encoding encoding) {
  const int64_t rows = codes.rank == 2 ? codes.shape[0] : 1;
  const int64_t length = codes.shape[codes.rank - 1];
  const int per_element = is_4_bit(encoding) ? 2 : 1;
  checks.require(rows <= limits::kCount && length <= limits::kCount / per_element, name,
                 " must have at most ", limits::kCount, " rows and columns, got ", rows, " and ", length);
  return {.codes = static_cast<std::byte*>(codes.data),
          .stride = byte_stride(codes, 0),
          .rows = static_cast<int>(rows),
          .columns = static_cast<int>(length * per_element),
          .encoding = encoding};
}

}  // namespace

MatrixView view_of(const Checks& checks, const char* name, const Tensor& matrix, Access access, Shape shape) {
  check(checks, access, name, matrix, kFloatTypes, shape);
  const Encoding half = matrix.dtype == DType::kBFloat16 ? Encoding::kBF16 : Encoding::kFP16;
  return codes_in(checks, name, matrix, matrix.dtype == DType::kFloat32 ? Encoding::kFP32 : half);
}

MatrixView view_of(const Checks& checks, const MatrixNames& names, const QuantizedTensor& matrix,
                   Access access) {
  checks.option("format", matrix.format);
  const bool fp8 = matrix.format == Quantization::kFP8;
  const bool nvfp4 = matrix.format == Quantization::kNVFP4;
  check(checks, access, names.codes, matrix.codes, fp8 ? DTypes(kE4M3Bytes) : kBytes,
        {"N", fp8 ? "K" : "K / 2"});
  MatrixView view = codes_in(checks, names.codes, matrix.codes, static_cast<Encoding>(matrix.format));
  checks.require(nvfp4 || !matrix.global_scale, names.global_scale, " must be none in ", matrix.format,
                 ", got one");
  if (fp8) {
    check(checks, access, names.scales, matrix.scales, kFloat32Only, {view.rows});
    view.row_scales = static_cast<float*>(matrix.scales.data);
    view.per_row = true;
    return view;
  }
  const int block = block_of(view.encoding);
  checks.require(view.columns % block == 0, "K of ", names.whole, " must be a multiple of ", block, " in ",
                 matrix.format, ", got ", view.columns);
  check(checks, access, names.scales, matrix.scales, nvfp4 ? DTypes(kE4M3Bytes) : kBytes,
        {view.rows, view.columns / block});
  view.block_scales = static_cast<uint8_t*>(matrix.scales.data);
  view.scale_stride = byte_stride(matrix.scales, 0);
  if (nvfp4) {
    checks.input(names.global_scale, matrix.global_scale, kFloat32Only, {"1 or N"});
    const int64_t count = matrix.global_scale.shape[0];
    checks.require(count == 1 || count == view.rows, names.global_scale, " must have 1 value or ", view.rows,
                   ", one for each row, got ", count);
    view.row_scales = static_cast<float*>(matrix.global_scale.data);
    view.per_row = count != 1;
  }
  return view;
}

}  // namespace latens
