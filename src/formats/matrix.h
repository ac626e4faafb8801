// A checked matrix in any encoding, and the codecs of its rows.
#pragma once

#include <latens/weights.h>

#include "formats/mxfp4.h"

namespace latens {

// It begins as Quantization does.
enum class Encoding : uint8_t { kNVFP4, kMXFP4, kFP8, kBF16, kFP16, kFP32 };

LATENS_HD constexpr bool is_4_bit(Encoding encoding) { return encoding <= Encoding::kMXFP4; }
LATENS_HD constexpr bool is_quantized(Encoding encoding) { return encoding <= Encoding::kFP8; }

LATENS_HD constexpr int bits_per_code(Encoding encoding) {
  if (is_quantized(encoding)) return is_4_bit(encoding) ? 4 : 8;
  return encoding == Encoding::kFP32 ? 32 : 16;
}

// How many values are encoded together.
LATENS_HD constexpr int block_of(Encoding encoding) {
  return encoding == Encoding::kMXFP4 ? mxfp4::kBlock : kRun;
}

// Of an encoding that is not quantized.
LATENS_HD constexpr DType dtype_of(Encoding encoding) {
  if (encoding == Encoding::kFP32) return DType::kFloat32;
  return encoding == Encoding::kBF16 ? DType::kBFloat16 : DType::kFloat16;
}

// The float32 scale that maps `largest` to `limit`.
LATENS_HD float scale_for(float largest, float limit) {
  if (is_nan(largest)) return largest;
  return largest == 0.0F ? 1.0F : at_least(largest / limit, power_of_two(-126));
}

// A value is its code, times its block's scale, times its row's. Strides are in bytes.
struct MatrixView {
  std::byte* codes = nullptr;
  int64_t stride = 0;
  uint8_t* block_scales = nullptr;
  int64_t scale_stride = 0;
  float* row_scales = nullptr;  // FP8's scales, or NVFP4's global scale
  bool per_row = false;         // whether there is more than one of those
  int rows = 0;
  int columns = 0;
  Encoding encoding = Encoding::kFP32;

  [[nodiscard]] LATENS_HD int64_t row_bytes() const { return int64_t{columns} * bits_per_code(encoding) / 8; }
  [[nodiscard]] LATENS_HD std::byte* codes_of(int row) const {
    return codes + static_cast<uint32_t>(row) * stride;
  }
  [[nodiscard]] LATENS_HD uint8_t* scales_of(int row) const {
    return block_scales + static_cast<uint32_t>(row) * scale_stride;
  }

  [[nodiscard]] LATENS_HD float row_scale(int row) const {
    return row_scales != nullptr ? row_scales[per_row ? row : 0] : 1.0F;
  }

  // Without the row's scale. BF16 holds any quantized run exactly.
  [[nodiscard]] LATENS_HD Run run(int row, int first) const {
    const std::byte* from = codes_of(row);
    if (!is_quantized(encoding)) return load_run(from, dtype_of(encoding), first, columns);
    if (encoding == Encoding::kFP8) return load_run<E4M3>(from, first, run_length(first, columns));
    const auto nibbles = nvfp4::Codes::load(from + first / 2);
    if (encoding == Encoding::kNVFP4) return nvfp4::decode(nibbles, scales_of(row)[first / nvfp4::kBlock]);
    return nvfp4::decode(nibbles, mxfp4::kUnitScale) *
           mxfp4::decode_scale(scales_of(row)[first / mxfp4::kBlock]);
  }

  // The bits of the largest magnitude in every `step`th run from `first`. A NaN's are the largest of all.
  [[nodiscard]] LATENS_HD int largest_bits(int row, int first, int step) const {
    int largest = 0;
    for (; first < columns; first += step * kRun) {
      const Run values = load_run(codes_of(row), dtype_of(encoding), first, columns);
      largest = larger(largest, latens::largest_bits(values));
    }
    return largest;
  }
};

// Encodes the block of plain `from` that starts at `first`. The row's scale is already in `to`.
LATENS_HD void encode_block(const MatrixView& from, const MatrixView& to, int row, int first, Method method) {
  const DType dtype = dtype_of(from.encoding);
  const Run values = load_run(from.codes_of(row), dtype, first, from.columns);
  std::byte* codes = to.codes_of(row);
  if (to.encoding == Encoding::kFP8) {
    store_run<E4M3>(values / to.row_scale(row), codes, first, run_length(first, to.columns));
  } else if (to.encoding == Encoding::kNVFP4) {
    const float global = to.row_scale(row);
    const uint8_t scale = nvfp4::choose_scale(values, global, method);
    nvfp4::encode(values, scale, global).store(codes + first / 2);
    to.scales_of(row)[first / nvfp4::kBlock] = scale;
  } else {
    const Run more = load_run(from.codes_of(row), dtype, first + kRun, from.columns);
    const uint8_t scale = mxfp4::choose_scale(values, more, method);
    nvfp4::encode(values, mxfp4::kUnitScale, mxfp4::decode_scale(scale)).store(codes + first / 2);
    nvfp4::encode(more, mxfp4::kUnitScale, mxfp4::decode_scale(scale)).store(codes + (first + kRun) / 2);
    to.scales_of(row)[first / mxfp4::kBlock] = scale;
  }
}

// Decodes the run that starts at `first` into plain `to`.
LATENS_HD void decode_run(const MatrixView& from, const MatrixView& to, int row, int first) {
  store_run(from.run(row, first) * from.row_scale(row), to.codes_of(row), dtype_of(to.encoding), first,
            to.columns);
}

}  // namespace latens
