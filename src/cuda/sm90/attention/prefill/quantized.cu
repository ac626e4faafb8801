#include "cuda/sm90/attention/prefill/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> tall_quantized_kernels() {
  return {
      tall_kernel<Format::kFP8, 64>(),    tall_kernel<Format::kFP8, 128>(),
      tall_kernel<Format::kFP8, 192>(),   tall_kernel<Format::kFP8, 256>(),
      tall_kernel<Format::kNVFP4, 64>(),  tall_kernel<Format::kNVFP4, 128>(),
      tall_kernel<Format::kNVFP4, 192>(), tall_kernel<Format::kNVFP4, 256>(),
  };
}

}  // namespace latens::sm90
