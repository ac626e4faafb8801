// One build of quantize, dequantize and linear.
#include "cpu/integer_products.h"
#include "cpu/weights_build.h"
#include "formats/fp8_row.h"

namespace latens::cpu::LATENS_ISA {
namespace {

constexpr int kGroup = 4;  // features in a register block
// With this many tokens, a block's sums take three quarters of the registers.
constexpr int kBlockTokens = kLanes == 16 ? 6 : 3;
constexpr int kPanelColumns = 640;  // a tile's dequantized features stay in the first cache
constexpr int kFewTokens = 4;       // for more, dequantizing once beats dequantizing for each
constexpr int kHalf = kTileFeatures / 2;
static_assert(kTileTokens % kBlockTokens == 0);

using Sums = float[kTileTokens][kTileFeatures];

int largest_row_bits(const MatrixView& x, int row) { return x.largest_bits(row, 0, 1); }

float fp8_scale_of(const MatrixView& x, int row, Method method) {
  const float nearest = scale_for(float_of(largest_row_bits(x, row)), E4M3::kMax);
  if (!fp8_row::is_searched(nearest, method)) return nearest;
  int best = 0;
  float least = kInfinity;
  for (int candidate = 0; candidate < fp8_row::kCandidates; ++candidate) {
    const float error = fp8_row::squared_error(x, row, nearest, candidate);
    best = error < least ? candidate : best;
    least = at_most(error, least);
  }
  return nearest * fp8_row::stretch(best);
}

void quantize_row(const MatrixView& from, const MatrixView& to, int row, Method method) {
  if (to.encoding == Encoding::kFP8) to.row_scales[row] = fp8_scale_of(from, row, method);
  for (int first = 0; first < from.columns; first += block_of(to.encoding))
    encode_block(from, to, row, first, method);
}

void dequantize_row(const MatrixView& from, const MatrixView& to, int row) {
  for (int first = 0; first < from.columns; first += kRun) decode_run(from, to, row, first);
}

bool uses_integers(const Gemm& gemm) {
  return kHasIntegerProducts && is_4_bit(gemm.w.encoding) && gemm.x.rows <= kFewTokens &&
         gemm.w.columns % IntegerStep::kValues == 0;
}

// Whether this build multiplies two columns at once, in BF16, which holds codes times block scales exactly.
constexpr bool has_pairs(Encoding w) {
  return kIsa == Isa::kAvx512Bf16 && (w == Encoding::kBF16 || w == Encoding::kFP8 || w == Encoding::kNVFP4);
}

bool uses_pairs(const Gemm& gemm) {
  return has_pairs(gemm.w.encoding) && gemm.x.encoding == Encoding::kBF16 && gemm.x.rows > kFewTokens &&
         gemm.w.columns % (2 * kLanes) == 0;
}

void stage(const Gemm& gemm, int token, float* workspace) {
  float* to = workspace + token * staged_length(gemm);
  static_assert(sizeof(IntegerStep) <= IntegerStep::kValues * sizeof(float));
  if (uses_integers(gemm)) return stage_integers(gemm.x, token, reinterpret_cast<IntegerStep*>(to));
  if (uses_pairs(gemm)) {
    __builtin_memcpy(to, gemm.x.codes_of(token), gemm.x.row_bytes());
    return;
  }
  for (int first = 0; first < gemm.x.columns; first += kRun) store(to + first, gemm.x.run(token, first));
}

// One feature, a vector at a time.
template <Encoding kEncoding>
struct Feature {
  const std::byte* codes;
  const uint8_t* scales;

