// How a kernel is chosen, for attention, GEMM and the indexer alike. A backend has a table for each, whose
// rows have a `name`, their `tile_rows`, and a `supports` that takes the checked call.
#pragma once

#include <limits>
#include <span>

namespace latens {

// As `tile_rows`, of a kernel that no later row is to replace as the rows grow.
inline constexpr int kAnyRows = std::numeric_limits<int>::max();

// Of the kernels that support the call, the first whose `tile_rows` hold its `rows`, or else the first with
// the most. Null if none supports it.
template <class Kernel, class... Call>
const Kernel* choose_kernel(std::span<const Kernel> table, int rows, const Call&... call) {
  const Kernel* chosen = nullptr;
  for (const Kernel& kernel : table) {
    if ((chosen != nullptr && kernel.tile_rows <= chosen->tile_rows) || !kernel.supports(call...)) continue;
    chosen = &kernel;
    if (kernel.tile_rows >= rows) break;
  }
  return chosen;
}

}  // namespace latens
