#pragma once

#include <latens/error.h>

#include <array>
#include <cstdint>
#include <initializer_list>

namespace latens {

enum class DType : std::uint8_t { kBool, kUInt8, kInt32, kInt64, kE4M3, kFloat16, kBFloat16, kFloat32 };

struct Device {
  enum class Type : std::uint8_t { kCpu, kCuda };
  Type type = Type::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Type::kCuda, index}; }
  bool operator==(const Device&) const = default;
};

// A cudaStream_t. Null is the default stream, and the CPU takes null.
using Stream = void*;

// A view of memory that the caller owns. A default one, of rank 0, stands for "not given".
struct LATENS_API Tensor {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};  // in elements

  Tensor() = default;
  // Row-major and packed where no strides are given.
  Tensor(void* data, DType dtype, Device device, std::initializer_list<std::int64_t> shape,
         std::initializer_list<std::int64_t> strides = {});

  explicit operator bool() const { return rank != 0; }
};

}  // namespace latens
