// The sm100 kernels have not run on Blackwell. So before `auto` first takes a family of them on a device, a
// first-use check runs the family on a small problem, and compares the result with portable's.
#pragma once

#include "problems/gemm/gemm.h"
#include "problems/indexer/scoring.h"

namespace latens {

// The device is current. The first call for a family waits for its check, and warns if it fails; while
// `stream` is being captured, or memory is short, it gives false and leaves the check to a later call.
bool passes_first_use_check(const Problem& problem, Device device, Stream stream);
bool passes_first_use_check(const Scoring& scoring, Device device, Stream stream);
bool passes_first_use_check(const Gemm& gemm, Device device, Stream stream);

}  // namespace latens
