#pragma once

#include <bit>

#include "core/common.h"

namespace latens {

// Divides numbers from 0 to 2^31 - 1 by one multiplication (Granlund and Montgomery, 1994).
struct Divisor {
  struct Result {
    int quotient;
    int remainder;
  };

  int value;
  int shift;
  uint32_t multiplier;

  Divisor() = default;
  constexpr explicit Divisor(int value)
      : value(value),
        shift(31 + static_cast<int>(std::bit_width(static_cast<uint32_t>(value - 1)))),
        multiplier(static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift, value))) {}

  [[nodiscard]] LATENS_HD Result divide(int number) const {
    const auto quotient = static_cast<int>(uint64_t{multiplier} * static_cast<uint32_t>(number) >> shift);
    return {quotient, number - quotient * value};
  }
};

}  // namespace latens
