// The extension's quantize, dequantize and linear.
#pragma once

#include <latens/weights.h>

#include "define.h"

namespace latens::python {

// A torch.Tensor or a QuantizedTensor, whose attributes are read anew for each call.
Matrix matrix_of(const char* operation, const char* name, nb::handle object);

void define_weights(nb::module_& module);

}  // namespace latens::python
