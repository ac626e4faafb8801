// src/cuda/device.cu and loop.cu, for one emulated Hopper whose memory is the host's.
#include "cuda/device.h"

#include "cuda/loop.h"

namespace latens::cuda {

int device_count() { return 1; }
std::string driver_mismatch() { return {}; }
std::string device_name(int /*device*/) { return "emulated Hopper"; }
int compute_capability(int /*device*/) { return 90; }
int sm_count() { return 6; }  // few, so that short requests give each several items and tiles
PreviousContext enter_device(int /*device*/) { return {}; }
void leave_device(PreviousContext /*previous*/) noexcept {}
bool is_capturing(Stream /*stream*/) { return false; }
uint64_t capture_id(Stream /*stream*/) { return 0; }

void copy_to_host(void* to, const void* from, std::size_t rows, std::size_t row_bytes, std::size_t stride,
                  Stream /*stream*/) {
  for (std::size_t row = 0; row < rows; ++row)
    std::memcpy(static_cast<char*>(to) + row * row_bytes, static_cast<const char*>(from) + row * stride,
                row_bytes);
}

// Each kernel has ended when its launch returns.
Loop::Loop()
    : replies_(std::calloc(2, sizeof(int)), std::free), marks_{{{nullptr, nullptr}, {nullptr, nullptr}}} {}
Loop::~Loop() { static_cast<void>(device_); }  // which only the real one needs

// NOLINTBEGIN(readability-convert-member-functions-to-static): the real ones need their members
void Loop::repeat(const std::function<void(Stream)>& step, bool /*changed*/, Stream stream) { step(stream); }
void Loop::mark(int /*reply*/, Stream /*stream*/) {}
void Loop::wait(int /*reply*/) const {}
// NOLINTEND(readability-convert-member-functions-to-static)

}  // namespace latens::cuda
