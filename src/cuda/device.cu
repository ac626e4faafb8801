#include <cudaTypedefs.h>

#include <algorithm>

#include "cuda/device.h"
#include "cuda/runtime.h"

namespace latens::cuda {
namespace {

// Found through the runtime, so that the library loads where there is no driver.
template <class Function>
Function driver_function(const char* name) {
  void* found = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault), name);
  return reinterpret_cast<Function>(found);
}

struct Contexts {
  PFN_cuCtxGetCurrent_v4000 get = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  PFN_cuCtxSetCurrent_v4000 set = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

}  // namespace

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

std::string driver_mismatch() {
  int driver = 0;  // stays 0 where there is none
  if (cudaDriverGetVersion(&driver) != cudaSuccess) cudaGetLastError();
  if (driver == 0 || driver / 1000 >= CUDART_VERSION / 1000) return {};
  const auto dotted = [](int version) {
    return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
  };
  return "this build of Latens is for CUDA " + dotted(CUDART_VERSION) + " and the NVIDIA driver for CUDA " +
         dotted(driver) + ", so it can use no GPU: update the driver, or build Latens with an older toolkit";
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

int sm_count() { return current_device_attribute(cudaDevAttrMultiProcessorCount); }

PreviousContext enter_device(int device) {
  CUcontext context = nullptr;
  if (contexts().get(&context) == CUDA_SUCCESS && context != nullptr) {
    int current = 0;
    check(cudaGetDevice(&current), "cudaGetDevice");
    if (current == device) return {};
  }
  check(cudaSetDevice(device), "cudaSetDevice");
  return {context, true};
}

// NOLINTNEXTLINE(bugprone-exception-escape): enter_device has found the functions
void leave_device(PreviousContext previous) noexcept {
  if (previous.replaced) contexts().set(static_cast<CUcontext>(previous.handle));
}

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t result = cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status);
  // The default stream, while one that it would wait for is being captured.
  if (result == cudaErrorStreamCaptureImplicit) {
    cudaGetLastError();
    return true;
  }
  check(result, "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

uint64_t capture_id(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &id),
        "cudaStreamGetCaptureInfo");
  return status == cudaStreamCaptureStatusActive ? id + 1 : 0;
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

Sandbox::Sandbox() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  stream_ = stream;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  capture_mode_ = mode;
}

Sandbox::~Sandbox() {
  auto* const stream = static_cast<cudaStream_t>(stream_);
  for (void* allocation : allocations_) cudaFreeAsync(allocation, stream);
  cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  auto mode = static_cast<cudaStreamCaptureMode>(capture_mode_);
  cudaThreadExchangeStreamCaptureMode(&mode);
}

void* Sandbox::allocate(std::size_t bytes) {
  auto* const stream = static_cast<cudaStream_t>(stream_);
  void* allocation = nullptr;
  check(cudaMallocAsync(&allocation, std::max<std::size_t>(bytes, 1), stream), "cudaMallocAsync");
  allocations_.push_back(allocation);
  check(cudaMemsetAsync(allocation, 0xFF, bytes, stream), "cudaMemsetAsync");
  return allocation;
}

void Sandbox::upload(void* to, const void* from, std::size_t bytes) {
  auto* const stream = static_cast<cudaStream_t>(stream_);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream), "cudaMemcpyAsync");
  check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
}

}  // namespace latens::cuda
