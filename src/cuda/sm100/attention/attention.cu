#include "cuda/sm100/attention/attention.h"
#include "cuda/sm100/attention/table.h"

namespace latens::sm100 {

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
  const bool taken = choose_kernel(attention_kernels(), 1, problem) != nullptr;
  return taken ? nullptr : common::why_not_tuned(problem.cache);
}

}  // namespace latens::sm100
