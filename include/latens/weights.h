// Quantized matrices, and products with them. docs/weights.md gives the bytes.
#pragma once

#include <latens/attention.h>

#include <cstddef>
#include <cstdint>
#include <variant>

namespace latens {

enum class Quantization : std::uint8_t { kNVFP4, kMXFP4, kFP8 };

// A view of an [N, K] matrix, row-major as in a checkpoint. E4M3 tensors may also come as uint8.
//
//          codes             scales                      global_scale
//   NVFP4  uint8 [N, K / 2]  E4M3 [N, K / 16]            float32 [1] or [N]
//   MXFP4  uint8 [N, K / 2]  E8M0 as uint8 [N, K / 32]   none
//   FP8    E4M3 [N, K]       float32 [N]                 none
struct QuantizedTensor {
  Tensor codes;
  Tensor scales;
  Tensor global_scale{};
  Quantization format = Quantization::kNVFP4;
};

struct QuantizeOptions {
  Method method = Method::kSearch;
  bool global_scale_given = false;  // NVFP4's is then read; otherwise it is written, and must be [1]
};

// Fills `out` from x [N, K], which is BF16, FP16 or float32. It waits for the stream, to refuse a NaN or an
// infinity. While a graph is captured it does neither, and NVFP4's global scale must be given.
LATENS_API void quantize(const Tensor& x, const QuantizedTensor& out, const QuantizeOptions& options = {},
                         Stream stream = nullptr);

// Writes the values that `w` holds to out [N, K], which is BF16, FP16 or float32.
LATENS_API void dequantize(const QuantizedTensor& w, const Tensor& out, Stream stream = nullptr);

// A plain one is BF16 or FP16. The CPU also takes float32.
using Matrix = std::variant<Tensor, QuantizedTensor>;

// kSwiGLU takes w's first N / 2 rows as the gate, and gives silu(gate) * up in N / 2 columns.
enum class Activation : std::uint8_t { kNone, kSiLU, kSwiGLU };

// out = activation(x @ w.T + bias) + residual, summed in float32 and rounded once.
struct Linear {
  Matrix x;       // [M, K]
  Matrix w;       // [N, K]; on a GPU, of x's type if both are plain
  Tensor out{};   // [M, N], in BF16, FP16 or float32; it must not overlap x
  Tensor bias{};  // [N], in BF16, FP16 or float32
  Activation activation = Activation::kNone;
  Tensor residual{};  // of out's shape and type; it may be `out` itself
  Backend backend = Backend::kAuto;
};

// It depends on shapes, types, strides and alignment alone, and does not fall as M grows.
LATENS_API std::size_t linear_workspace_size(const Linear& operands);

// It neither allocates nor waits, so a graph can capture it. Calls on one stream can share a workspace. On
// sm_90 and later it starts to fetch w while the kernel before it drains, and lets the next start early.
LATENS_API void linear(const Linear& operands, Workspace workspace, Stream stream = nullptr);

}  // namespace latens
