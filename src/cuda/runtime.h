// What kernel launchers need of the CUDA runtime.
#pragma once

#include <cuda_runtime.h>
#include <latens/error.h>
#include <latens/tensor.h>

#include <string>

#include "cuda/device.h"
#include "cuda/out_of_memory.h"

namespace latens::cuda {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, or the next call would be blamed
  const std::string message = std::string(what) + ": " + cudaGetErrorString(status);
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw Error(Error::Kind::kDevice, message);
}

inline int current_device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
  return value;
}

struct Launch {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  Stream stream = nullptr;
  // Programmatic dependent launch, on sm_90 and later: the kernel may start before the prior one ends. It
  // must then call ptx::wait_for_prior_kernel before it touches memory.
  bool pdl = false;
  int cluster = 1;
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Launch& how, const Arguments&... arguments) {
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (how.pdl && current_device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (how.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(how.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{how.grid,
                                  dim3(how.threads),
                                  static_cast<size_t>(how.shared_bytes),
                                  static_cast<cudaStream_t>(how.stream),
                                  attributes,
                                  count};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "kernel launch");
}

// Raises the kernel's shared-memory limit on the current device, and returns its blocks per SM.
template <class Kernel>
int prepare(Kernel kernel, int threads, int shared_bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "cudaFuncSetAttribute");
  int blocks = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes), "occupancy");
  return blocks;
}

}  // namespace latens::cuda
