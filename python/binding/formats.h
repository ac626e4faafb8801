#pragma once

#include <nanobind/nanobind.h>

namespace latens::python {

void define_formats(nanobind::module_& module);

}  // namespace latens::python
