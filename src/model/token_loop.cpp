#include "model/token_loop.h"

namespace latens::model {

TokenLoop::TokenLoop([[maybe_unused]] const Target& target) {
  if constexpr (kHasCuda) {
    if (!target.on_cpu()) gpu_ = std::make_shared<cuda::Loop>();
  }
}

int* TokenLoop::replies() { return gpu_ ? gpu_->replies() : replies_.data(); }

void TokenLoop::repeat(const std::function<void(Stream)>& step, [[maybe_unused]] bool changed,
                       Stream stream) {
  if (!gpu_) {
    step(stream);
  } else if constexpr (kHasCuda) {
    gpu_->repeat(step, changed, stream);
  }
}

void TokenLoop::expect([[maybe_unused]] int step, [[maybe_unused]] Stream stream) {
  if constexpr (kHasCuda) {
    if (gpu_) gpu_->mark(step % 2, stream);
  }
}

int TokenLoop::reply(int step) {
  if constexpr (kHasCuda) {
    if (gpu_) gpu_->wait(step % 2);
  }
  return replies()[step % 2];
}

}  // namespace latens::model
