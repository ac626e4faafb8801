#pragma once

#include "define.h"

namespace latens::python {

void define_selection(nb::module_& module);

}  // namespace latens::python
