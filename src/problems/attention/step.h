// What planning starts from, and the threads that do it.
#pragma once

#include <limits>

#include "problems/attention/mask.h"
#include "problems/attention/work_list.h"

namespace latens {

// The last index below `count` whose key is at most `value`, or else 0.
template <class Key>
LATENS_HD int last_at_most(int count, int value, Key key) {
  int low = 0;
  while (count > 1) {
    const int half = count / 2;
    if (key(low + half) <= value) low += half;
    count -= half;
  }
  return low;
}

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
  int lens_per_request = 1;  // in `kv_lens`, of which the largest counts
  // Where two lists share a step's requests, this one has those with so many new tokens.
  int least_tokens = 0;
  int most_tokens = std::numeric_limits<int>::max();

  [[nodiscard]] LATENS_HD int token_start(int request) const {
    if (request > requests) return tokens;
    return smaller(larger(query_starts != nullptr ? query_starts[request] : request * tokens_per_request, 0),
                   tokens);
  }

  [[nodiscard]] LATENS_HD int length_of(int request) const {
    if (kv_starts != nullptr) {
      const int start = smaller(larger(kv_starts[request], 0), max_keys);
      return smaller(larger(kv_starts[request + 1], start), max_keys) - start;
    }
    int length = 0;
    for (int i = 0; i < lens_per_request; ++i)
      length = larger(length, kv_lens[request * lens_per_request + i]);
    return smaller(length, kMaxPositions);
  }

  // Or -1, for padding.
  [[nodiscard]] LATENS_HD int request_of(int token) const {
    const auto has_token = [&](int request) {
      return request < requests && token_start(request) <= token && token < token_start(request + 1);
    };
    const int guess = token / larger(tokens_per_request, 1);
    if (has_token(guess)) return guess;
    const int request = last_at_most(requests, token, [&](int i) { return token_start(i); });
    return has_token(request) ? request : -1;
  }

  // The token's request with all its keys, from the token's first row on. Padding has no rows or keys.
  [[nodiscard]] LATENS_HD Item item_of(int token) const {
    Item item{};
    const int request = request_of(token);
    if (request < 0) return item;
    const int length = length_of(request);
    item.request = request;
    item.first_token = token_start(request);
    const int count = token_start(request + 1) - item.first_token;
    item.first_position = length - count;
    item.row_begin = (token - item.first_token) * group;
    item.row_end = count * group;
    item.key_end = smaller(mask.keys_before(length), max_keys);
    return item;
  }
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
  static bool any(bool vote) { return vote; }
  static void lower(int& shared, int value) { shared = smaller(shared, value); }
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
