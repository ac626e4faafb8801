// The Hadamard rotation of a row, in blocks. It is orthonormal and its own inverse. Host and device take its
// butterflies in the same order, so they give the same bits.
#pragma once

#include "formats/run.h"

namespace latens::hadamard {

inline constexpr int kMostRuns = 8;

// How many runs a block has, in a row of whole runs: the largest power of two that divides their number.
LATENS_HD constexpr int block_runs(int dim) { return smaller(dim / kRun & -(dim / kRun), kMostRuns); }

// One over the root of a block's size.
LATENS_HD constexpr float normalizer(int runs) {
  return (runs == 1 || runs == 4 ? 1 : 0.70710678F) * (runs < 4 ? 0.25F : 0.125F);
}

// The butterflies that lie within a run, and the normalization for a block of `runs`.
LATENS_HD Run within_run(Run values, int runs) {
  LATENS_UNROLLED
  for (int distance = 1; distance < kRun; distance *= 2) {
    LATENS_UNROLLED
    for (int i = 0; i < kRun; ++i) {
      if ((i & distance) != 0) continue;
      const float low = values.at[i];
      const float high = values.at[i + distance];
      values.at[i] = low + high;
      values.at[i + distance] = low - high;
    }
  }
  const float factor = normalizer(runs);
  for (float& value : values.at) value = rounded_product(value, factor);
  return values;
}

// One run's half of the butterflies between two runs.
LATENS_HD Run between_runs(Run own, const Run& other, bool is_high) {
  LATENS_LANES
  for (int i = 0; i < kRun; ++i) own.at[i] = other.at[i] + (is_high ? -own.at[i] : own.at[i]);
  return own;
}

// On one thread. `load(first)` gives the run that starts at a channel, and `store(first, run)` takes it
// rotated. A block is loaded whole before any of it is stored.
template <class Load, class Store>
LATENS_HD void rotate(int dim, Load load, Store store) {
  const int runs = block_runs(dim);
  for (int block = 0; block < dim; block += runs * kRun) {
    Run values[kMostRuns];
    for (int run = 0; run < runs; ++run) values[run] = within_run(load(block + run * kRun), runs);
    for (int distance = 1; distance < runs; distance *= 2) {
      for (int run = 0; run < runs; ++run) {
        if ((run & distance) != 0) continue;
        const Run low = values[run];
        values[run] = between_runs(low, values[run + distance], false);
        values[run + distance] = between_runs(values[run + distance], low, true);
      }
    }
    for (int run = 0; run < runs; ++run) store(block + run * kRun, values[run]);
  }
}

}  // namespace latens::hadamard
