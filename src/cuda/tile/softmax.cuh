// The online softmax's arithmetic, in base 2, apart from how rows lie across threads.
#pragma once

#include <type_traits>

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
  const float score = (kFormat == Format::kFP8 ? problem.score_scale(kv_head) : problem.scale) * kLog2E;
  return kScalesLatent<kFormat, kMla> ? Factors{key, score, value} : Factors{1, score * key, value};
}

// Where the problem has a softcap. The score and the result are scaled, and in base 2. The error of the tanh
// instruction, times a cap of 50, would show in the output.
__device__ __forceinline__ float capped(const Problem& problem, float score) {
  return tanhf(score * kLn2 * problem.inverse_softcap) * problem.softcap * kLog2E;
}

// One query row. A key's weight is 2^(score - reference). The reference moves only when a weight would
// leave FP16's range, so the output is seldom rescaled (the idea is FlashAttention-4's).
//
// With kUnrounded, the weights are summed before they are rounded, which takes under half the instructions.
// The reference then follows the largest score exactly, so that a weight that stands alone loses nothing.
template <Format kFormat, bool kUnrounded = false>
struct SoftmaxRow {
  static constexpr float kTop = 7;     // log2 of the largest weight when the reference moves
  static constexpr float kLimit = 15;  // and of the largest that it may grow to
  static constexpr bool kRoundsCoarsely = operand_type(kFormat) == DType::kBFloat16 && !kUnrounded;

  float reference = -0x1p126F;  // finite, so that a masked score gives 0 and not NaN
  float total = 0;              // of the weights as the tensor cores see them, so that they sum to one
  float exact_total = 0;        // kept where that rounding would show in lse

  [[nodiscard]] __device__ bool outgrown_by(float score) const { return score - reference > kLimit; }

  // Returns the factor by which the sums so far must shrink.
  __device__ float raise(float largest_score) {
    const float raised = fmaxf(reference, (kUnrounded ? largest_score : ceilf(largest_score)) - kTop);
    const float shrink = kUnrounded ? ptx::exp2(reference - raised)
                                    : power_of_two(static_cast<int>(fmaxf(reference - raised, -127)));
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

  // After `reduce`, with Problem::sink. Returns the factor by which the output so far must shrink.
  __device__ float add_sink(float logit) {
    if (logit == -kInfinity) return 1;
    const float score = __fmul_rn(logit, kLog2E);
    const float raised = fmaxf(reference, score);
    const float shrink = ptx::exp2(reference - raised);
    reference = raised;
    total = fmaf(total, shrink, weight(score));
    exact_total = fmaf(exact_total, shrink, weight(score));
    return shrink;
  }

  [[nodiscard]] __device__ float normalizer() const { return total == 0 ? 0 : __fdividef(1, total); }
  [[nodiscard]] __device__ float lse() const {
    return (reference + __log2f(kRoundsCoarsely ? exact_total : total)) * kLn2;
  }
};

// Masks scores by the whole rule. `place(i)` gives the row and the key of score i. The loop is rolled, as a
// main loop has no registers to spare for it.
template <int kCount, class Place>
__device__ __forceinline__ void mask_by_tree(float (&scores)[kCount], const Problem& problem,
                                             const Item& item, Place place) {
  using Bits = std::conditional_t<kCount <= 32, uint32_t, uint64_t>;
  static_assert(kCount <= 64);
  Bits seen = 0;
#pragma unroll 1
  for (int i = 0; i < kCount; ++i) {
    const auto [row, key] = place(i);
    seen |= Bits{problem.sees(item, row, key)} << i;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if ((seen >> i & 1) == 0) scores[i] = -kInfinity;
  }
}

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

// Of a thread's part of its first or second row, in wgmma's accumulators.
template <int kCount>
__device__ __forceinline__ float largest_of_row(const float (&values)[kCount], int row) {
  float even = values[2 * row];
  float odd = values[2 * row + 1];
#pragma unroll
  for (int i = 4; i < kCount; i += 4) {
    even = fmaxf(even, values[i + 2 * row]);
    odd = fmaxf(odd, values[i + 2 * row + 1]);
  }
  return fmaxf(even, odd);
}

// The same or zero, whichever is larger, in half the instructions: positive floats are ordered as their bits
// are, and the maximum of three integers is one.
template <int kCount>
__device__ __forceinline__ float bound_of_row(const float (&values)[kCount], int row) {
  int bounds[2] = {};
#pragma unroll
  for (int i = 2 * row; i < kCount; i += 4)
    bounds[i / 4 % 2] =
        __vimax3_s32(bounds[i / 4 % 2], __float_as_int(values[i]), __float_as_int(values[i + 1]));
  return __int_as_float(max(bounds[0], bounds[1]));
}

// Negative floats are ordered against their bits.
__device__ __forceinline__ void raise_atomically(float& to, float value) {
  if (signbit(value)) {
    atomicMin(reinterpret_cast<uint32_t*>(&to), __float_as_uint(value));
  } else {
    atomicMax(reinterpret_cast<int*>(&to), __float_as_int(value));
  }
}

// For two rows that each lie across four lanes, as wgmma leaves them, and whose scores are products times
// positive factors. Returns whether any of the warp's references moved, and then sets `shrinks`.
template <class Row, int kCount>
__device__ __forceinline__ bool raise_rows(const float (&products)[kCount], const float (&factors)[2],
                                           Row (&rows)[2], float (&shrinks)[2]) {
  const auto outgrown = [&](float first, float second) {
    return __any_sync(~0U,
                      rows[0].outgrown_by(first * factors[0]) || rows[1].outgrown_by(second * factors[1]));
  };
  if (!outgrown(bound_of_row(products, 0), bound_of_row(products, 1))) return false;
  const float largest[] = {largest_of_row(products, 0), largest_of_row(products, 1)};
  if (!outgrown(largest[0], largest[1])) return false;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    shrinks[i] = rows[i].raise(across_lanes<1, 4>(largest[i] * factors[i], Larger{}));
  }
  return true;
}

}  // namespace latens::tile
