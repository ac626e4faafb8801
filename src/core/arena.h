// Lays arrays out in a workspace. Without a base it only measures, so one function does both.
#pragma once

#include "core/common.h"

namespace latens {

class Arena {
 public:
  explicit Arena(void* base) : base_(static_cast<std::byte*>(base)) {}

  template <class T>
  T* take(int64_t count) {
    constexpr std::size_t kCacheLine = 128;
    T* array = base_ != nullptr ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kCacheLine);
    return array;
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* base_;
  std::size_t used_ = 0;
};

}  // namespace latens
