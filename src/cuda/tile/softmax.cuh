// The online softmax's arithmetic, in base 2, apart from how rows lie across threads.
#pragma once

#include "cuda/ptx/warp.cuh"
#include "cuda/tile/pairs.cuh"
#include "schedule/problem.h"

namespace latens::tile {

// The format of an MLA record's RoPE part.
constexpr Format rope_format(Format format) {
  if (format == Format::kFP8Block) return Format::kBF16;
  return format == Format::kNVFP4 ? Format::kFP8 : format;
}

// Scales stay out of the tensor cores, so that no key is rounded:
// score = (latent product * latent + RoPE product) * score, and out = sum * out.
struct Factors {
  float latent;
  float score;
  float out;
};

template <Format kFormat, bool kMla>
inline constexpr bool kScalesLatent = kMla && rope_format(kFormat) != kFormat;

template <Format kFormat, bool kMla>
__device__ __forceinline__ Factors factors_for(const Problem& problem, int kv_head) {
  const float key = problem.cache.a.global.of(kv_head) * expansion_factor(kFormat);
  const float value = kMla ? key : problem.cache.b.global.of(kv_head) * expansion_factor(kFormat);
  const float score = problem.scale * kLog2E;
  return kScalesLatent<kFormat, kMla> ? Factors{key, score, value} : Factors{1, score * key, value};
}

// One query row. A key's weight is 2^(score - reference). The reference moves only when a weight would
// leave FP16's range, so the output is seldom rescaled (the idea is FlashAttention-4's).
template <Format kFormat>
struct SoftmaxRow {
  static constexpr float kTop = 7;     // log2 of the largest weight when the reference moves
  static constexpr float kLimit = 15;  // and of the largest that it may grow to
  static constexpr bool kRoundsCoarsely = operand_type(kFormat) == DType::kBFloat16;

  float reference = -0x1p126F;  // finite, so that a masked score gives 0 and not NaN
  float total = 0;              // of the weights as the tensor cores see them, so that they sum to one
  float exact_total = 0;        // kept where that rounding would show in lse

  [[nodiscard]] __device__ bool outgrown_by(float score) const { return score - reference > kLimit; }

  // Returns the power of two by which the sums so far must shrink.
  __device__ float raise(float largest_score) {
    const float raised = fmaxf(reference, ceilf(largest_score) - kTop);
    const float shrink = power_of_two(static_cast<int>(fmaxf(reference - raised, -127)));
    reference = raised;
    total *= shrink;
    exact_total *= shrink;
    return shrink;
  }

  [[nodiscard]] __device__ float weight(float score, float factor = 1) const {
    return ptx::exp2(fmaf(score, factor, -reference));
  }

  // In fp8_block, a weight includes the token's power of two, and `inverse` takes it out again.
  __device__ void add(float weight, float rounded, float inverse) {
    if constexpr (kFormat == Format::kFP8Block) {
      total += (weight < 0x1p-14F ? weight : rounded) * inverse;
    } else {
      total += rounded;
    }
    if constexpr (kRoundsCoarsely) exact_total += weight;
  }

  template <class Sum>
  __device__ void reduce(Sum sum) {
    total = sum(total);
    if constexpr (kRoundsCoarsely) exact_total = sum(exact_total);
  }

  [[nodiscard]] __device__ float normalizer() const { return total == 0 ? 0 : __fdividef(1, total); }
  [[nodiscard]] __device__ float lse() const {
    return (reference + __log2f(kRoundsCoarsely ? exact_total : total)) * kLn2;
  }
};

// Combines the lanes whose numbers differ only in bits from kLow up to, but not including, kHigh.
template <int kLow, int kHigh, class T, class Combine>
__device__ __forceinline__ T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int bit = kLow; bit < kHigh; bit *= 2) value = combine(value, __shfl_xor_sync(~0U, value, bit));
  return value;
}

struct Larger {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

}  // namespace latens::tile
