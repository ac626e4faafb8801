// The parts of the Blackwell kernel table. Each is a file of its own, so that they build side by side.
#pragma once

#include <string>
#include <vector>

#include "problems/attention/kernel.h"

namespace latens::sm100 {

// Of planes a and b.
struct CacheKind {
  bool mla;
  Format format;
  int dims[2];

  [[nodiscard]] bool takes(const Problem& problem) const;
  [[nodiscard]] std::string kernel_name(int rows) const;
};

std::vector<AttentionKernel> mla_16_bit_kernels();
std::vector<AttentionKernel> mla_quantized_kernels();
std::vector<AttentionKernel> per_head_16_bit_kernels();
std::vector<AttentionKernel> per_head_quantized_kernels();

}  // namespace latens::sm100
