#include "core/checks.h"

#include <algorithm>

namespace latens {
namespace {

std::ostream& operator<<(std::ostream& stream, const Axis& axis) {
  return axis.name != nullptr ? stream << axis.name : stream << axis.size;
}

// Prints a range with a separator between its values.
template <class Range>
struct Joined {
  Range values;
  const char* separator = ", ";
};

template <class Range>
std::ostream& operator<<(std::ostream& stream, const Joined<Range>& joined) {
  const char* separator = "";
  for (const auto& value : joined.values) {
    stream << separator << value;
    separator = joined.separator;
  }
  return stream;
}

using Sizes = Joined<std::span<const int64_t>>;

Sizes shape_of(const Tensor& tensor) { return {std::span(tensor.shape).first(tensor.rank)}; }
Sizes strides_of(const Tensor& tensor) { return {std::span(tensor.strides).first(tensor.rank)}; }

bool is_empty(const Tensor& tensor) { return std::ranges::count(shape_of(tensor).values, 0) > 0; }

}  // namespace

std::ostream& operator<<(std::ostream& stream, Name name) {
  stream << name.text;
  return name.index < 0 ? stream : stream << '[' << name.index << ']';
}

void Checks::input(Name name, const Tensor& tensor, DTypes dtypes, Shape shape) const {
  const Joined<Shape> expected{shape};
  if (!tensor) fail(Error::Kind::kType, name, " must be a tensor of shape [", expected, "], got none");
  require(tensor.rank > 0 && tensor.rank <= Tensor::kMaxRank, name, " must have shape [", expected, "], got ",
          tensor.rank, " axes");
  if (std::ranges::find(dtypes, tensor.dtype) == dtypes.end()) {
    fail(Error::Kind::kType, name, " must be ", Joined<DTypes>{dtypes, " or "}, ", got ", tensor.dtype);
  }
  const auto fits = [](const Axis& axis, int64_t size) {
    return axis.name != nullptr ? size >= 0 : size == axis.size;
  };
  require(std::ranges::equal(shape, shape_of(tensor).values, fits), name, " must have shape [", expected,
          "], got [", shape_of(tensor), "]");
  require(tensor.device == device_, name, " must be on ", device_, ", as ", anchor_, " is, got ",
          tensor.device);
  if (is_empty(tensor)) return;

  const int last = tensor.rank - 1;
  require(tensor.shape[last] == 1 || tensor.strides[last] == 1, name,
          " must have a dense (contiguous) last axis, got strides [", strides_of(tensor), "]");
  for (int axis = 0; axis < last; ++axis) {
    require(byte_stride(tensor, axis) >= 0, name, " must have no negative stride, got [", strides_of(tensor),
            "]");
  }
  require(
      tensor.data != nullptr && reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0,
      name, " must point to memory aligned to ", size_of(tensor.dtype), " bytes, got address ", tensor.data);
}

void Checks::output(Name name, const Tensor& tensor, DTypes dtypes, Shape shape) const {
  input(name, tensor, dtypes, shape);
  if (is_empty(tensor)) return;
  // Each axis must step over all that the axes of smaller stride reach.
  for (int axis = 0; axis < tensor.rank; ++axis) {
    int64_t reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != axis && tensor.strides[other] <= tensor.strides[axis]) {
        reach += (tensor.shape[other] - 1) * tensor.strides[other];
      }
    }
    require(tensor.shape[axis] == 1 || tensor.strides[axis] > reach, name,
            " must not overlap itself, got shape [", shape_of(tensor), "] with strides [", strides_of(tensor),
            "]");
  }
}

}  // namespace latens
