// Any of the kernels around a key transform, as a backend receives it.
#pragma once

#include <variant>

#include "problems/transform/attention.h"
#include "problems/transform/transfer.h"

namespace latens::transform {

using Kernel = std::variant<Append, Read, PrepareQueries, Finish>;

}  // namespace latens::transform
