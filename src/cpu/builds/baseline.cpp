#define LATENS_ISA baseline
#include "cpu/kernels.h"

namespace latens::cpu::baseline {

constinit const Build kBuild = make_build("baseline", "cpu_baseline");

}  // namespace latens::cpu::baseline
