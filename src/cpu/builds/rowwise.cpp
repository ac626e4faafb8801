#include "cpu/rowwise.h"

namespace latens::cpu::LATENS_ISA {
namespace {

// It is this build's own type, so no function that takes it is shared with another build.
struct Alone {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void sync() {}
  static void await() {}

  template <class T, class Combine>
  static T reduce(T value, Combine /*combine*/) {
    return value;
  }

  template <class Load, class Store>
  static void rotate(int dim, Load load, Store store) {
    hadamard::rotate(dim, load, store);
  }
};

template <class Kernel>
void run_jobs(const Kernel& kernel) {
  // With fewer, waking threads costs more than it saves.
  constexpr int kParallelJobs = std::is_same_v<Kernel, rowwise::SampleRows> ? 2 : 128;
  const int jobs = kernel.jobs();
#pragma omp parallel for schedule(static) if (jobs >= kParallelJobs)
  for (int job = 0; job < jobs; ++job) kernel(Alone{}, job);
}

void run_rowwise(const rowwise::Kernel& kernel) {
  std::visit([](const auto& chosen) { run_jobs(chosen); }, kernel);
}

}  // namespace
}  // namespace latens::cpu::LATENS_ISA

template <>
const latens::cpu::RowwiseBuild&
latens::cpu::table_of<latens::cpu::RowwiseBuild, latens::cpu::LATENS_ISA::kIsa>() {
  static constexpr RowwiseBuild kBuild{LATENS_ISA::run_rowwise};
  return kBuild;
}
