#include "cuda/sm100/attention/per_head/kernel.cuh"

namespace latens::sm100 {

std::vector<AttentionKernel> per_head_quantized_kernels() {
  using enum Format;
  return {per_head_kernel<kFP8, 64>(),         per_head_kernel<kFP8, 128>(),
          per_head_kernel<kFP8, 192, 128>(),   per_head_kernel<kFP8, 256>(),
          per_head_kernel<kNVFP4, 64>(),       per_head_kernel<kNVFP4, 128>(),
          per_head_kernel<kNVFP4, 192, 128>(), per_head_kernel<kNVFP4, 256>()};
}

}  // namespace latens::sm100
