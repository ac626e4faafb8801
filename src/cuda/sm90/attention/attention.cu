#include <algorithm>
#include <vector>

#include "cuda/sm90/attention/attention.h"
#include "cuda/sm90/attention/table.h"

namespace latens::sm90 {

std::span<const AttentionKernel> attention_kernels() {
  static const std::vector<AttentionKernel> kernels = [] {
    std::vector<AttentionKernel> all;
    for (const auto part :
         {fp8_decode_mla_kernels, fp8_decode_per_head_kernels, fp8_decode_other_kernels, decode_mla_kernels,
          decode_other_latent_kernels, decode_other_head_kernels, mla_kernels, mla_no_rope_kernels,
          per_head_16_bit_kernels, per_head_quantized_kernels, prefill_16_bit_kernels, prefill_fp8_kernels,
          prefill_quantized_kernels}) {
      std::ranges::copy(part(), std::back_inserter(all));
    }
    return all;
  }();
  return kernels;
}

const char* why_not(const Problem& problem) {
  const bool taken = choose_kernel(attention_kernels(), 1, problem) != nullptr;
  return taken ? nullptr : common::why_not_tuned(problem.cache);
}

}  // namespace latens::sm90
