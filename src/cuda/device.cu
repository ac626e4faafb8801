#include <algorithm>

#include "cuda/device.h"
#include "cuda/runtime.h"

namespace latens::cuda {

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

std::string device_name(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
  return properties.name;
}

int compute_capability(int device) {
  int major = 0;
  int minor = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "cudaDeviceGetAttribute");
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device), "cudaDeviceGetAttribute");
  return 10 * major + minor;
}

int exchange_device(int device) {
  int previous = 0;
  check(cudaGetDevice(&previous), "cudaGetDevice");
  if (previous != device) check(cudaSetDevice(device), "cudaSetDevice");
  return previous;
}

void restore_device(int device) noexcept { cudaSetDevice(device); }

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

void copy_to_host(void* to, const void* from, std::size_t rows, std::size_t row_bytes, std::size_t stride,
                  Stream stream) {
  auto* const queue = static_cast<cudaStream_t>(stream);
  // A pitched copy refuses rows that overlap, as those of a broadcast page table do.
  const std::size_t rows_at_once = stride >= row_bytes ? rows : 1;
  for (std::size_t row = 0; row < rows; row += rows_at_once) {
    check(cudaMemcpy2DAsync(static_cast<char*>(to) + row * row_bytes, row_bytes,
                            static_cast<const char*>(from) + row * stride, std::max(stride, row_bytes),
                            row_bytes, rows_at_once, cudaMemcpyDeviceToHost, queue),
          "cudaMemcpy2DAsync");
  }
  check(cudaStreamSynchronize(queue), "cudaStreamSynchronize");
}

}  // namespace latens::cuda
