#include "cuda/sm90/attention/mla/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> mla_no_rope_kernels() {
  using enum Format;
  return {
      mla_kernel<kBF16, Mla<512, 0>>(), mla_kernel<kFP8, Mla<512, 0>>(), mla_kernel<kNVFP4, Mla<512, 0>>(),
      mla_kernel<kNVFP4, Entry<>>(),    mla_kernel<kMXFP8, Entry<>>(),   mla_kernel<kMXFP8, Entry<64>>(),
  };
}

}  // namespace latens::sm90
