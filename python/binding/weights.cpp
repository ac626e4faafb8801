#include "weights.h"

#include "ops/gemm/matrices.h"

namespace latens::python {
namespace {

QuantizedTensor quantized_of(const char* operation, nb::handle object) {
  const Arguments arguments(operation);
  return {arguments.tensor("codes", object.attr("codes")), arguments.tensor("scales", object.attr("scales")),
          arguments.optional_tensor("global_scale", object.attr("global_scale")),
          arguments.choice<Quantization>("format", object.attr("format"))};
}

void check_quantized(Any object) {
  const QuantizedTensor matrix = quantized_of("QuantizedTensor", object);
  view_of(Checks("QuantizedTensor", "codes", matrix.codes.device), {"codes"}, matrix, Access::kRead);
}

void quantize_into(Any x, Any out, Any method, bool global_scale_given) {
  const Arguments arguments("quantize");
  const Tensor from = arguments.tensor("x", x);
  const QuantizedTensor to = quantized_of("quantize", out);
  const QuantizeOptions options{arguments.choice<Method>("method", method), global_scale_given};
  submit(from.device, [&](Stream stream) { quantize(from, to, options, stream); });
}

void dequantize_into(Any w, Any out) {
  const QuantizedTensor from = quantized_of("dequantize", w);
  const Tensor to = Arguments("dequantize").tensor("out", out);
  submit(to.device, [&](Stream stream) { dequantize(from, to, stream); });
}

void multiply(Any x, Any w, Any bias, Any activation, Any out, Any backend) {
  const Arguments arguments("linear");
  const Linear operands{.x = matrix_of("linear", "x", x),
                        .w = matrix_of("linear", "w", w),
                        .out = arguments.tensor("out", out),
                        .bias = arguments.optional_tensor("bias", bias),
                        .activation = activation.is_none()
                                          ? Activation::kNone
                                          : arguments.choice<Activation>("activation", activation),
                        .backend = arguments.choice<Backend>("backend", backend)};
  const std::size_t size = linear_workspace_size(operands);
  // torch's allocator hands these bytes out again only to later work on this stream.
  const nb::object bytes = size > 0 ? allocate_beside(out, size) : nb::none();
  const Workspace workspace = size > 0 ? workspace_in(bytes) : Workspace{};
  submit(operands.out.device, [&](Stream stream) { linear(operands, workspace, stream); });
}

}  // namespace

Matrix matrix_of(const char* operation, const char* name, nb::handle object) {
  if (is_tensor(object) || !nb::hasattr(object, "codes")) return Arguments(operation).tensor(name, object);
  return quantized_of(operation, object);
}

void define_weights(nb::module_& module) {
  define(module, "check_quantized", check_quantized);
  define(module, "quantize", quantize_into);
  define(module, "dequantize", dequantize_into);
  define(module, "linear", multiply);
}

}  // namespace latens::python
