// One checked merge, as every backend receives it, and its arithmetic.
#pragma once

#include <cmath>
#include <span>

#include "formats/run.h"

namespace latens {

// `out` is [tokens, heads, dim] in BF16, FP16 or float32, and `lse` is float32 [tokens, heads].
struct Result {
  Rows out;
  Rows lse;
};

struct Merge {
  std::span<const Result> parts;  // in host memory
  Result merged;                  // its `lse.data` may be null; either may be a part's own
  int64_t tokens = 0;
  int heads = 0;
  int dim = 0;
};

// One row of one part.
struct PartRow {
  const std::byte* out;
  DType dtype;
  float lse;
};

LATENS_HD PartRow part_row(const Result& part, int64_t token, int head) {
  const float lse = *reinterpret_cast<const float*>(part.lse.at(token, head));
  // FlashAttention-2 and FlashMLA mark an empty row with +inf.
  return {part.out.at(token, head), part.out.dtype, lse == kInfinity ? -kInfinity : lse};
}

// Merges one row of `count` parts, in order. `part(i)` gives a PartRow.
template <class Parts>
class RowMerge {
 public:
  LATENS_HD RowMerge(int count, Parts part) : count_(count), part_(part) {
    for (int i = 0; i < count; ++i) max_logit_ = at_least(part(i).lse, max_logit_);
    for (int i = 0; i < count; ++i) {
      if (part(i).lse != -kInfinity) sum_ += expf(part(i).lse - max_logit_);
    }
  }

  [[nodiscard]] LATENS_HD float lse() const { return sum_ == 0.0F ? -kInfinity : max_logit_ + logf(sum_); }

  [[nodiscard]] LATENS_HD Run run(int first, int dim) const {
    Run merged{};
    for (int i = 0; i < count_; ++i) {
      const PartRow row = part_(i);
      if (row.lse == -kInfinity) continue;  // its output may hold anything
      const float coefficient = row.lse == max_logit_ ? 1.0F : expf(row.lse - max_logit_);
      const Run values = load_run(row.out, row.dtype, first, dim);
      for (int j = 0; j < kRun; ++j) merged.at[j] += coefficient * values.at[j];
    }
    return sum_ == 0.0F ? merged : merged * (1.0F / sum_);
  }

 private:
  int count_;
  Parts part_;
  float max_logit_ = -kInfinity;
  float sum_ = 0.0F;
};

}  // namespace latens