  template <class Arithmetic = FloatArithmetic>
  [[nodiscard]] LATENS_HD Floats at(int64_t column) const {
    const std::byte* from = codes + column * bits_per_code(kEncoding) / 8;
    if constexpr (kEncoding == Encoding::kNVFP4) {
      return Arithmetic::nvfp4(from, [&](int block) { return scales[column / nvfp4::kBlock + block]; });
    } else if constexpr (kEncoding == Encoding::kMXFP4) {
      return FloatArithmetic::nvfp4(from, [](int /*block*/) { return mxfp4::kUnitScale; }) *
             mxfp4::decode_scale(scales[column / mxfp4::kBlock]);
    } else if constexpr (kEncoding == Encoding::kFP8) {
      return Arithmetic::e4m3(from);
    } else if constexpr (kEncoding == Encoding::kFP32) {
      return load(from);
    } else {
      return kEncoding == Encoding::kBF16 ? Arithmetic::bf16(from) : FloatArithmetic::fp16(from);
    }
  }
};

// sums[token][i] += tokens[token] . features[i]. It fetches the bytes `ahead` of each feature's meanwhile.
template <int kTokens, class Arithmetic = FloatArithmetic, Encoding kEncoding>
LATENS_HD void add_block(const Feature<kEncoding>* features, const float* tokens, int64_t stride, int columns,
                         int64_t ahead, float* sums) {
  Floats totals[kTokens][kGroup]{};
  for (int64_t column = 0; column < columns; column += kLanes) {
    Floats values[kTokens];
    for (int token = 0; token < kTokens; ++token) values[token] = load(tokens + token * stride + column);
    constexpr int kBytes = kGroup * bits_per_code(kEncoding) / 8;  // of a column
    for (int line = 0; ahead != 0 && line < kLanes * kBytes; line += 64)
      __builtin_prefetch(features[0].codes + ahead + column * kBytes + line);
    for (int i = 0; i < kGroup; ++i) {
      const Floats weights = features[i].at(column);
      for (int token = 0; token < kTokens; ++token)
        totals[token][i] = Arithmetic::dot(weights, values[token], totals[token][i]);
    }
  }
  for (int token = 0; token < kTokens; ++token, sums += kTileFeatures)
    store(sums, load<Quad>(sums) + sum_each(totals[token]));
}

// Dequantizes a panel of the features at a time, for all the tokens to share. Pairs count as one column.
template <Encoding kEncoding, class Arithmetic = FloatArithmetic>
void add_by_panels(const MatrixView& w, const int* features, const float* tokens, int count, int64_t stride,
                   Sums& sums) {
  alignas(64) float panel[kTileFeatures][kPanelColumns];
  Feature<Encoding::kFP32> dequantized[kTileFeatures];
  const int length = w.columns / Arithmetic::kDepth;
  for (int first = 0; first < length; first += kPanelColumns) {
    const int columns = smaller(kPanelColumns, length - first);
    const int whole = columns / kRun * kRun;
    for (int i = 0; i < kTileFeatures; ++i) {
      const Feature<kEncoding> feature{w.codes_of(features[i]), w.scales_of(features[i])};
      for (int column = 0; column < whole; column += kLanes)
        store(panel[i] + column, feature.template at<Arithmetic>((first + column) * Arithmetic::kDepth));
      if (whole < columns) store(panel[i] + whole, w.run(features[i], first + whole));
      dequantized[i] = {reinterpret_cast<const std::byte*>(panel[i]), nullptr};
    }
    for (int token = 0; token < count;) {
      const bool full = token + kBlockTokens <= count;
      for (int i = 0; i < kTileFeatures; i += kGroup) {
        const float* from = tokens + token * stride + first;
        if (full) {
          add_block<kBlockTokens, Arithmetic>(dequantized + i, from, stride, columns, 0, sums[token] + i);
        } else {
          add_block<1, Arithmetic>(dequantized + i, from, stride, columns, 0, sums[token] + i);
        }
      }
      token += full ? kBlockTokens : 1;
    }
  }
}

template <Encoding kEncoding>
void add_tile(const Gemm& gemm, const int* features, const float* tokens, int count, Sums& sums) {
  const MatrixView& w = gemm.w;
  const int64_t stride = staged_length(gemm);
  if constexpr (kHasIntegerProducts && is_4_bit(kEncoding)) {
    if (uses_integers(gemm)) {
      for (int token = 0; token < count; ++token) {
        const auto* steps = reinterpret_cast<const IntegerStep*>(tokens + token * stride);
        for (int i = 0; i < kTileFeatures; i += kGroup)
          integer_products<kEncoding>(w, features + i, steps, sums[token] + i);
      }
      return;
    }
  }
#ifdef __AVX512BF16__
  if constexpr (has_pairs(kEncoding)) {
    if (uses_pairs(gemm))
      return add_by_panels<kEncoding, PairArithmetic>(w, features, tokens, count, stride, sums);
  }
#endif
  if (gemm.x.rows > 1 || w.columns % kRun != 0)
    return add_by_panels<kEncoding>(w, features, tokens, count, stride, sums);
  for (int first = 0; first < kTileFeatures; first += kGroup) {
    Feature<kEncoding> group[kGroup];
    for (int i = 0; i < kGroup; ++i)
      group[i] = {w.codes_of(features[first + i]), w.scales_of(features[first + i])};
    add_block<1>(group, tokens, stride, w.columns, rows_ahead_in(w) * w.stride, sums[0] + first);
  }
}

// Writes a tile's columns from `first`. `gemm` is a copy, which the stores cannot be thought to change.
LATENS_HD void finish(const Gemm gemm, const int* features, int first_token, int count, int first,
                      const Sums& sums) {
  const int columns = smaller(gemm.gated() ? kHalf : kTileFeatures, gemm.out.columns - first);
  float scales[kTileFeatures];
  float biases[kTileFeatures];
  for (int i = 0; i < kTileFeatures; ++i) scales[i] = gemm.w.row_scale(features[i]);
  for (int i = 0; i < kTileFeatures; ++i) biases[i] = gemm.bias_of(features[i]);
  for (int token = 0; token < count; ++token) {
    const float scale = gemm.x.row_scale(first_token + token);
    float values[kTileFeatures];
    for (int i = 0; i < kTileFeatures; ++i) values[i] = sums[token][i] * scales[i] * scale + biases[i];
    if (gemm.activation != Activation::kNone) {
      for (int i = 0; i < columns; ++i) values[i] = gemm.activated(values[i], values[i | kHalf]);
    }
    for (int i = 0; i < columns; ++i) gemm.write(first_token + token, first + i, values[i]);
  }
}

void multiply(const Gemm& gemm, const float* workspace, int first_token, int tile) {
  using enum Encoding;
  static constexpr decltype(&add_tile<kFP32>) kAdders[] = {
      add_tile<kNVFP4>, add_tile<kMXFP4>, add_tile<kFP8>, add_tile<kBF16>, add_tile<kFP16>, add_tile<kFP32>};
  int features[kTileFeatures];
  for (int i = 0; i < kTileFeatures; ++i) features[i] = gemm.feature(tile, kHalf, i);
  const int count = smaller(kTileTokens, gemm.x.rows - first_token);
  Sums sums;
  __builtin_memset(sums, 0, count * sizeof(sums[0]));
  kAdders[static_cast<int>(gemm.w.encoding)](gemm, features, workspace + first_token * staged_length(gemm),
                                             count, sums);
  finish(gemm, features, first_token, count, gemm.column(tile, kHalf, 0), sums);
}

}  // namespace
}  // namespace latens::cpu::LATENS_ISA

template <>
const latens::cpu::WeightsBuild&
latens::cpu::table_of<latens::cpu::WeightsBuild, latens::cpu::LATENS_ISA::kIsa>() {
  using namespace LATENS_ISA;
  static constexpr WeightsBuild kBuild{largest_row_bits, quantize_row, dequantize_row, stage, multiply};
  return kBuild;
}
