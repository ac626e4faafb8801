// E4M3 queries as FP16, which holds them exactly, for the kernels that have no 8-bit products.
#pragma once

#include "formats/run.h"

namespace latens {

LATENS_HD constexpr DType widened(DType dtype) { return dtype == DType::kE4M3 ? DType::kFloat16 : dtype; }

// Of [tokens, heads, dim]. A job is one run.
struct Widening {
  Rows from;
  Rows to;
  int tokens = 0;
  int heads = 0;
  int dim = 0;

  [[nodiscard]] LATENS_HD int64_t jobs() const { return int64_t{tokens} * heads * ceil_div(dim, +kRun); }

  LATENS_HD void operator()(int64_t job) const {
    const auto row = static_cast<int>(job / ceil_div(dim, +kRun));
    const auto first = static_cast<int>(job % ceil_div(dim, +kRun) * kRun);
    const int count = run_length(first, dim);
    store_run<FP16>(load_run<E4M3>(from.at(row / heads, row % heads), first, count),
                    to.at(row / heads, row % heads), first, count);
  }
};

}  // namespace latens
