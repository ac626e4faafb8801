#include <algorithm>

#include "core/names.h"
#include "cuda/common/attention/tma_eligibility.h"
#include "cuda/sm100/attention/attention.h"
#include "cuda/sm100/attention/table.h"

namespace latens::sm100 {

bool CacheKind::takes(const Problem& problem) const {
  const CacheView& cache = problem.cache;
  return cache.mla == mla && cache.format() == format && cache.a.dim == dims[0] && cache.b.dim == dims[1] &&
         common::why_not_fetched(cache) == nullptr;
}

std::string CacheKind::kernel_name(int rows) const {
  std::string name = mla ? "sm100_mla_" : "sm100_d" + std::to_string(dims[0]) + "_";
  return name.append(kNames<Format>[static_cast<size_t>(format)]).append("_rows" + std::to_string(rows));
}

std::span<const AttentionKernel> attention_kernels() {
  static const auto table = [] {
    std::vector<AttentionKernel> rows;
    for (const auto& part : {mla_16_bit_kernels(), mla_quantized_kernels(), per_head_16_bit_kernels(),
                             per_head_quantized_kernels()}) {
      rows.insert(rows.end(), part.begin(), part.end());
    }
    return rows;
  }();
  return table;
}

const char* why_not(const Problem& problem) {
  if (std::ranges::any_of(attention_kernels(), [&](const auto& kernel) { return kernel.supports(problem); }))
    return nullptr;
  const char* reason = problem.cache.a.dim % 64 == 0 && problem.cache.b.dim % 64 == 0
                           ? common::why_not_fetched(problem.cache)
                           : nullptr;
  return reason != nullptr ? reason
                           : "it takes MLA at 512 and 64, and keys and values that both have 64, 128 or 256 "
                             "channels, or 192 and 128";
}

}  // namespace latens::sm100
