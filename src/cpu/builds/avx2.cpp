#define LATENS_ISA avx2
#include "cpu/kernels.h"

namespace latens::cpu::avx2 {

constinit const Build kBuild = make_build("avx2", "cpu_avx2");

}  // namespace latens::cpu::avx2
