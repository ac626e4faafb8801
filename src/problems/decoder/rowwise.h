// Any of the decoder's small kernels, as a backend receives it.
#pragma once

#include <variant>

#include "problems/decoder/batched.h"
#include "problems/decoder/exact.h"

namespace latens::rowwise {

// Each says how many jobs it has, and its width: how many threads it can keep busy.
using Kernel = std::variant<Embed, Normalize, Rotate, AttendExact, KeepExact, Sample, AddAndNormalize,
                            RopeAppend, SampleRows, CopyPages>;

}  // namespace latens::rowwise
