// One checked top-k, as every backend receives it, and the order in which it ranks a row.
#pragma once

#include "formats/numbers.h"

namespace latens {

inline constexpr int kMaxK = 8192;

// Ranks are unsigned integers that order as the scores do.
inline constexpr uint32_t kNeverTaken = 0;
inline constexpr uint32_t kAlwaysTaken = ~0U;

LATENS_HD uint32_t rank_of(float score) {
  const uint32_t bits = bits_of(score);
  const uint32_t rank = bits >> 31 != 0 ? 0U - bits : bits | 0x80000000U;  // both zeros get the same
  return score > -kInfinity ? rank : kNeverTaken;
}

// The maximum of two scores, which is NaN if either is.
LATENS_HD float higher(float a, float b) { return a > b || is_nan(a) ? a : b; }

struct Ranking {
  Rows scores;                   // float32 [tokens, heads, columns]
  Rows out;                      // int32 [tokens, heads, k]
  const int* lengths = nullptr;  // [tokens], or null
  int tokens = 0;
  int heads = 0;
  int columns = 0;
  int k = 0;
  int keep_first = 0;
  int keep_last = 0;

  [[nodiscard]] LATENS_HD int length_of(int token) const {
    return lengths != nullptr ? smaller(larger(lengths[token], 0), columns) : columns;
  }

  [[nodiscard]] LATENS_HD bool keeps(int index, int length) const {
    return index < keep_first || index >= length - keep_last;
  }
};

}  // namespace latens
