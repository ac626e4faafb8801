#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#define LATENS_API __attribute__((visibility("default")))

namespace latens {

// Names the operation, the argument, what was expected and what came.
class LATENS_API Error : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    kValue,   // a bad shape, device, index or option; nothing was written
    kType,    // a bad element type; nothing was written
    kDevice,  // the CUDA runtime reported a failure
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  [[nodiscard]] Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace latens
