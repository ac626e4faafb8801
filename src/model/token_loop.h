// A step that runs again and again, and hands the host an int each time. On a GPU it is one graph launch.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "cuda/loop.h"
#include "ops/dispatch/target.h"

namespace latens::model {

class TokenLoop {
 public:
  explicit TokenLoop(const Target& target);

  // Even and odd steps have a reply each, so the device can be one step ahead of the host.
  [[nodiscard]] int* replies();
  [[nodiscard]] int lead() const { return gpu_ ? 1 : 0; }

  // `step` must queue the same work as last time unless it has `changed`, on the stream that it is given.
  void repeat(const std::function<void(Stream)>& step, bool changed, Stream stream);
  // Says that the work which writes `step`'s reply is queued.
  void expect(int step, Stream stream);
  [[nodiscard]] int reply(int step);

 private:
  std::shared_ptr<cuda::Loop> gpu_;  // unlike a unique_ptr, it needs no destructor in a build without CUDA
  std::array<int, 2> replies_{};
};

}  // namespace latens::model
