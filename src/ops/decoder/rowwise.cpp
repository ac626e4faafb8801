#include "ops/decoder/rowwise.h"

#include "cpu/rowwise.h"
#include "cuda/portable/decoder/rowwise.h"

namespace latens {

void run(const Target& target, const rowwise::Kernel& kernel) {
  if (target.on_cpu()) {
    cpu::chosen_table<cpu::RowwiseBuild>().run(kernel);
  } else if constexpr (kHasCuda) {
    portable::run(kernel, target.stream());
  }
}

}  // namespace latens
