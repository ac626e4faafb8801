// Which keys a query sees. Positions count a request's tokens, and keys count those that this cache holds.
#pragma once

#include "core/divisor.h"

namespace latens {

inline constexpr int kMaxPositions = 1 << 30;
inline constexpr int kMaxTreeTokens = 256;

// Empty where `end` is not above `begin`.
struct alignas(8) KeyRange {
  int begin;
  int end;

  [[nodiscard]] LATENS_HD bool holds(int key) const { return begin <= key && key < end; }
  [[nodiscard]] LATENS_HD bool holds(int first, int count) const {
    return begin <= first && first + count <= end;
  }
};

// What a plan knows of the mask.
struct Mask {
  bool causal = true;
  int window = kMaxPositions;
  // Of every `period` positions, the cache holds `interleave` from `offset` on.
  Divisor period{1};
  Divisor interleave{1};
  int offset = 0;

  [[nodiscard]] LATENS_HD bool has_window() const { return window < kMaxPositions; }

  [[nodiscard]] LATENS_HD int keys_before(int position) const {
    const auto [periods, rest] = period.divide(larger(position, 0));
    return periods * interleave.value + smaller(larger(rest - offset, 0), interleave.value);
  }

  [[nodiscard]] LATENS_HD int position_of(int key) const {
    const auto [periods, rest] = interleave.divide(key);
    return periods * period.value + offset + rest;
  }

  // The first key that a query at `position` sees, and one past its last.
  [[nodiscard]] LATENS_HD int begin(int position) const { return keys_before(position + 1 - window); }
  [[nodiscard]] LATENS_HD int end(int position) const {
    return causal ? keys_before(position + 1) : kMaxPositions;
  }
};

inline constexpr Mask kUnmasked{.causal = false};

// A call's tree mask. It takes the place of the causal rule among a request's new tokens.
struct Tree {
  const uint8_t* sees = nullptr;  // [tokens, width]
  int64_t stride = 0;
  int width = 0;
  uint8_t* depths = nullptr;  // [tokens], in the workspace; only a window needs them
};

}  // namespace latens
