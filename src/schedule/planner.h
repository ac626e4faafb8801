// Turns lengths into a work list. One source runs on a CUDA block and on a CPU thread.
#pragma once

#include <algorithm>

#include "schedule/mask.h"
#include "schedule/work_list.h"

namespace latens {

enum class SplitMode : uint8_t { kBalanced, kForced, kInvariant };

// In invariant mode a request is cut by its own lengths alone.
inline constexpr int kInvariantSplitKeys = 1024;
inline constexpr int kInvariantMaxSplits = 128;
// In a queue, a shorter split would cost more to write and merge than it saves.
inline constexpr int kLeastQueuedTiles = 4;

// A request's rows and keys. Those of q's padding count as one more request, with no keys.
struct Request {
  int first_token;
  int tokens;
  int length;  // in positions
  int first_unit;
};

struct Unit {
  Item whole;
  int64_t start;  // on the line on which all units' costs lie end to end
  int splits;
  int first_item;
};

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
};

struct Capacity {
  int64_t units;
  int64_t items;
  int64_t slots;
};

// The most that any lengths can need, for a step of at most these requests, tokens and keys.
inline Capacity capacity_for(const Step& step, const Geometry& geometry) {
  const int64_t rows = int64_t{step.tokens} * step.group;
  const int64_t units = rows / geometry.unit_rows() + std::min(step.requests + 1, step.tokens);
  const int64_t tiles = ceil_div(step.max_keys, geometry.tile_keys);
  int64_t splits = step.splits;
  if (step.mode == SplitMode::kBalanced) splits = geometry.teams;
  if (step.mode == SplitMode::kInvariant) {
    splits = std::min(kInvariantMaxSplits, ceil_div(step.max_keys, kInvariantSplitKeys));
  }
  splits = std::min(splits, tiles);
  int64_t slots = splits > 1 ? units * splits : 0;
  // Only a team's first and last items can be splits. In a queue, a split stands for over half a share.
  if (step.mode == SplitMode::kBalanced) slots = std::min(slots, int64_t{2} * geometry.teams);
  if (step.mode == SplitMode::kInvariant)
    slots = std::min(slots, int64_t{step.requests} * kInvariantMaxSplits);
  return {units, units + slots, slots};
}

// The planner's own arrays, sized by `capacity_for`.
struct PlannerScratch {
  int max_units = 0;
  Request* requests = nullptr;  // [requests + 1]
  Unit* units = nullptr;        // [units]
  int* item_teams = nullptr;    // [items]
};

// The host's stand-in for a CUDA block.
struct OneThread {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void sync() {}
  // Returns `total` plus the values of lower ranks, and adds every rank's value to `total`.
  static int64_t scan(int64_t value, int64_t& total) { return (total += value) - value; }
  static int max(int value) { return value; }
};

template <class Threads>
class Planner {
 public:
  LATENS_HD Planner(const Step& step, const PlannerScratch& scratch, const WorkList& work)
      : step_(step), scratch_(scratch), work_(work), geometry_(work.geometry) {}

  LATENS_HD void run() {
    list_requests();
    list_units();
    choose_cuts();
    count_splits();
    list_items();
    share_out();
  }

 private:
  // Calls visit(index, index < count) on all threads together, so that it may scan.
  template <class Visit>
  LATENS_HD static void sweep(int count, Visit visit) {
    for (int base = 0; base < count; base += Threads::size()) {
      visit(base + Threads::rank(), base + Threads::rank() < count);
    }
    Threads::sync();
  }

  // The last index below `count` whose key is at most `value`.
  template <class Key>
  LATENS_HD static int find(int count, int value, Key key) {
    int low = 0;
    while (count > 1) {
      const int half = count / 2;
      if (key(low + half) <= value) low += half;
      count -= half;
    }
    return low;
  }

  [[nodiscard]] LATENS_HD int token_start(int request) const {
    if (request > step_.requests) return step_.tokens;
    const int start =
        step_.query_starts != nullptr ? step_.query_starts[request] : request * step_.tokens_per_request;
    return std::clamp(start, 0, step_.tokens);
  }

  [[nodiscard]] LATENS_HD int length_of(int request) const {
    if (step_.kv_starts == nullptr) return std::clamp(step_.kv_lens[request], 0, +kMaxPositions);
    const int start = std::clamp(step_.kv_starts[request], 0, step_.max_keys);
    return std::clamp(step_.kv_starts[request + 1], start, step_.max_keys) - start;
  }

