// What each part of the extension needs to define its functions.
#pragma once

#include "arguments.h"

namespace latens::python {

// Takes any value, None included, so that a wrong one gets an error that names it.
using Any = nb::handle;

// Runs `work` as torch would run it on `device`, and lets other Python threads run meanwhile.
template <class Work>
void submit(Device device, Work work) {
  Stream stream = follow_torch(device);
  const nb::gil_scoped_release release;
  work(stream);
}

inline Workspace workspace_in(nb::handle bytes) {
  const Tensor tensor = view_of_tensor(Checks("plan"), "workspace", bytes);
  return {tensor.data, static_cast<std::size_t>(tensor.shape[0])};
}

// nanobind turns None away from any argument that is not marked to take it.
template <class Result, class... Parameters>
void define(nb::module_& module, const char* name, Result (*function)(Parameters...)) {
  module.def(name, function, (static_cast<void>(sizeof(Parameters)), nb::arg().none())...);
}

}  // namespace latens::python
