#pragma once

#include "define.h"

namespace latens::python {

void define_serving(nb::module_& module);

}  // namespace latens::python
