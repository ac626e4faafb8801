#include "cpu/transform.h"

namespace latens::cpu::LATENS_ISA {
namespace {

template <class Kernel>
void run_row(const Kernel& kernel, const transform::Grid& grid, int64_t token, int head) {
  decltype(kernel.column(
      {})) columns[hadamard::kMostRuns];  // of a block's runs, from their loads to their stores
  for (const bool second : {false, true}) {
    const auto column = [&](int first) -> auto& { return columns[first / kRun % hadamard::kMostRuns]; };
    const auto load = [&](int first) {
      column(first) = kernel.column({token, head, second, first});
      return kernel.load({token, head, second, first}, column(first));
    };
    const auto store = [&](int first, const Run& run) {
      kernel.store({token, head, second, first}, column(first), run);
    };
    const int dim = grid.dims[second];
    if (grid.rotates[second]) {
      hadamard::rotate(dim, load, store);
    } else {
      for (int first = 0; first < dim; first += kRun) store(first, load(first));
    }
  }
}

template <class Kernel>
void run_rows(const Kernel& kernel) {
  constexpr int64_t kParallelValues = 1 << 13;  // with fewer, waking threads costs more than it saves
  const transform::Grid grid = kernel.grid();
  const int64_t rows = grid.tokens * grid.heads;
#pragma omp parallel for schedule(static) if (rows * (grid.dims[0] + grid.dims[1]) >= kParallelValues)
  for (int64_t row = 0; row < rows; ++row)
    run_row(kernel, grid, row / grid.heads, static_cast<int>(row % grid.heads));
}

void run_transform(const transform::Kernel& kernel) {
  std::visit([](const auto& chosen) { run_rows(chosen); }, kernel);
}

}  // namespace
}  // namespace latens::cpu::LATENS_ISA

template <>
const latens::cpu::TransformBuild&
latens::cpu::table_of<latens::cpu::TransformBuild, latens::cpu::LATENS_ISA::kIsa>() {
  static constexpr TransformBuild kBuild{LATENS_ISA::run_transform};
  return kBuild;
}
