// Finds the groups of requests whose page tables begin alike.
#pragma once

#include "problems/attention/problem.h"
#include "problems/attention/step.h"

namespace latens {

inline constexpr int kLeastPrefix = 256;
inline constexpr int kPrefixStep = 128;           // a multiple of every kernel's `tile_keys`
inline constexpr int kMaxSharingRequests = 4096;  // as each looks through its group
inline constexpr int kMaxGroupRounds = 2;         // of splits, for each team

// A request's part in its group.
struct Sharer {
  int leader;    // the group's first request, or kAlone
  int keys;      // that it could share, and in the end that it does
  int common;    // with the leader
  int place;     // of its first token among the gathered ones
  int splits;    // of the shared keys
  bool settled;  // while pages are matched, when `place` serves as a hash bucket
};

inline constexpr int kAlone = -1;

struct Sharing {
  int most_rows = 0;         // of a request that may share; 0 where none may
  int64_t least_saving = 0;  // in keys not read, for which a second kernel pays
  PageTable pages;
  int page_size = 1;
  WorkList work;  // of the groups

  Sharer* sharers = nullptr;  // [requests]
  int* marks = nullptr;       // [requests]
  Gathered* gathered = nullptr;
  // The groups as a step. Each takes its leader's number, and so its pages.
  int* starts = nullptr;  // [requests + 1]
  int* lengths = nullptr;
  int* splits = nullptr;
};

// A request joins the others that have its page at the greatest depth, of 256, 512, 1024 keys and so on, at
// which there are any. So a long document in common counts for more than a short system prompt before it.
template <class Threads>
class PrefixFinder {
 public:
  LATENS_HD PrefixFinder(const Step& step, const Request* requests, const Sharing& sharing)
      : step_(step), requests_(requests), sharing_(sharing), sharers_(sharing.sharers) {}

  // Returns whether the step has groups.
  LATENS_HD bool run() {
    start();
    if (!match(kLeastPrefix, false)) return false;
    const int longest = Threads::max(longest_);
    int depth = kLeastPrefix;
    while (depth <= longest / 2) depth *= 2;
    for (; depth >= kLeastPrefix; depth /= 2) match(depth, true);
    compare_with_leaders();
    measure_groups();
    return cut_groups();
  }

 private:
  template <class Visit>
  LATENS_HD void for_each_request(Visit visit) const {
    for (int index = Threads::rank(); index < step_.requests; index += Threads::size()) visit(index);
  }

  [[nodiscard]] LATENS_HD const int* pages_of(int request) const {
    return sharing_.pages.data + request * sharing_.pages.stride;
  }

  // Only keys before a request's new tokens are shared, so no mask touches them.
  LATENS_HD void start() {
    for_each_request([&](int index) {
      const Request request = requests_[index];
      const bool fits = request.tokens > 0 && request.tokens * step_.group <= sharing_.most_rows;
      const int keys = smaller(step_.mask.keys_before(request.length - request.tokens), step_.max_keys);
      sharers_[index] = {kAlone, fits ? keys : 0, 0, 0, 0, false};
      longest_ = larger(longest_, fits ? keys : 0);
    });
  }

  // Returns whether any two that are still alone have the same page at `depth`. In each round the first
  // request in a hash bucket settles all that have its page, so no more than a few rounds are needed.
  LATENS_HD bool match(int depth, bool join) {
    int* marks = sharing_.marks;
    for_each_request([&](int index) {
      const bool may_join = sharers_[index].leader == kAlone && sharers_[index].keys >= depth;
      marks[index] = may_join ? pages_of(index)[(depth - 1) / sharing_.page_size] : -1;
      sharers_[index].settled = marks[index] < 0;
    });
    bool found = false;
    for (uint32_t factor = 0x9E3779B1;; factor *= 0x85EBCA6B) {
      const auto bucket = [&](int index) -> int& {
        return sharers_[uint64_t{marks[index] * factor} * step_.requests >> 32].place;
      };
      for_each_request([&](int index) { sharers_[index].place = step_.requests; });
      Threads::sync();
      for_each_request([&](int index) {
        if (!sharers_[index].settled) Threads::lower(bucket(index), index);
      });
      Threads::sync();
      bool unsettled = false;
      for_each_request([&](int index) {
        if (sharers_[index].settled) return;
        const int first = bucket(index);
        sharers_[index].settled = marks[first] == marks[index];
        unsettled |= !sharers_[index].settled;
        if (first == index || !sharers_[index].settled) return;
        found = true;
        if (join) sharers_[index].leader = sharers_[first].leader = first;
      });
      if (!Threads::any(unsettled)) return Threads::any(found);
    }
  }

