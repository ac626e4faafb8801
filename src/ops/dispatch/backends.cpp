#include "ops/dispatch/backends.h"

#include <algorithm>

#include "cpu/cpu.h"
#include "cpu/selection.h"
#include "cuda/device.h"
#include "cuda/portable/indexer/selection.h"
#include "cuda/portable/portable.h"
#include "cuda/sm100/attention/attention.h"
#include "cuda/sm90/attention/attention.h"
#include "cuda/sm90/indexer/scoring.h"
#include "ops/dispatch/info.h"

namespace latens {

std::optional<Backend> preferred_backend(int capability) {
  if (kHasSm90 && capability == 90) return Backend::kSm90;
  if (kHasSm100 && capability == 100) return Backend::kSm100;
  const std::span<const int> built = built_architectures();
  const auto runs = [&](int architecture) {
    const bool as_ptx = architecture == built.back() && architecture >= 90;
    return architecture <= capability && (as_ptx || architecture / 10 == capability / 10);
  };
  if (std::ranges::any_of(built, runs)) return Backend::kPortable;
  return std::nullopt;
}

std::span<const AttentionKernel> attention_kernels_of([[maybe_unused]] Backend backend) {
  if constexpr (kHasSm90) {
    if (backend == Backend::kSm90) return sm90::attention_kernels();
  }
  if constexpr (kHasSm100) {
    if (backend == Backend::kSm100) return sm100::attention_kernels();
  }
  if constexpr (kHasCuda) {
    if (backend == Backend::kPortable) return portable::attention_kernels();
  }
  return cpu::attention_kernels();
}

const char* refusal_of(Backend backend, const Problem& problem) {
  const bool caps_centred =
      problem.offset_terms > 0 || (problem.softcap > 0 && problem.transform.mean != nullptr);
  if ((backend == Backend::kSm90 || backend == Backend::kSm100) && caps_centred)
    return "a softcap needs backend portable, or a transform without a mean";
  if constexpr (kHasSm90) {
    if (backend == Backend::kSm90) return sm90::why_not(problem);
  }
  if constexpr (kHasSm100) {
    if (backend == Backend::kSm100) return sm100::why_not(problem);
  }
  return nullptr;
}

const char* refusal_of(Backend backend, const Scoring& scoring) {
  if (backend != Backend::kSm90 && backend != Backend::kSm100) return nullptr;
  // Up to this many rows a request, `portable` keeps up with memory, or with the others' dequantization of
  // keys.
  const int64_t few = is_quantized(scoring.cache.format()) ? 192 : 64;
  if (int64_t{scoring.tokens} * scoring.group <= few * scoring.requests) return "it has few rows";
  return scoring_kernels_of(backend).back().why_not(scoring);
}

const char* refusal_of(Backend /*backend*/, const Gemm& /*gemm*/) { return nullptr; }

std::span<const ScoringKernel> scoring_kernels_of([[maybe_unused]] Backend backend) {
  if constexpr (kHasSm90) {
    if (backend == Backend::kSm90) return sm90::scoring_kernels();
  }
  if constexpr (kHasSm100) {
    if (backend == Backend::kSm100) return sm100::scoring_kernels();
  }
  if constexpr (kHasCuda) {
    if (backend == Backend::kPortable) return portable::scoring_kernels();
  }
  return cpu::scoring_kernels();
}

std::string driver_mismatch() {
  if constexpr (kHasCuda) return cuda::device_count() == 0 ? cuda::driver_mismatch() : "";
  return {};
}

std::vector<Gpu> gpus() {
  std::vector<Gpu> found;
  if constexpr (kHasCuda) {
    for (int index = 0; index < cuda::device_count(); ++index) {
      const int capability = cuda::compute_capability(index);
      found.push_back({cuda::device_name(index), capability, preferred_backend(capability)});
    }
  }
  return found;
}

}  // namespace latens
