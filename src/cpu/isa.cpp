#include "cpu/isa.h"

#include <latens/error.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>

namespace latens::cpu {
namespace {

Isa best_isa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    const bool has_dots = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
    return has_dots ? Isa::kAvx512Bf16 : Isa::kAvx512;
  }
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::kAvx2;
#endif
  return Isa::kBaseline;
}

}  // namespace

Isa chosen_isa() {
  const char* setting = std::getenv("LATENS_CPU_ISA");
  if (setting == nullptr || *setting == '\0') return best_isa();
  const auto* cap = std::ranges::find(kIsaNames, std::string_view(setting));
  if (cap == kIsaNames.end()) {
    throw Error(Error::Kind::kValue, "LATENS_CPU_ISA: expected baseline, avx2, avx512 or avx512_bf16, got " +
                                         std::string(setting));
  }
  return std::min(best_isa(), static_cast<Isa>(cap - kIsaNames.begin()));
}

}  // namespace latens::cpu