  LATENS_HD void compare_with_leaders() {
    constexpr int kInFlight = 16;
    const int lane = Threads::rank() % Threads::kLanes;
    for (int index = Threads::rank() / Threads::kLanes; index < step_.requests;
         index += Threads::size() / Threads::kLanes) {
      const int leader = sharers_[index].leader;
      if (leader == kAlone) continue;
      const int keys = smaller(sharers_[index].keys, sharers_[leader].keys);
      const int* own = pages_of(index);
      const int* others = pages_of(leader);
      int alike = ceil_div(keys, sharing_.page_size);
      for (int first = 0; first < alike; first += kInFlight * Threads::kLanes) {
        int differs = alike;
        for (int i = 0; i < kInFlight; ++i) {
          const int column = smaller(first + i * Threads::kLanes + lane, alike - 1);
          differs = own[column] != others[column] ? smaller(differs, column) : differs;
        }
        alike = Threads::min_of_lanes(differs);
      }
      const int64_t common = int64_t{alike} * sharing_.page_size;
      if (lane == 0) sharers_[index].common = common < keys ? static_cast<int>(common) : keys;
    }
    Threads::sync();
  }

  // A group's tokens keep the batch's order, so that the same call gives the same bits.
  LATENS_HD void measure_groups() {
    for_each_request([&](int index) {
      Sharer& own = sharers_[index];
      int keys = own.common;
      int tokens = 0;
      int place = 0;
      for (int i = own.leader; own.leader != kAlone && i < step_.requests; ++i) {
        if (i == index) place = tokens;
        if (sharers_[i].leader != own.leader) continue;
        keys = smaller(keys, sharers_[i].common);
        tokens += requests_[i].tokens;
      }
      own.keys = keys >= kLeastPrefix ? keys / kPrefixStep * kPrefixStep : 0;
      own.place = place;
      const bool leads = own.leader == index && own.keys > 0;
      sharing_.lengths[index] = leads ? own.keys : 0;
      sharing_.marks[index] = leads ? tokens : 0;
    });
    Threads::sync();
  }

  // All of a group's rows are cut alike, so that each of its requests has one count of splits.
  LATENS_HD bool cut_groups() {
    const Tiling& tiling = sharing_.work.tiling;
    int64_t tokens = 0;
    int64_t units = 0;
    int64_t keys = 0;  // that the units read
    int64_t saving = 0;
    in_step<Threads>(step_.requests, [&](int index, bool live) {
      const int count = live ? sharing_.marks[index] : 0;
      const int64_t own_units = ceil_div(count * step_.group, tiling.unit_rows());
      const int64_t own_keys = live ? sharers_[index].keys : 0;
      const int64_t start = Threads::scan(count, tokens);
      Threads::scan(own_units, units);
      Threads::scan(own_units * own_keys, keys);
      Threads::scan((1 - own_units) * own_keys, saving);
      if (live) sharing_.starts[index] = static_cast<int>(start);
    });
    if (saving <= sharing_.least_saving) return false;
    if (Threads::rank() == 0) sharing_.starts[step_.requests] = static_cast<int>(tokens);
    // With few splits to a unit, rounding their count down would idle many teams.
    const int64_t items = int64_t{tiling.teams} * (4 * units > tiling.teams ? kMaxGroupRounds : 1);
    for_each_request([&](int index) {
      Sharer& own = sharers_[index];
      if (own.keys > 0) {
        own.splits = larger(1, smaller(static_cast<int>(items * own.keys / keys), own.keys / kLeastPrefix));
        own.place += sharing_.starts[own.leader];
      }
      sharing_.splits[index] = own.splits;
    });
    Threads::sync();
    return true;
  }

  const Step& step_;
  const Request* requests_;
  const Sharing& sharing_;
  Sharer* sharers_;
  int longest_ = 0;
};

}  // namespace latens
