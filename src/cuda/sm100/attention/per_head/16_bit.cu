#include "cuda/sm100/attention/per_head/kernel.cuh"

namespace latens::sm100 {

std::vector<AttentionKernel> per_head_16_bit_kernels() {
  using enum Format;
  return {per_head_kernel<kBF16, 64>(),       per_head_kernel<kBF16, 128>(),
          per_head_kernel<kBF16, 192, 128>(), per_head_kernel<kBF16, 256>(),
          per_head_kernel<kFP16, 64>(),       per_head_kernel<kFP16, 128>(),
          per_head_kernel<kFP16, 192, 128>(), per_head_kernel<kFP16, 256>()};
}

}  // namespace latens::sm100
