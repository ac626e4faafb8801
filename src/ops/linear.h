// What other operations need of `linear`.
#pragma once

#include "schedule/product.h"

namespace latens {

// Checks the operands.
Product product_of(const Linear& operands);

}  // namespace latens
