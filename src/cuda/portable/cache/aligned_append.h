// The GPU's fast append. This header needs no CUDA.
#pragma once

#include "formats/transfer.h"
#include "formats/transform.h"

namespace latens::portable {

// Takes rows that are whole, aligned vectors, as engines' are. For others it does nothing and returns false.
bool aligned_append(const Transfer& transfer, const Transform& transform, const Residuals& residuals,
                    Method method, Stream stream);

}  // namespace latens::portable
