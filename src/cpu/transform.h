// What each build of the kernels around a key transform offers.
#pragma once

#include "cpu/isa.h"
#include "problems/transform/kernels.h"

namespace latens::cpu {

struct TransformBuild {
  void (*run)(const transform::Kernel&);
};

}  // namespace latens::cpu
