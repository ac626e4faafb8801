// The search for an FP8 row's scale. Each candidate rounds the row's largest values afresh, and those make
// most of its error.
#pragma once

#include "formats/matrix.h"

namespace latens::fp8_row {

// They span an octave, after which E4M3's grid repeats. The first is the nearest scale, and wins a tie.
inline constexpr int kCandidates = 32;

LATENS_HD float stretch(int candidate) { return 1.0F + static_cast<float>(candidate) / kCandidates; }

// Where the largest value could round past float32's range, the nearest scale stays.
LATENS_HD bool is_searched(float nearest, Method method) {
  return method == Method::kSearch && nearest < power_of_two(119);
}

// In units of the nearest scale, and summed in one order on host and device.
LATENS_HD float squared_error(const MatrixView& x, int row, float nearest, int candidate) {
  const float inverse = 1.0F / (nearest * stretch(candidate));
  Run sums{};
  for (int first = 0; first < x.columns; first += kRun) {
    const Run values = load_run(x.codes_of(row), dtype_of(x.encoding), first, x.columns);
    LATENS_LANES
    for (int i = 0; i < kRun; ++i) {
      const float scaled = rounded_product(magnitude_of(values.at[i]), inverse);
      // Floats near this one are a code's step apart, so adding it does the rounding.
      const float rounder = float_of((bits_of(at_least(scaled, 0x1p-6F)) & 0x7F800000U) + (20U << 23));
      const float error = scaled - ((scaled + rounder) - rounder);
      sums.at[i] += rounded_product(error, error);
    }
  }
  float sum = 0;
  for (const float part : sums.at) sum += part;
  return sum * (stretch(candidate) * stretch(candidate));
}

}  // namespace latens::fp8_row
