// The host's side of the model. CMakeLists.txt routes these calls of the CUDA runtime here.
#include <cuda_runtime_api.h>

#include <cstdlib>

#include "threads.h"

extern "C" {

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
cudaError_t __real_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

// A Hopper card says that it is sm_100, or with TCGEN05_MINOR another of that family.
cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const cudaError_t status = __real_cudaDeviceGetAttribute(value, attribute, device);
  const char* minor = std::getenv("TCGEN05_MINOR");
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = 10;
  if (attribute == cudaDevAttrComputeCapabilityMinor && minor != nullptr) *value = *minor - '0';
  return status;
}

cudaError_t __real_cudaMallocAsync(void** address, size_t bytes, cudaStream_t stream);

// With TCGEN05_FULL, the library's first-use check finds no memory.
cudaError_t __wrap_cudaMallocAsync(void** address, size_t bytes, cudaStream_t stream) {
  if (std::getenv("TCGEN05_FULL") != nullptr) return cudaErrorMemoryAllocation;
  return __real_cudaMallocAsync(address, bytes, stream);
}
// NOLINTEND(bugprone-reserved-identifier)

// With TCGEN05_BROKEN, the rewritten kernels do nothing, which the library's first-use check must notice.
cudaError_t launch_on_model(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  if (std::getenv("TCGEN05_BROKEN") != nullptr) return cudaSuccess;
  cudaLaunchConfig_t wider = *config;
  wider.blockDim.x += tcgen05::kEngineThreads;
  return cudaLaunchKernelExC(&wider, kernel, arguments);
}

}  // extern "C"
