#include "cuda/sm90/attention/prefill/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> prefill_fp8_kernels() {
  return {prefill_kernel<Format::kFP8, PerHead<64>, true>(),
          prefill_kernel<Format::kFP8, PerHead<128>, true>(),
          prefill_kernel<Format::kFP8, PerHead<192, 128>, true>(),
          prefill_kernel<Format::kFP8, PerHead<256>, true>(),
          prefill_kernel<Format::kNVFP4, PerHead<64>, true>(),
          prefill_kernel<Format::kNVFP4, PerHead<128>, true>(),
          prefill_kernel<Format::kNVFP4, PerHead<256>, true>()};
}

}  // namespace latens::sm90
