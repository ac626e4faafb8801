// What each build of the decoder's small kernels offers.
#pragma once

#include "cpu/isa.h"
#include "problems/decoder/rowwise.h"

namespace latens::cpu {

struct RowwiseBuild {
  void (*run)(const rowwise::Kernel&);
};

}  // namespace latens::cpu
