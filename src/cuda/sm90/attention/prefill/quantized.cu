#include "cuda/sm90/attention/prefill/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> prefill_quantized_kernels() {
  return {
      prefill_kernel<Format::kFP8, PerHead<64>>(),         prefill_kernel<Format::kFP8, PerHead<128>>(),
      prefill_kernel<Format::kFP8, PerHead<192, 128>>(),   prefill_kernel<Format::kFP8, PerHead<256>>(),
      prefill_kernel<Format::kNVFP4, PerHead<64>>(),       prefill_kernel<Format::kNVFP4, PerHead<128>>(),
      prefill_kernel<Format::kNVFP4, PerHead<192, 128>>(), prefill_kernel<Format::kNVFP4, PerHead<256>>(),
      prefill_kernel<Format::kFP8, PerHead<192>>(),        prefill_kernel<Format::kNVFP4, PerHead<192>>(),
  };
}

}  // namespace latens::sm90
