// What the operations need of the CUDA runtime. This header needs no CUDA.
#pragma once

#include <latens/tensor.h>

#include <cstddef>
#include <string>
#include <vector>

namespace latens::cuda {

// 0 where there is no GPU or no usable driver.
int device_count();
// One line that names both versions if the driver is too old for this build, and else empty.
std::string driver_mismatch();
std::string device_name(int device);
// As in sm_90: ten times the major number, plus the minor.
int compute_capability(int device);
// Of the current device.
int sm_count();

// What a thread had before `enter_device`. A thread that has not used CUDA has no context, though the runtime
// says that its device is 0. Going back to that device, and not to no context, would make one there.
struct PreviousContext {
  void* handle = nullptr;
  bool replaced = false;
};

// Gives this thread a context on `device`, unless it has one.
PreviousContext enter_device(int device);
void leave_device(PreviousContext previous) noexcept;

bool is_capturing(Stream stream);
// A number that no other graph capture has, or 0 where the stream is not being captured.
uint64_t capture_id(Stream stream);

// Copies `rows` rows of `row_bytes`, which lie `stride` bytes apart, to packed host memory. Waits for
// `stream`.
void copy_to_host(void* to, const void* from, std::size_t rows, std::size_t row_bytes, std::size_t stride,
                  Stream stream);

// A stream and memory on the current device, for work that has nothing to do with the caller's. It disturbs
// no graph that is being captured.
class Sandbox {
 public:
  Sandbox();
  Sandbox(const Sandbox&) = delete;
  Sandbox& operator=(const Sandbox&) = delete;
  ~Sandbox();

  [[nodiscard]] Stream stream() const { return stream_; }
  // Every byte is 0xFF.
  void* allocate(std::size_t bytes);
  void upload(void* to, const void* from, std::size_t bytes);

 private:
  Stream stream_ = nullptr;
  int capture_mode_ = 0;  // the thread's, before
  std::vector<void*> allocations_;
};

}  // namespace latens::cuda
