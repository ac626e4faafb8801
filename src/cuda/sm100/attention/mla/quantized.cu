#include "cuda/sm100/attention/mla/kernel.cuh"

namespace latens::sm100 {

std::vector<AttentionKernel> mla_quantized_kernels() {
  using enum Format;
  return {mla_kernel<kFP8, 16>(),      mla_kernel<kFP8, 64>(),   mla_kernel<kFP8Block, 16>(),
          mla_kernel<kFP8Block, 64>(), mla_kernel<kNVFP4, 16>(), mla_kernel<kNVFP4, 64>()};
}

}  // namespace latens::sm100
