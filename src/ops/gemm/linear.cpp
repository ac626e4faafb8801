#include "ops/gemm/linear.h"

#include "cpu/weights.h"
#include "ops/dispatch/kernel_log.h"
#include "ops/dispatch/target.h"
#include "ops/gemm/kernels.h"
#include "ops/gemm/matrices.h"

namespace latens {
namespace {

Checks checks_for(const Linear& operands) {
  const auto* plain = std::get_if<Tensor>(&operands.x);
  return Checks("linear", "x",
                plain != nullptr ? plain->device : std::get<QuantizedTensor>(operands.x).codes.device);
}

MatrixView view_of(const Checks& checks, const MatrixNames& names, const Matrix& matrix, const char* rows) {
  const auto* plain = std::get_if<Tensor>(&matrix);
  if (plain != nullptr) return view_of(checks, names.whole, *plain, Access::kRead, {rows, "K"});
  return view_of(checks, names, std::get<QuantizedTensor>(matrix), Access::kRead);
}

// Columns side by side in one buffer do not overlap. Other matrices are taken to fill the bytes that they
// span.
bool overlap(const MatrixView& a, const MatrixView& b) {
  if (b.codes < a.codes) return overlap(b, a);
  if (a.rows * a.row_bytes() == 0 || b.rows * b.row_bytes() == 0) return false;
  const int64_t offset = b.codes - a.codes;
  if (offset >= (a.rows - 1) * a.stride + a.row_bytes()) return false;
  return a.stride != b.stride || a.stride == 0 || offset % a.stride < a.row_bytes() ||
         offset % a.stride + b.row_bytes() > a.stride;
}

void check_gpu_types(const Checks& checks, const Gemm& gemm) {
  const Encoding x = gemm.x.encoding;
  const Encoding w = gemm.w.encoding;
  if (x == Encoding::kFP32 || w == Encoding::kFP32) {
    checks.fail(Error::Kind::kType, x == Encoding::kFP32 ? "x" : "w",
                " must be bfloat16, float16 or quantized on a GPU, got float32");
  }
  if (!is_quantized(x) && !is_quantized(w) && x != w) {
    checks.fail(Error::Kind::kType, "w must be quantized or ", dtype_of(x), ", as x is, got ", dtype_of(w));
  }
  if (x == Encoding::kMXFP4 && w == Encoding::kFP16) {
    checks.fail(Error::Kind::kType, "w must be quantized or bfloat16 on a GPU where x is mxfp4, got float16");
  }
}

Gemm gemm_of(const Checks& checks, const Linear& operands) {
  checks.option("activation", operands.activation);
  Gemm gemm;
  gemm.activation = operands.activation;
  const MatrixView& x = gemm.x =
      view_of(checks, {"x", "x.codes", "x.scales", "x.global_scale"}, operands.x, "M");
  const MatrixView& w = gemm.w =
      view_of(checks, {"w", "w.codes", "w.scales", "w.global_scale"}, operands.w, "N");
  checks.require(w.columns == x.columns, "w must have K = ", x.columns, " columns, as x has, got ",
                 w.columns);
  checks.require(!gemm.gated() || w.rows % 2 == 0, "w must have an even number of rows for swiglu, got ",
                 w.rows);
  if (checks.device().type != Device::Type::kCpu) check_gpu_types(checks, gemm);
  if (operands.bias) gemm.bias = view_of(checks, "bias", operands.bias, Access::kRead, {w.rows});
  const int columns = gemm.gated() ? w.rows / 2 : w.rows;
  gemm.out.columns = columns;
  if (!operands.out) return gemm;

  gemm.out = view_of(checks, "out", operands.out, Access::kWrite, {x.rows, columns});
  checks.require(!overlap(gemm.out, x) && !overlap(gemm.out, w), "out must not overlap x or w, but it does");
  if (operands.residual) {
    checks.input("residual", operands.residual, std::array{operands.out.dtype}, {x.rows, columns});
    gemm.residual = view_of(checks, "residual", operands.residual, Access::kRead, {x.rows, columns});
  }
  return gemm;
}

std::size_t workspace_size(const Checks& checks, const Gemm& gemm) {
  return checks.device().type == Device::Type::kCpu ? cpu::linear_workspace_size(gemm)
                                                    : gpu_workspace_size(gemm);
}

}  // namespace

Gemm gemm_of(const Linear& operands) { return gemm_of(checks_for(operands), operands); }

std::size_t linear_workspace_size(const Linear& operands) {
  const Checks checks = checks_for(operands);
  return workspace_size(checks, gemm_of(checks, operands));
}

void linear(const Linear& operands, Workspace workspace, Stream stream) {
  const Checks checks = checks_for(operands);
  const Gemm gemm = gemm_of(checks, operands);
  if (!operands.out) checks.fail(Error::Kind::kType, "out must be a tensor, got none");
  const Target target(checks, stream);
  const Backend backend = target.resolve(operands.backend, gemm);
  const std::size_t bytes = workspace_size(checks, gemm);
  checks.require(workspace.bytes >= bytes, "workspace must have at least ", bytes, " bytes, got ",
                 workspace.bytes);
  checks.require(
      bytes == 0 || (workspace.data != nullptr && reinterpret_cast<std::uintptr_t>(workspace.data) % 16 == 0),
      "workspace must point to memory aligned to 16 bytes, got address ", workspace.data);
  if (gemm.out.rows == 0 || gemm.out.columns == 0) return;
  const GemmKernel& kernel = *choose_kernel(gemm_kernels_of(backend), gemm.x.rows, gemm, target.sm_count());
  log_kernel(kernel.name, "linear of ", gemm.x.rows, " tokens by ", gemm.w.rows, " x ", gemm.w.columns,
             " weights of ", bits_per_code(gemm.w.encoding), " bits");
  kernel.run(gemm, workspace.data, stream);
}

}  // namespace latens
