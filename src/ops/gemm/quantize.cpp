// quantize and dequantize.
#include <cmath>

#include "cpu/weights.h"
#include "cuda/device.h"
#include "cuda/portable/gemm/gemm.h"
#include "ops/dispatch/target.h"
#include "ops/gemm/matrices.h"

namespace latens {
namespace {

bool is_capturing([[maybe_unused]] const Target& target) {
  if constexpr (kHasCuda) return !target.on_cpu() && cuda::is_capturing(target.stream());
  return false;
}

float largest_in([[maybe_unused]] const Target& target, const MatrixView& x) {
  if constexpr (kHasCuda) {
    if (!target.on_cpu()) return portable::largest_magnitude(x, target.stream());
  }
  return cpu::largest_magnitude(x);
}

void check_global_scales(const Checks& checks, const Target& target, Tensor scales) {
  scales.dtype = DType::kInt32;
  const HostIndices bits = target.on_host(scales);
  for (int64_t row = 0; row < scales.shape[0]; ++row) {
    const float scale = float_of(static_cast<uint32_t>(bits.at(row)));
    checks.require(scale > 0 && std::isfinite(scale), "global_scale must be positive and finite, got ",
                   scale);
  }
}

}  // namespace

void quantize(const Tensor& x, const QuantizedTensor& out, const QuantizeOptions& options, Stream stream) {
  const Checks checks("quantize", "x", x.device);
  checks.option("method", options.method);
  const MatrixView from = view_of(checks, "x", x, Access::kRead, {"N", "K"});
  const MatrixView to = view_of(checks, {"x"}, out, Access::kWrite);
  checks.require(to.rows == from.rows && to.columns == from.columns, "codes must hold [", from.rows, ", ",
                 from.columns, "] values, as x does, got [", to.rows, ", ", to.columns, "]");
  const bool nvfp4 = out.format == Quantization::kNVFP4;
  const bool chooses = nvfp4 && !options.global_scale_given;
  checks.require(nvfp4 || !options.global_scale_given, "global_scale_given must be false in ", out.format,
                 ", got true");
  if (chooses) checks.output("global_scale", out.global_scale, kFloat32Only, {1});

  const Target target(checks, stream);
  if (is_capturing(target)) {
    checks.require(!chooses, "global_scale must be given while a graph is captured, got none");
  } else {
    if (options.global_scale_given) check_global_scales(checks, target, out.global_scale);
    const float largest = largest_in(target, from);
    checks.require(std::isfinite(largest), "x must be finite, got ",
                   std::isnan(largest) ? "NaN" : "infinity");
    if (chooses) {
      const int bits = static_cast<int>(bits_of(scale_for(largest, E2M1::kMax * E4M3::kMax)));
      target.upload({&bits, 1}, static_cast<int*>(out.global_scale.data));
    }
  }
  if (target.on_cpu()) {
    cpu::quantize(from, to, options.method);
  } else if constexpr (kHasCuda) {
    portable::quantize(from, to, options.method, stream);
  }
}

void dequantize(const QuantizedTensor& w, const Tensor& out, Stream stream) {
  const Checks checks("dequantize", "codes", w.codes.device);
  const MatrixView from = view_of(checks, {"codes"}, w, Access::kRead);
  const MatrixView to = view_of(checks, "out", out, Access::kWrite, {from.rows, from.columns});
  const Target target(checks, stream);
  if (target.on_cpu()) {
    cpu::dequantize(from, to);
  } else if constexpr (kHasCuda) {
    portable::dequantize(from, to, stream);
  }
}

}  // namespace latens
