// The backends of this build, and their kernels. Code for a GPU stands under `if constexpr (kHasCuda)`.
#pragma once

#include <optional>
#include <span>

#include "problems/attention/kernel.h"
#include "problems/gemm/gemm.h"
#include "problems/indexer/scoring.h"

namespace latens {

#ifdef LATENS_HAS_CUDA
inline constexpr bool kHasCuda = true;
#else
inline constexpr bool kHasCuda = false;
#endif

#ifdef LATENS_HAS_SM90
inline constexpr bool kHasSm90 = true;
#else
inline constexpr bool kHasSm90 = false;
#endif

#ifdef LATENS_HAS_SM100
inline constexpr bool kHasSm100 = true;
#else
inline constexpr bool kHasSm100 = false;
#endif

// The backend that `auto` prefers on a GPU, or none if this build cannot run there.
std::optional<Backend> preferred_backend(int capability);

// The GEMM's tables join several backends' kernels, and are in ops/gemm/kernels.h.
std::span<const AttentionKernel> attention_kernels_of(Backend backend);
std::span<const ScoringKernel> scoring_kernels_of(Backend backend);

// Why a backend that is tuned for one architecture leaves the work to portable, or null.
const char* refusal_of(Backend backend, const Problem& problem);
const char* refusal_of(Backend backend, const Scoring& scoring);
const char* refusal_of(Backend backend, const Gemm& gemm);

}  // namespace latens
