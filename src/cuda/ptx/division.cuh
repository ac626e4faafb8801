// Float division, rounded to nearest as `/` is, without the range check and branch of each `/`.
#pragma once

#include "core/common.h"

namespace latens::ptx {

// For divisors from 2^-40 to 2^40, and dividends under 2^60. The quotient of one under 2^-100 may be inexact,
// but has its sign.
class FloatDivisor {
 public:
  __device__ explicit FloatDivisor(float value) : value_(value) {
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(value));
    inverse_ = fmaf(estimate, fmaf(-value, estimate, 1.0F), estimate);
  }

  [[nodiscard]] __device__ float inverse() const { return inverse_; }

  // Markstein's correction. The remainder is negated so that -0 stays -0.
  [[nodiscard]] __device__ float divide(float dividend) const {
    const float estimate = __fmul_rn(dividend, inverse_);
    return fmaf(-fmaf(value_, estimate, -dividend), inverse_, estimate);
  }

 private:
  float value_;
  float inverse_;
};

}  // namespace latens::ptx
