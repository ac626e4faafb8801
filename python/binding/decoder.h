// The extension's Decoder.
#pragma once

#include "define.h"

namespace latens::python {

void define_decoder(nb::module_& module);

}  // namespace latens::python
