// Block-sparse prefill, inside out, as MiniMax Sparse Attention does it: a block is loaded once, and visited
// by the tokens that chose it. Each visit gives a partial result.
#pragma once

#include "problems/attention/selected.h"

namespace latens {

inline constexpr int kMaxInvertedBlock = 128;
inline constexpr int kMaxVisitRows = 1 << 24;

// The first of a group's rows.
struct alignas(8) Visit {
  int token;  // in the slice
  uint32_t partial : 24;
  uint32_t keys : 8;  // of the block, that it sees
};

// A block of one KV head, with some of its visits.
struct alignas(16) Stop {
  int request;
  int key_begin;
  int first_visit;
  int rows;
};

// Choices are numbered by KV head, token and place in the list. Each has a group's rows of partial results.
struct Inversion {
  Selection selection;
  int blocks = 0;  // that a request can have
  int stop_visits = 0;
  int max_stops = 0;  // of a KV head

  int* counts = nullptr;  // the three below, which are zeroed together
  int* ranks = nullptr;   // [choices]: among its block's visits, or -1 if it makes none
  Visit* visits = nullptr;
  Stop* stops = nullptr;  // [kv_heads, max_stops]
  // In q's type, normalized, and without the values' global scale. Of each 32 channels, pair j of octet i
  // lies at place i of octet j, as wgmma's threads hold them.
  std::byte* partial_out = nullptr;
  float* partial_lse = nullptr;

  [[nodiscard]] LATENS_HD int choices() const { return selection.lists * selection.tokens * selection.k; }
  [[nodiscard]] LATENS_HD int* visit_count() const { return counts; }
  [[nodiscard]] LATENS_HD int* stop_count(int kv_head) const { return counts + 1 + kv_head; }
  // A block's count of visits, and later its first visit.
  [[nodiscard]] LATENS_HD int* tally(int kv_head, int request, int block) const {
    return stop_count(selection.lists) + (int64_t{kv_head} * selection.step.requests + request) * blocks +
           block;
  }
};

// Runs every stop.
struct InvertedKernel {
  const char* name;
  int stop_rows;
  bool (*supports)(const Problem&);
  void (*run)(const Problem&, const Inversion&, Stream);
};

}  // namespace latens
