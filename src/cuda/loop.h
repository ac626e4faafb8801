// What a GPU needs to repeat a step without waiting for the host. This header needs no CUDA.
#pragma once

#include <latens/tensor.h>

#include <array>
#include <functional>
#include <memory>

namespace latens::cuda {

// The device is current in every call but the destructor.
class Loop {
 public:
  Loop();
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop();

  // Two ints that kernels write and the host reads.
  [[nodiscard]] int* replies() const { return static_cast<int*>(replies_.get()); }

  // Captures what `step` queues the first time or if it has `changed`, and launches that graph every time.
  void repeat(const std::function<void(Stream)>& step, bool changed, Stream stream);

  // `wait` returns when all that was queued before the last `mark` of that reply has run.
  void mark(int reply, Stream stream);
  void wait(int reply) const;

 private:
  using Handle = std::unique_ptr<void, void (*)(void*)>;

  int device_ = 0;
  Handle replies_;
  std::array<Handle, 2> marks_;
  Handle graph_{nullptr, nullptr};
};

}  // namespace latens::cuda
