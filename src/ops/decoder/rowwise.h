// Runs the decoder's small kernels. The caller has checked the arguments.
#pragma once

#include "ops/dispatch/target.h"
#include "problems/decoder/rowwise.h"

namespace latens {

void run(const Target& target, const rowwise::Kernel& kernel);

}  // namespace latens
