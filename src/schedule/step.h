// What planning starts from, and the threads that do it.
#pragma once

#include "schedule/mask.h"

namespace latens {

enum class SplitMode : uint8_t { kBalanced, kForced, kInvariant };

// A step's lengths, unchecked, and the capacities to which they are clamped.
struct Step {
  const int* kv_lens = nullptr;
  const int* kv_starts = nullptr;     // in their place, for an unpaged cache of `max_keys`
  const int* query_starts = nullptr;  // null: each request has `tokens_per_request`
  int requests = 0;
  int tokens_per_request = 0;
  int tokens = 0;
  int max_keys = 0;
  int group = 0;
  Mask mask{};
  SplitMode mode = SplitMode::kBalanced;
  int splits = 1;                       // when forced: the largest count
  const int* request_splits = nullptr;  // when forced: one for each request, or null
  bool of_groups = false;
};

// A request's rows and keys. Those of q's padding count as one more request, with no keys.
struct Request {
  int first_token;
  int tokens;
  int length;  // in positions
  int first_unit;
};

// The host's stand-in for a CUDA block.
struct OneThread {
  static constexpr int kLanes = 1;

  static int rank() { return 0; }
  static int size() { return 1; }
  static void sync() {}
  // Returns `total` plus the values of lower ranks, and adds every rank's value to `total`.
  static int64_t scan(int64_t value, int64_t& total) { return (total += value) - value; }
  static int max(int value) { return value; }
  static int min_of_lanes(int value) { return value; }
};

// Calls visit(index, index < count) on all threads together, so that it may scan.
template <class Threads, class Visit>
LATENS_HD void in_step(int count, Visit visit) {
  for (int base = 0; base < count; base += Threads::size()) {
    visit(base + Threads::rank(), base + Threads::rank() < count);
  }
  Threads::sync();
}

}  // namespace latens