  [[nodiscard]] LATENS_HD int units_of(const Request& request) const {
    return ceil_div(request.tokens * step_.group, geometry_.unit_rows());
  }

  [[nodiscard]] LATENS_HD int tiles_of(const Item& whole) const {
    return ceil_div(whole.key_end - whole.key_begin, geometry_.tile_keys);
  }

  [[nodiscard]] LATENS_HD int team_at(int64_t position) const { return static_cast<int>(position / quota_); }

  LATENS_HD void list_requests() {
    int64_t units = 0;
    sweep(step_.requests + 1, [&](int index, bool live) {
      Request request{};
      if (live) {
        request.first_token = token_start(index);
        request.tokens = std::max(0, token_start(index + 1) - request.first_token);
        if (index < step_.requests) request.length = length_of(index);
      }
      // Query starts that fall and rise again could ask for more units than there is room for.
      const int64_t first_unit = Threads::scan(units_of(request), units);
      request.first_unit = static_cast<int>(std::min<int64_t>(first_unit, scratch_.max_units));
      if (live) scratch_.requests[index] = request;
    });
    units_ = static_cast<int>(std::min<int64_t>(units, scratch_.max_units));
  }

  [[nodiscard]] LATENS_HD KeyRange keys_of(const Request& request, const Item& whole) const {
    const bool may_be_tree = request.tokens <= kMaxTreeTokens;
    const int first = whole.first_position + (may_be_tree ? 0 : whole.row_begin / step_.group);
    const int last =
        may_be_tree ? request.length - 1 : whole.first_position + (whole.row_end - 1) / step_.group;
    const int held = std::min(step_.mask.keys_before(request.length), step_.max_keys);
    const int begin = step_.mask.begin(first);
    const int end = std::min(step_.mask.end(last), held);
    return begin < end ? KeyRange{begin - begin % geometry_.tile_keys, end} : KeyRange{0, 0};
  }

  [[nodiscard]] LATENS_HD Unit make_unit(int index) const {
    const int id = find(step_.requests + 1, index, [&](int i) { return scratch_.requests[i].first_unit; });
    const Request request = scratch_.requests[id];
    Unit unit{};
    Item& whole = unit.whole;
    whole.request = id;
    whole.leads = id < step_.requests;
    whole.first_token = request.first_token;
    whole.first_position = request.length - request.tokens;
    whole.row_begin = (index - request.first_unit) * geometry_.unit_rows();
    whole.row_end = std::min(whole.row_begin + geometry_.unit_rows(), request.tokens * step_.group);
    const KeyRange keys = keys_of(request, whole);
    whole.key_begin = keys.begin;
    whole.key_end = keys.end;
    if (step_.mode == SplitMode::kInvariant) {
      unit.splits = std::min(kInvariantMaxSplits / units_of(request),
                             ceil_div(keys.end - keys.begin, +kInvariantSplitKeys));
    } else if (step_.mode == SplitMode::kForced && id < step_.requests) {
      unit.splits = step_.request_splits != nullptr ? step_.request_splits[id] : step_.splits;
    }
    unit.splits = std::max(1, std::min(unit.splits, tiles_of(whole)));
    return unit;
  }

  LATENS_HD void list_units() {
    sweep(units_, [&](int index, bool live) {
      Unit unit = live ? make_unit(index) : Unit{};
      const int tiles = tiles_of(unit.whole);
      unit.start = Threads::scan(tiles + unit.splits * geometry_.item_cost, line_);
      longest_ = std::max(longest_, tiles);
      if (live) scratch_.units[index] = unit;
    });
    longest_ = Threads::max(longest_);
  }

  // Cutting the line into equal shares balances any batch, but leaves most teams two splits to write.
  // Where lengths are alike, cutting every unit the same way ends sooner though a few teams idle.
  LATENS_HD void choose_cuts() {
    const bool balances = step_.mode == SplitMode::kBalanced && units_ > 0;
    teams_ = geometry_.teams;
    for (int layers = geometry_.layers - 1; balances && layers > 0; --layers) {
      const int fewer = geometry_.teams * layers / geometry_.layers;
      if (line_ < int64_t{teams_} * geometry_.least_share && units_ <= fewer) teams_ = fewer;
    }
    quota_ = std::max<int64_t>(1, ceil_div<int64_t>(line_, teams_));
    if (!balances || geometry_.queued) return;
    const int splits = std::max(1, teams_ / units_);
    const int64_t rounds = ceil_div(units_, teams_);
    const int64_t even_cost = rounds * (ceil_div(longest_, splits) + geometry_.item_cost);
    if (even_cost <= quota_ + int64_t{2} * geometry_.item_cost) even_splits_ = splits;
  }

