#include "cuda/sm90/attention/decode/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> per_head_quantized_kernels() {
  return {
      narrow_kernel<Narrow<Format::kFP8, 64, 8, 4>>(),    narrow_kernel<Narrow<Format::kFP8, 64, 32, 3>>(),
      narrow_kernel<Narrow<Format::kFP8, 128, 8, 4>>(),   narrow_kernel<Narrow<Format::kFP8, 128, 32, 3>>(),
      narrow_kernel<Narrow<Format::kFP8, 256, 8, 3>>(),   narrow_kernel<Narrow<Format::kFP8, 256, 32, 2>>(),
      narrow_kernel<Narrow<Format::kNVFP4, 64, 8, 4>>(),  narrow_kernel<Narrow<Format::kNVFP4, 64, 32, 3>>(),
      narrow_kernel<Narrow<Format::kNVFP4, 128, 8, 4>>(), narrow_kernel<Narrow<Format::kNVFP4, 128, 32, 3>>(),
      narrow_kernel<Narrow<Format::kNVFP4, 256, 8, 4>>(), narrow_kernel<Narrow<Format::kNVFP4, 256, 32, 2>>(),
  };
}

}  // namespace latens::sm90
