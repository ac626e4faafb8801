// Each source in builds/ is compiled once for each instruction set, with LATENS_ISA naming its namespace, and
// offers a table of functions.
#pragma once

#include <cstdint>

namespace latens::cpu {

enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };

namespace baseline {
inline constexpr Isa kIsa = Isa::kBaseline;
}
namespace avx2 {
inline constexpr Isa kIsa = Isa::kAvx2;
}
namespace avx512 {
inline constexpr Isa kIsa = Isa::kAvx512;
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
  if (isa == Isa::kAvx512) return table_of<Table, Isa::kAvx512>();
  if (isa == Isa::kAvx2) return table_of<Table, Isa::kAvx2>();
#endif
  return table_of<Table, Isa::kBaseline>();
}

}  // namespace latens::cpu
