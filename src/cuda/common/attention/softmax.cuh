// The online softmax's arithmetic, in base 2, apart from how rows lie across threads.
#pragma once

#include <type_traits>

#include "cuda/common/pairs.cuh"
#include "problems/attention/problem.h"

namespace latens::common {

// The format of an MLA record's RoPE part.
constexpr Format rope_format(Format format) { return traits_of(format).record.rope; }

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
  const float key = problem.cache.a.global.of(kv_head) * dequantize_factor(kFormat);
  const float value = kMla ? key : problem.cache.b.global.of(kv_head) * dequantize_factor(kFormat);
  const float score =
      (traits_of(kFormat).has_global_scale ? problem.score_scale(kv_head) : problem.scale) * kLog2E;
  return kScalesLatent<kFormat, kMla> ? Factors{key, score, value} : Factors{1, score * key, value};
}

// Where the problem has a softcap. The score and the result are scaled, and in base 2. The error of the tanh
// instruction, times a cap of 50, would show in the output.
__device__ __forceinline__ float capped(const Problem& problem, float score) {
  return tanhf(score * kLn2 * problem.inverse_softcap) * problem.softcap * kLog2E;
}

// Of one row's scores in a tile, cut into a few parts: the largest, and the least of the parts' largest. They
// lie far apart where one key, such as a sink, towers over the background.
struct ScoreSpread {
  float max_logit;
  float background;

  // From each part's largest. A part that is masked whole says nothing of the background.
  template <class... Parts>
  __device__ static ScoreSpread of(float first, Parts... others) {
    ScoreSpread spread{first, first == -kInfinity ? kInfinity : first};
    if constexpr (sizeof...(others) > 0) {
      const ScoreSpread rest = of(others...);
      spread = {fmaxf(spread.max_logit, rest.max_logit), fminf(spread.background, rest.background)};
    }
    return spread;
  }

  // Whether FP16 probabilities need all their range for the background, and whether even that is too little.
  [[nodiscard]] __device__ bool needs_full_range() const { return max_logit - background > 16; }
  [[nodiscard]] __device__ bool exceeds_range() const { return max_logit - background > 26; }
};

// One query row. A key's probability is 2^(score - running max). The running max is lazy, and offset by kTop:
// it moves only when a probability would leave FP16's range, so the output is seldom rescaled (the idea is
// FlashAttention-4's).
//
// When it moves, the running max follows the largest score exactly, so that a probability that stands alone
// loses nothing. Most kernels sum the probabilities before they are rounded. `add` sums them as the tensor
// cores see them, so that they come to one. With kRounded_ that would show in lse, so both sums are kept.
template <DType kType, bool kRounded_ = false>
struct SoftmaxRow {
  static constexpr bool kRounded = kRounded_;
  static constexpr bool kUnderflows = kType == DType::kFloat16;
  static constexpr float kTop =
      kUnderflows ? 9 : 7;                    // log2 of the largest probability when the running max moves
  static constexpr float kLimit = 15;         // and of the largest that it may grow to
  static constexpr float kUnset = -0x1p126F;  // finite, so that a masked score gives 0 and not NaN
  // From here on, rounding a score would move its probability by more than FP16 has to spare.
  static constexpr float kHuge = 0x1p22F;

  float running_max = kUnset;
  float total = 0;        // by which the output is divided
  float exact_total = 0;  // with kRounded

  [[nodiscard]] __device__ bool outgrown_by(float score) const { return score - running_max > kLimit; }
  [[nodiscard]] __device__ bool is_huge() const {
    return fabsf(running_max) > kHuge && running_max != kUnset;
  }

  // Returns the factor that rescales the sums so far.
  __device__ float raise(ScoreSpread spread) {
    const float top = kUnderflows && spread.needs_full_range() ? kLimit : kTop;
    const float raised =
        fmaxf(running_max, __fadd_ru(kRounded ? ceilf(spread.max_logit) : spread.max_logit, -top));
    const float rescale = kRounded ? power_of_two(static_cast<int>(fmaxf(running_max - raised, -127)))
                                   : ptx::exp2(running_max - raised);
    running_max = raised;
    total *= rescale;
    if constexpr (kRounded) exact_total *= rescale;
    return rescale;
  }

  [[nodiscard]] __device__ float prob(float score, float factor = 1) const {
    return ptx::exp2(fmaf(score, factor, -running_max));
  }

  // In fp8_block, a probability includes the token's power of two, and `inverse` takes it out again. One that
  // is subnormal for that reason alone must still count.
  template <Format kFormat>
  __device__ void add(float prob, float rounded, float inverse) {
    if constexpr (kFormat == Format::kFP8Block) {
      total += (prob < 0x1p-14F ? prob : rounded) * inverse;
    } else {
      total += rounded;
    }
    if constexpr (kRounded) exact_total += prob;
  }

  // Adds the same row's probabilities of other keys. Returns the factors of this one's sums and of the
  // other's.
  __device__ float2 absorb(const SoftmaxRow& other) {
    const float raised = fmaxf(running_max, other.running_max);
    const float2 factors{ptx::exp2(running_max - raised), ptx::exp2(other.running_max - raised)};
    running_max = raised;
    total = fmaf(total, factors.x, other.total * factors.y);
    if constexpr (kRounded) exact_total = fmaf(exact_total, factors.x, other.exact_total * factors.y);
    return factors;
  }

