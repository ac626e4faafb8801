#include "cpu/isa.h"

#include <latens/error.h>

#include <cstdlib>
#include <string>
#include <string_view>

namespace latens::cpu {

Isa chosen_isa() {
  const char* setting = std::getenv("LATENS_CPU_ISA");
  const std::string_view cap = setting != nullptr && *setting != '\0' ? setting : "avx512";
  if (cap != "baseline" && cap != "avx2" && cap != "avx512") {
    throw Error(Error::Kind::kValue,
                "LATENS_CPU_ISA: expected baseline, avx2 or avx512, got " + std::string(cap));
  }
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bf16");
  if (has_avx512 && cap == "avx512") return Isa::kAvx512;
  if (has_avx2 && cap != "baseline") return Isa::kAvx2;
#endif
  return Isa::kBaseline;
}

}  // namespace latens::cpu