  [[nodiscard]] LATENS_HD bool cuts_the_line() const {
    return step_.mode == SplitMode::kBalanced && even_splits_ == 0 && !geometry_.queued;
  }

  LATENS_HD void count_splits() {
    int64_t counts = 0;  // items in the low half and slots in the high, to share one scan
    sweep(units_, [&](int index, bool live) {
      Unit unit = live ? scratch_.units[index] : Unit{};
      const int tiles = tiles_of(unit.whole);
      if (tiles > 0 && even_splits_ > 0) unit.splits = std::min(even_splits_, tiles);
      if (tiles > 0 && cuts_the_line()) {
        const int64_t first_tile = unit.start + geometry_.item_cost;
        unit.splits = team_at(first_tile + tiles - 1) - team_at(first_tile) + 1;
      }
      if (tiles > quota_ && step_.mode == SplitMode::kBalanced && geometry_.queued) {
        unit.splits =
            std::max(1, std::min(ceil_div(tiles, static_cast<int>(quota_)), tiles / kLeastQueuedTiles));
      }
      const int64_t slots = unit.splits > 1 ? unit.splits : 0;
      const int64_t before = Threads::scan(slots << 32 | unit.splits, counts);
      unit.first_item = static_cast<int>(before);
      unit.whole.slot = slots > 0 ? static_cast<int>(before >> 32) : kNoSlot;
      if (live) scratch_.units[index] = unit;
    });
    items_ = static_cast<int>(counts);
    if (Threads::rank() == 0) *work_.num_slots = static_cast<int>(counts >> 32);
  }

  struct Cut {
    int team;
    int64_t first_tile;
    int64_t end_tile;
  };

  [[nodiscard]] LATENS_HD Cut cut(const Unit& unit, int unit_index, int split) const {
    const int tiles = tiles_of(unit.whole);
    if (cuts_the_line()) {
      const int64_t origin = unit.start + (tiles > 0 ? geometry_.item_cost : 0);
      const int team = team_at(origin) + split;
      return {team, std::max<int64_t>(0, team * quota_ - origin), (team + 1) * quota_ - origin};
    }
    const auto boundary = [&](int i) { return i * (tiles / unit.splits) + std::min(i, tiles % unit.splits); };
    if (geometry_.queued) return {0, boundary(split), boundary(split + 1)};
    const int team = even_splits_ > 0
                         ? (unit_index * even_splits_ + split) / ceil_div(units_, teams_)
                         : team_at(unit.start + boundary(split) + int64_t{split} * geometry_.item_cost);
    return {team, boundary(split), boundary(split + 1)};
  }

  LATENS_HD void list_items() {
    sweep(items_, [&](int index, bool live) {
      if (!live) return;
      const int unit_index = find(units_, index, [&](int i) { return scratch_.units[i].first_item; });
      const Unit unit = scratch_.units[unit_index];
      const int split = index - unit.first_item;
      const Cut keys = cut(unit, unit_index, split);
      Item item = unit.whole;
      item.key_end = static_cast<int>(
          std::min<int64_t>(item.key_end, item.key_begin + keys.end_tile * geometry_.tile_keys));
      item.key_begin += static_cast<int>(keys.first_tile) * geometry_.tile_keys;
      if (item.slot != kNoSlot) {
        item.slot += split;
        item.leads = split == 0;
        work_.parts[item.slot] = {item.first_token, item.row_begin, item.row_end, unit.whole.slot,
                                  unit.splits};
      }
      work_.items[index] = item;
      scratch_.item_teams[index] = keys.team;
    });
  }

  LATENS_HD void share_out() {
    if (Threads::rank() == 0) work_.counters[0] = work_.counters[1] = 0;
    sweep(geometry_.teams + 1, [&](int team, bool live) {
      // The number of items that belong to earlier teams.
      const auto team_before = [&](int i) { return scratch_.item_teams[i - 1]; };
      if (live) work_.shares[team] = find(items_ + 1, team - 1, team_before);
    });
  }

  const Step& step_;
  const PlannerScratch& scratch_;
  const WorkList& work_;
  const Geometry& geometry_;
  int teams_ = 0;  // that get work
  int units_ = 0;
  int items_ = 0;
  int longest_ = 0;      // in key tiles
  int even_splits_ = 0;  // set where every unit is cut alike
  int64_t line_ = 0;     // the cost of all units
  int64_t quota_ = 1;    // a team's share of it
};

}  // namespace latens