  // An assignment under `if` becomes a load by index, which puts a whole array of rows in local memory.
  __device__ void take_if(bool chosen, SoftmaxRow other) {
    running_max = chosen ? other.running_max : running_max;
    total = chosen ? other.total : total;
    exact_total = chosen ? other.exact_total : exact_total;
  }

  template <class Sum>
  __device__ void reduce(Sum sum) {
    total = sum(total);
    if constexpr (kRounded) exact_total = sum(exact_total);
  }

  // After `reduce`, with Problem::sink. Returns the factor that rescales the output so far.
  __device__ float add_sink(float logit) {
    if (logit == -kInfinity) return 1;
    const float score = __fmul_rn(logit, kLog2E);
    const float raised = fmaxf(running_max, score);
    const float rescale = ptx::exp2(running_max - raised);
    running_max = raised;
    total = fmaf(total, rescale, prob(score));
    if constexpr (kRounded) exact_total = fmaf(exact_total, rescale, prob(score));
    return rescale;
  }

  [[nodiscard]] __device__ float normalizer() const { return total == 0 ? 0 : __fdividef(1, total); }
  [[nodiscard]] __device__ float lse() const {
    return (running_max + __log2f(kRounded ? exact_total : total)) * kLn2;
  }
};

// For kernels that have time for both sums, which only BF16's rounding makes worth it.
template <Format kFormat>
using RoundedSumRow = SoftmaxRow<operand_type(kFormat), kFormat == Format::kBF16>;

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

// Of one half of a thread's part of its first or second row, in wgmma's accumulators.
template <int kCount>
__device__ __forceinline__ float largest_of_half(const float (&values)[kCount], int row, int half) {
  const int first = half * kCount / 2 + 2 * row;
  float largest = fmaxf(values[first], values[first + 1]);
#pragma unroll
  for (int i = 4; i < kCount / 2; i += 4)
    largest = fmaxf(largest, fmaxf(values[first + i], values[first + i + 1]));
  return largest;
}

template <int kCount>
__device__ __forceinline__ float largest_of_row(const float (&values)[kCount], int row) {
  return fmaxf(largest_of_half(values, row, 0), largest_of_half(values, row, 1));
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

template <int kCount>
__device__ __forceinline__ float2 bounds_of_rows(const float (&values)[kCount]) {
  return {bound_of_row(values, 0), bound_of_row(values, 1)};
}

// Negative floats are ordered against their bits.
__device__ __forceinline__ void raise_atomically(float& to, float value) {
  if (signbit(value)) {
    atomicMin(reinterpret_cast<uint32_t*>(&to), __float_as_uint(value));
  } else {
    atomicMax(reinterpret_cast<int*>(&to), __float_as_int(value));
  }
}

// The rest is for two rows that each lie across four lanes, as wgmma leaves them, and whose scores are
// products times positive factors.

// A running max comes from a rounded score, and a probability from a fused one. Huge scores must be rounded
// first.
template <int kCount>
__device__ __forceinline__ void round_scores(float (&products)[kCount], float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) products[i] = __fmul_rn(products[i], factors[i / 2 % 2]);
  factors[0] = factors[1] = 1;
}

// Raises the running maxes to the tile's scores. Calls `on_underflow` in the whole warp if any row's spread
// exceeds FP16's range.
template <class Row, int kCount, class OnUnderflow>
__device__ __forceinline__ void raise_rows(float (&products)[kCount], float (&factors)[2], Row (&rows)[2],
                                           float (&rescales)[2], OnUnderflow on_underflow) {
  bool underflows = false;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const auto own = ScoreSpread::of(largest_of_half(products, i, 0), largest_of_half(products, i, 1));
    ScoreSpread spread{across_lanes<1, 4>(own.max_logit * factors[i], Larger{}), kInfinity};
    if constexpr (Row::kUnderflows)
      spread.background = -across_lanes<1, 4>(-own.background * factors[i], Larger{});
    rescales[i] = rows[i].raise(spread);
    underflows |= spread.exceeds_range();
  }
  if (Row::kUnderflows && __any_sync(~0U, underflows)) on_underflow();
  if (__any_sync(~0U, rows[0].is_huge() || rows[1].is_huge())) [[unlikely]]
    round_scores(products, factors);
}

// Whether any of the warp's rows needs that, or it is `forced`.
template <class Row, int kCount>
__device__ __forceinline__ bool must_raise(const float (&products)[kCount], float2 bounds,
                                           const float (&factors)[2], const Row (&rows)[2],
                                           bool forced = false) {
  // NOLINTBEGIN(clang-diagnostic-bitwise-instead-of-logical): short circuits would be branches
  const auto outgrown = [&](float first, float second, bool huge) {
    return __any_sync(~0U, forced | huge | rows[0].outgrown_by(first * factors[0]) |
                               rows[1].outgrown_by(second * factors[1]));
  };
  // Any bound outgrows a running max that is huge and negative.
  return outgrown(bounds.x, bounds.y, fmaxf(rows[0].running_max, rows[1].running_max) > Row::kHuge) &&
         outgrown(largest_of_row(products, 0), largest_of_row(products, 1),
                  rows[0].is_huge() | rows[1].is_huge());
  // NOLINTEND(clang-diagnostic-bitwise-instead-of-logical)
}

}  // namespace latens::common
