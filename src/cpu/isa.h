// Each source in builds/ is compiled once for each instruction set, with LATENS_ISA naming its namespace, and
// offers a table of functions.
#pragma once

#include <array>
#include <cstdint>

namespace latens::cpu {

// Each includes those before it.
enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512, kAvx512Bf16 };
inline constexpr std::array kIsaNames{"baseline", "avx2", "avx512", "avx512_bf16"};

namespace baseline {
inline constexpr Isa kIsa = Isa::kBaseline;
}
namespace avx2 {
inline constexpr Isa kIsa = Isa::kAvx2;
}
namespace avx512 {
inline constexpr Isa kIsa = Isa::kAvx512;
}
namespace avx512_bf16 {
inline constexpr Isa kIsa = Isa::kAvx512Bf16;
}

// The best that the processor has and LATENS_CPU_ISA allows.
Isa chosen_isa();

// Specialized by each build.
template <class Table, Isa kIsa>
const Table& table_of();

template <class Table>
const Table& chosen_table() {
  [[maybe_unused]] const Isa isa = chosen_isa();
#ifdef __x86_64__
  if (isa == Isa::kAvx512Bf16) return table_of<Table, Isa::kAvx512Bf16>();
  if (isa == Isa::kAvx512) return table_of<Table, Isa::kAvx512>();
  if (isa == Isa::kAvx2) return table_of<Table, Isa::kAvx2>();
#endif
  return table_of<Table, Isa::kBaseline>();
}

}  // namespace latens::cpu
