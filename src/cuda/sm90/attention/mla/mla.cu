#include "cuda/sm90/attention/mla/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> mla_kernels() {
  using enum Format;
  using common::DeepSeekMla;
  return {
      mla_kernel<kBF16, DeepSeekMla>(),  mla_kernel<kFP16, DeepSeekMla>(),
      mla_kernel<kFP8, DeepSeekMla>(),   mla_kernel<kFP8Block, DeepSeekMla>(),
      mla_kernel<kNVFP4, DeepSeekMla>(),
  };
}

}  // namespace latens::sm90
