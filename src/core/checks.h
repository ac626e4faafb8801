// Argument checks. They build no string unless they fail, as every call passes through them.
#pragma once

#include <algorithm>
#include <concepts>
#include <initializer_list>
#include <span>
#include <sstream>

#include "core/common.h"
#include "core/names.h"

namespace latens {

// An axis of an expected shape: a size, or a name that stands for any size.
struct Axis {
  int64_t size = 0;
  const char* name = nullptr;

  template <std::integral Size>
  Axis(Size size) : size(static_cast<int64_t>(size)) {}
  Axis(const char* name) : name(name) {}
};

// An argument's name, with its index if it is one of a list.
struct Name {
  const char* text;
  int64_t index;

  Name(const char* text, int64_t index = -1) : text(text), index(index) {}
};

std::ostream& operator<<(std::ostream& stream, Name name);

using DTypes = std::span<const DType>;
using Shape = std::initializer_list<Axis>;

inline constexpr std::array kFloatTypes{DType::kBFloat16, DType::kFloat16, DType::kFloat32};
inline constexpr std::array kFloat32Only{DType::kFloat32};
inline constexpr std::array kInt32Only{DType::kInt32};

class Checks {
 public:
  // Tensors must be on `device`, which is that of the argument called `anchor`.
  explicit Checks(const char* operation, const char* anchor = "", Device device = {})
      : operation_(operation), anchor_(anchor), device_(device) {}

  [[nodiscard]] const char* operation() const { return operation_; }
  [[nodiscard]] Device device() const { return device_; }

  template <class... Parts>
  [[noreturn, gnu::cold, gnu::noinline]] void fail(Error::Kind kind, const Parts&... parts) const {
    std::ostringstream message;
    ((message << operation_ << ": ") << ... << parts);
    throw Error(kind, message.str());
  }

  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    if (!condition) fail(Error::Kind::kValue, parts...);
  }

  void range(Name name, int64_t value, int64_t low, int64_t high) const {
    require(low <= value && value <= high, name, " must be from ", low, " to ", high, ", got ", value);
  }

  template <Named Enum>
  void option(Name name, Enum value) const {
    require(is_valid(value), name, " must be one of its enumerators, got ", value);
  }

  // A tensor on the device, with a dense last axis and no negative stride.
  void input(Name name, const Tensor& tensor, DTypes dtypes, Shape shape) const;
  // The same, and no two of its elements share memory.
  void output(Name name, const Tensor& tensor, DTypes dtypes, Shape shape) const;

 private:
  const char* operation_;
  const char* anchor_;
  Device device_;
};

// The stride of a checked tensor in bytes. Frameworks leave any stride on an axis of size 1, so such an
// axis counts as packed.
inline int64_t byte_stride(const Tensor& tensor, int axis) {
  int64_t stride = 1;
  for (int outer = std::min(tensor.rank, Tensor::kMaxRank) - 2; outer >= axis; --outer) {
    stride = tensor.shape[outer] > 1 ? tensor.strides[outer] : tensor.shape[outer + 1] * stride;
  }
  return stride * size_of(tensor.dtype);
}

// Of a checked [tokens, heads, dim] or [tokens, heads] tensor, or of none.
inline Rows rows_of(const Tensor& tensor) {
  if (!tensor) return {};
  return {static_cast<std::byte*>(tensor.data), byte_stride(tensor, 0), byte_stride(tensor, 1), tensor.dtype};
}

}  // namespace latens
