#include "cuda/sm90/attention/decode/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> narrow_mla_kernels() {
  return {
      narrow_kernel<Narrow<Format::kBF16, kLatent, 16, 1>>(),
      narrow_kernel<Narrow<Format::kBF16, kLatent, 32, 1>>(),
      narrow_kernel<Narrow<Format::kFP16, kLatent, 16, 1>>(),
      narrow_kernel<Narrow<Format::kFP16, kLatent, 32, 1>>(),
      narrow_kernel<Narrow<Format::kFP8, kLatent, 16, 2>>(),
      narrow_kernel<Narrow<Format::kFP8, kLatent, 32, 1>>(),
      narrow_kernel<Narrow<Format::kFP8Block, kLatent, 16, 2>>(32),  // 32 rows would not fit the registers
      narrow_kernel<Narrow<Format::kNVFP4, kLatent, 8, 3>>(),
      narrow_kernel<Narrow<Format::kNVFP4, kLatent, 16, 3>>(),
      narrow_kernel<Narrow<Format::kNVFP4, kLatent, 32, 2>>(),
  };
}

}  // namespace latens::sm90
