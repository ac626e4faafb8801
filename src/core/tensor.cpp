#include <latens/tensor.h>

#include <algorithm>

#include "core/checks.h"

namespace latens {

Tensor::Tensor(void* data, DType dtype, Device device, std::initializer_list<std::int64_t> shape,
               std::initializer_list<std::int64_t> strides)
    : data(data), dtype(dtype), device(device), rank(static_cast<int>(shape.size())) {
  const Checks checks("Tensor");
  checks.range("the number of axes", rank, 1, kMaxRank);
  checks.require(strides.size() == 0 || strides.size() == shape.size(), "strides must have ", rank,
                 " entries, as shape has, got ", strides.size());
  std::ranges::copy(shape, this->shape.begin());
  std::ranges::copy(strides, this->strides.begin());
  if (strides.size() != 0) return;
  this->strides[rank - 1] = 1;
  for (int axis = rank - 1; axis > 0; --axis)
    this->strides[axis - 1] = this->strides[axis] * this->shape[axis];
}

}  // namespace latens
