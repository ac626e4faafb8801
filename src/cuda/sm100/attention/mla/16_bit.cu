#include "cuda/sm100/attention/mla/kernel.cuh"

namespace latens::sm100 {

std::vector<AttentionKernel> mla_16_bit_kernels() {
  using enum Format;
  return {mla_kernel<kBF16, 16>(), mla_kernel<kBF16, 64>(), mla_kernel<kFP16, 16>(), mla_kernel<kFP16, 64>()};
}

}  // namespace latens::sm100
