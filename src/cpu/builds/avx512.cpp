#define LATENS_ISA avx512
#include "cpu/kernels.h"

namespace latens::cpu::avx512 {

constinit const Build kBuild = make_build("avx512", "cpu_avx512");

}  // namespace latens::cpu::avx512
