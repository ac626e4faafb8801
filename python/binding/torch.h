// What the binding needs of torch, through DLPack and Python, so that one build serves every torch.
#pragma once

#include <nanobind/nanobind.h>

#include "core/checks.h"

namespace latens::python {

namespace nb = nanobind;

void import_torch();

// A string literal as Python's own. An attribute is found several times as fast by that.
nb::handle interned(const char* literal);

bool is_tensor(nb::handle object);

// A view that lasts as long as `object`. It has rank 0 if `object` has no axes.
Tensor view_of_tensor(const Checks& checks, Name name, nb::handle object);

// Returns torch's current stream. On the CPU, which has none, it adopts torch's thread count.
Stream follow_torch(Device device);

// Uninitialized bytes from torch's allocator, on the device of `tensor`.
nb::object allocate_beside(nb::handle tensor, std::size_t bytes);

}  // namespace latens::python
