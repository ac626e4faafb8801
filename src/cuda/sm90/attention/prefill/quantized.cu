#include "cuda/sm90/attention/prefill/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> prefill_quantized_kernels() {
  return {
      prefill_kernel<Format::kFP8, 64>(),    prefill_kernel<Format::kFP8, 128>(),
      prefill_kernel<Format::kFP8, 192>(),   prefill_kernel<Format::kFP8, 256>(),
      prefill_kernel<Format::kNVFP4, 64>(),  prefill_kernel<Format::kNVFP4, 128>(),
      prefill_kernel<Format::kNVFP4, 192>(), prefill_kernel<Format::kNVFP4, 256>(),
  };
}

}  // namespace latens::sm90
