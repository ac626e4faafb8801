#include "ops/rowwise.h"

#include "cpu/rowwise.h"
#include "cuda/loop.h"
#include "cuda/portable/rowwise.h"

namespace latens {

void run(const Target& target, const rowwise::Kernel& kernel) {
  if (target.on_cpu()) {
    cpu::chosen_table<cpu::RowwiseBuild>().run(kernel);
  } else if constexpr (kHasCuda) {
    portable::run(kernel, target.stream());
  }
}

Loop::Loop([[maybe_unused]] const Target& target) {
  if constexpr (kHasCuda) {
    if (!target.on_cpu()) gpu_ = std::make_shared<cuda::Loop>();
  }
}

int* Loop::replies() { return gpu_ ? gpu_->replies() : replies_.data(); }

void Loop::repeat(const std::function<void(Stream)>& step, Stream stream) {
  if (!gpu_) {
    step(stream);
  } else if constexpr (kHasCuda) {
    gpu_->repeat(step, stream);
  }
}

void Loop::expect([[maybe_unused]] int step, [[maybe_unused]] Stream stream) {
  if constexpr (kHasCuda) {
    if (gpu_) gpu_->mark(step % 2, stream);
  }
}

int Loop::reply(int step) {
  if constexpr (kHasCuda) {
    if (gpu_) gpu_->wait(step % 2);
  }
  return replies()[step % 2];
}

}  // namespace latens
