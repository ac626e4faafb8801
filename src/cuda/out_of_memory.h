// The one failure of the CUDA runtime that may not recur. This header needs no CUDA.
#pragma once

#include <latens/error.h>

namespace latens::cuda {

class OutOfMemory : public Error {
 public:
  explicit OutOfMemory(const std::string& message) : Error(Kind::kDevice, message) {}
};

}  // namespace latens::cuda
