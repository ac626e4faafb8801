#include "cuda/sm90/attention/prefill/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> prefill_fp8_query_kernels() {
  return {prefill_kernel<Format::kFP8, 64, true>(), prefill_kernel<Format::kFP8, 128, true>(),
          prefill_kernel<Format::kFP8, 192, true>(), prefill_kernel<Format::kFP8, 256, true>()};
}

}  // namespace latens::sm90
