// Plans split-KV: turns lengths into a work list, and cuts long requests' keys into splits. One source runs
// on a CUDA block and on a CPU thread.
#pragma once

#include <algorithm>

#include "problems/attention/prefixes.h"

namespace latens {

// In invariant mode a request is cut by its own lengths alone.
inline constexpr int kInvariantSplitKeys = 1024;
inline constexpr int kInvariantMaxSplits = 128;
// In a queue, a shorter split would cost more to write and merge than it saves.
inline constexpr int kLeastQueuedTiles = 4;

struct Unit {
  Item whole;
  int64_t start;  // on the line on which all units' costs lie end to end
  int splits;
  int first_item;
  int first_slice;
  int shared_splits;  // that come before its own
  int padding[3];     // to an odd multiple of 16 bytes, which spares shared memory's banks
};

struct Capacity {
  int64_t units;
  int64_t items;
  int64_t slices;
  int64_t partial_rows;
};

// The most that any lengths can need, for a step of at most these requests, tokens and keys.
inline Capacity capacity_for(const Step& step, const Tiling& tiling) {
  const int64_t rows = int64_t{step.tokens} * step.group;
  const int64_t units = rows / tiling.unit_rows() + std::min(step.requests + 1, step.tokens);
  const int64_t tiles = ceil_div(step.max_keys, tiling.tile_keys);
  int64_t splits = step.splits;
  if (step.mode == SplitMode::kBalanced) splits = tiling.teams;
  if (step.mode == SplitMode::kInvariant) {
    splits = std::min(kInvariantMaxSplits, ceil_div(step.max_keys, kInvariantSplitKeys));
  }
  splits = std::min(splits, tiles);
  int64_t slots = splits > 1 ? units * splits : 0;
  // Only a team's first and last items can be splits. In a queue, a split stands for over half a share.
  if (step.mode == SplitMode::kBalanced) slots = std::min(slots, int64_t{2} * tiling.teams);
  if (step.mode == SplitMode::kInvariant)
    slots = std::min(slots, int64_t{step.requests} * kInvariantMaxSplits);
  return {units, units + slots, slots, slots * tiling.unit_rows()};
}

// The same for the step's groups. Their slices and partial rows are in addition to the step's own.
inline Capacity capacity_for(const Step& step, const Tiling& tiling, const Sharing& sharing) {
  const Tiling& groups = sharing.work.tiling;
  const int64_t rows =
      std::min(int64_t{step.tokens} * step.group, int64_t{step.requests} * sharing.most_rows);
  const int64_t units = rows / groups.unit_rows() + step.requests / 2;
  const int64_t splits = int64_t{kMaxGroupRounds} * groups.teams;
  const int64_t shared_rows = splits * groups.unit_rows() + rows;
  // A sharer's own keys give a partial result even where they are not cut. Each team adds at most one cut,
  // or two in a queue.
  const int64_t alone = capacity_for(step, tiling).partial_rows;
  const int64_t cuts = int64_t{tiling.teams} * (tiling.queued ? 2 : 1);
  const int64_t every_row = int64_t{step.tokens} * step.group + cuts * tiling.unit_rows();
  const int64_t own_rows = std::min(alone + rows, every_row);
  return {units, units + splits, shared_rows / tiling.unit_rows() + int64_t{2} * step.requests,
          std::max<int64_t>(0, own_rows + shared_rows - alone)};
}

// The planner's own arrays, sized by `capacity_for`.
struct PlannerScratch {
  int max_units = 0;
  Request* requests = nullptr;  // [requests + 1]
  Unit* units = nullptr;        // [units]
  int* item_teams = nullptr;    // [items]
  int max_items = 0;
};

template <class Threads>
class Planner {
 public:
  LATENS_HD Planner(const Step& step, const PlannerScratch& scratch, const WorkList& work)
      : step_(step), scratch_(scratch), work_(work), tiling_(work.tiling) {}

  LATENS_HD void run(const Sharing& sharing) {
    const bool is_sound = list_requests();
    if (sharing.most_rows > 0 && is_sound && PrefixFinder<Threads>(step_, scratch_.requests, sharing).run()) {
      sharers_ = sharing.sharers;
      gathered_ = sharing.gathered;
    }
    list_work();
    if (sharers_ != nullptr) return list_groups(sharing);
    if (sharing.most_rows > 0) Planner(step_, scratch_, sharing.work).share_out();  // of no items
  }

 private:
  LATENS_HD void list_work() {
    list_units();
    choose_cuts();
    count_splits();
    list_items();
    share_out();
  }

  LATENS_HD void list_groups(const Sharing& sharing) const {
    Step groups = step_;
    groups.kv_lens = sharing.lengths;
    groups.query_starts = sharing.starts;
    groups.tokens = sharing.starts[step_.requests];
    groups.mask = Mask{kUnmasked};
    groups.mode = SplitMode::kForced;
    groups.request_splits = sharing.splits;
    groups.of_groups = true;
    groups.most_tokens = groups.tokens;
    Planner planner(groups, scratch_, sharing.work);
    planner.list_requests();
    planner.list_work();
  }

  template <class Visit>
  LATENS_HD static void sweep(int count, Visit visit) {
    in_step<Threads>(count, visit);
  }

  [[nodiscard]] LATENS_HD int units_of(const Request& request) const {
    return ceil_div(request.tokens * step_.group, tiling_.unit_rows());
  }

  [[nodiscard]] LATENS_HD int tiles_of(const Item& whole) const {
    return ceil_div(whole.key_end - whole.key_begin, tiling_.tile_keys);
  }

  [[nodiscard]] LATENS_HD int team_at(int64_t position) const { return static_cast<int>(position / quota_); }

  // Returns false if requests overlap in q.
  LATENS_HD bool list_requests() {
    int64_t units = 0;
    int overlaps = 0;
    sweep(step_.requests + 1, [&](int index, bool live) {
      Request request{};
      if (live) {
        request.first_token = step_.token_start(index);
        request.tokens = std::max(0, step_.token_start(index + 1) - request.first_token);
        if (step_.token_start(index + 1) < request.first_token) overlaps = 1;
        if (request.tokens < step_.least_tokens || request.tokens > step_.most_tokens) request.tokens = 0;
        if (index < step_.requests) request.length = step_.length_of(index);
      }
      // Query starts that fall and rise again could ask for more units than there is room for.
      const int64_t first_unit = Threads::scan(units_of(request), units);
      request.first_unit = static_cast<int>(std::min<int64_t>(first_unit, scratch_.max_units));
      if (live) scratch_.requests[index] = request;
    });
    units_ = static_cast<int>(std::min<int64_t>(units, scratch_.max_units));
    return step_.query_starts == nullptr || Threads::max(overlaps) == 0;
  }

  [[nodiscard]] LATENS_HD Sharer sharer(const Item& whole) const {
    return sharers_ != nullptr && whole.leads ? sharers_[whole.request] : Sharer{};
  }

  [[nodiscard]] LATENS_HD KeyRange keys_of(const Request& request, const Item& whole) const {
    const bool may_be_tree = request.tokens <= kMaxTreeTokens;
    const int first = whole.first_position + (may_be_tree ? 0 : whole.row_begin / step_.group);
    const int last =
        may_be_tree ? request.length - 1 : whole.first_position + (whole.row_end - 1) / step_.group;
    const int held = std::min(step_.mask.keys_before(request.length), step_.max_keys);
    const int begin = std::max(step_.mask.begin(first), sharer(whole).keys);
    const int end = std::min(step_.mask.end(last), held);
    if (begin >= end) return {0, 0};
    // Whole tiles come by TMA.
    return {begin - begin % tiling_.tile_keys, std::min(round_up(end, tiling_.tile_keys), held)};
  }

  [[nodiscard]] LATENS_HD Unit make_unit(int index) const {
    const int id =
        last_at_most(step_.requests + 1, index, [&](int i) { return scratch_.requests[i].first_unit; });
    const Request request = scratch_.requests[id];
    Unit unit{};
    Item& whole = unit.whole;
    whole.request = id;
    whole.leads = id < step_.requests;
    whole.first_token = request.first_token;
    whole.first_position = request.length - request.tokens;
    whole.row_begin = (index - request.first_unit) * tiling_.unit_rows();
    whole.row_end = std::min(whole.row_begin + tiling_.unit_rows(), request.tokens * step_.group);
    const KeyRange keys = keys_of(request, whole);
    whole.key_begin = keys.begin;
    whole.key_end = keys.end;
    unit.shared_splits = sharer(whole).splits;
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
      unit.start = Threads::scan(tiles + unit.splits * tiling_.item_cost, line_);
      longest_ = std::max(longest_, tiles);
      if (live) scratch_.units[index] = unit;
    });
    longest_ = Threads::max(longest_);
  }

  // Cutting the line into equal shares balances any batch, but leaves most teams two splits to write.
  // Where lengths are alike, cutting every unit the same way ends sooner though a few teams idle.
  LATENS_HD void choose_cuts() {
    const bool balances = step_.mode == SplitMode::kBalanced && units_ > 0;
    teams_ = tiling_.teams;
    for (int per_sm = tiling_.teams_per_sm - 1; balances && per_sm > 0; --per_sm) {
      const int fewer = tiling_.teams * per_sm / tiling_.teams_per_sm;
      if (line_ < int64_t{teams_} * tiling_.least_share && units_ <= fewer) teams_ = fewer;
    }
    quota_ = std::max<int64_t>(1, ceil_div<int64_t>(line_, teams_));
    if (!balances) return;
    if (tiling_.queued) return choose_last_round();
    const int splits = std::max(1, teams_ / units_);
    const int64_t rounds = ceil_div(units_, teams_);
    const int64_t even_cost = rounds * (ceil_div(longest_, splits) + tiling_.item_cost);
    if (even_cost <= quota_ + int64_t{2} * tiling_.item_cost) even_splits_ = splits;
  }

  // A queue runs units of about one length in rounds. Those that are left over are cut to fill one or two.
  LATENS_HD void choose_last_round() {
    constexpr int kMergeTiles = 4;
    constexpr int kLeastTeams = 8;  // that share a head's keys in L2 when all heads run at once
    if (4 * line_ < int64_t{3} * units_ * (longest_ + tiling_.item_cost)) {
      // Uneven units end together if a prompt's shortest come last.
      const bool starts_short = 2 * tiles_of(scratch_.units[0].whole) <= longest_;
      if (starts_short && teams_ >= kLeastTeams) last_units_ = 2 * teams_;
      return;
    }
    const int left = units_ % teams_;
    int least_cost = longest_ - kMergeTiles;
    for (int rounds = 1; left > 0 && rounds <= 2; ++rounds) {
      const int splits = std::max(1, std::min(rounds * teams_ / left, longest_ / kLeastQueuedTiles));
      const int cost = ceil_div(left * splits, teams_) * (ceil_div(longest_, splits) + tiling_.item_cost);
      if (cost >= least_cost) continue;
      least_cost = cost;
      last_units_ = left;
      last_splits_ = splits;
    }
  }

  [[nodiscard]] LATENS_HD bool cuts_the_line() const {
    return step_.mode == SplitMode::kBalanced && even_splits_ == 0 && !tiling_.queued;
  }

  LATENS_HD static int rows_of(const Unit& unit) { return unit.whole.row_end - unit.whole.row_begin; }

  [[nodiscard]] LATENS_HD int slices_of(const Unit& unit) const {
    if (step_.of_groups || unit.shared_splits + unit.splits <= 1) return 0;
    return unit.splits + ceil_div(unit.shared_splits * rows_of(unit), tiling_.unit_rows());
  }

  LATENS_HD void count_splits() {
    int64_t counts = 0;  // items in the low half and slices in the high, to share one scan
    int64_t partials = 0;
    sweep(units_, [&](int index, bool live) {
      Unit unit = live ? scratch_.units[index] : Unit{};
      const int tiles = tiles_of(unit.whole);
      if (tiles > 0 && even_splits_ > 0) unit.splits = std::min(even_splits_, tiles);
      if (tiles > 0 && cuts_the_line()) {
        const int64_t first_tile = unit.start + tiling_.item_cost;
        unit.splits = team_at(first_tile + tiles - 1) - team_at(first_tile) + 1;
      }
      if (last_splits_ > 0) {
        if (index < last_units_) unit.splits = std::max(1, std::min(last_splits_, tiles / kLeastQueuedTiles));
      } else if (tiles > quota_ && step_.mode == SplitMode::kBalanced && tiling_.queued) {
        // Rounding up would give a few units a second round of their own.
        const int64_t shares = units_ < teams_ ? int64_t{tiles + tiling_.item_cost} * teams_ / line_
                                               : ceil_div<int64_t>(tiles, quota_);
        unit.splits = std::max(1, std::min(static_cast<int>(shares), tiles / kLeastQueuedTiles));
      }
      const int64_t slices = slices_of(unit);
      const int64_t before = Threads::scan(slices << 32 | unit.splits, counts);
      const int64_t rows = slices > 0 ? (unit.shared_splits + unit.splits) * rows_of(unit) : 0;
      const int64_t partial = counts >> 32 > 0 ? Threads::scan(rows, partials) : 0;
      unit.first_item = static_cast<int>(before);
      unit.first_slice = static_cast<int>(before >> 32);
      unit.whole.partial = slices > 0 ? static_cast<int>(partial) : kWhole;
      if (live) scratch_.units[index] = unit;
    });
    items_ = static_cast<int>(counts);
    slices_ = static_cast<int>(counts >> 32);
  }

  struct Cut {
    int team;
    int64_t first_tile;
    int64_t end_tile;
  };

  [[nodiscard]] LATENS_HD Cut cut(const Unit& unit, int unit_index, int split) const {
    const int tiles = tiles_of(unit.whole);
    if (cuts_the_line()) {
      const int64_t origin = unit.start + (tiles > 0 ? tiling_.item_cost : 0);
      const int team = team_at(origin) + split;
      return {team, std::max<int64_t>(0, team * quota_ - origin), (team + 1) * quota_ - origin};
    }
    const auto boundary = [&](int i) { return i * (tiles / unit.splits) + std::min(i, tiles % unit.splits); };
    if (tiling_.queued)
      return {last_units_ > 0 && unit_index >= last_units_ ? 1 : 0, boundary(split), boundary(split + 1)};
    const int team = even_splits_ > 0
                         ? (unit_index * even_splits_ + split) / ceil_div(units_, teams_)
                         : team_at(unit.start + boundary(split) + int64_t{split} * tiling_.item_cost);
    return {team, boundary(split), boundary(split + 1)};
  }

  LATENS_HD void list_parts(const Unit& unit, int split) const {
    const Item& whole = unit.whole;
    const Part part{
        whole.first_token, whole.row_begin, whole.row_end, whole.partial, unit.shared_splits + unit.splits,
        unit.first_slice,  slices_of(unit)};
    for (int slice = split; slice < part.slices; slice += unit.splits)
      work_.parts[part.first_slice + slice] = part;
    if (split > 0 || unit.shared_splits == 0) return;
    Gathered* gathered = gathered_ + sharer(whole).place;
    for (int token = 0; token * step_.group < rows_of(unit); ++token) {
      gathered[token] = {whole.first_token + token, whole.partial + token * step_.group, rows_of(unit)};
    }
  }

  LATENS_HD void list_items() {
    sweep(items_, [&](int index, bool live) {
      if (!live) return;
      const auto first_item = [&](int i) { return scratch_.units[i].first_item; };
      const int unit_index = items_ == units_ ? index : last_at_most(units_, index, first_item);
      const Unit unit = scratch_.units[unit_index];
      const int split = index - unit.first_item;
      const Cut keys = cut(unit, unit_index, split);
      Item item = unit.whole;
      item.key_end = static_cast<int>(
          std::min<int64_t>(item.key_end, item.key_begin + keys.end_tile * tiling_.tile_keys));
      item.key_begin += static_cast<int>(keys.first_tile) * tiling_.tile_keys;
      if (item.partial != kWhole) {
        item.partial += (unit.shared_splits + split) * rows_of(unit);
        item.leads = split == 0;
        list_parts(unit, split);
      }
      if (step_.of_groups) item.partial = split;
      work_.items[index] = item;
      scratch_.item_teams[index] = keys.team;
    });
  }

  LATENS_HD void share_out() {
    if (Threads::rank() == 0) {
      *work_.num_slices = slices_;
      *work_.counter = 0;
    }
    sweep(tiling_.teams + 1, [&](int team, bool live) {
      // The number of items that belong to earlier teams.
      const auto team_before = [&](int i) { return scratch_.item_teams[i - 1]; };
      if (live) work_.shares[team] = last_at_most(items_ + 1, team - 1, team_before);
    });
  }

  const Step& step_;
  const PlannerScratch& scratch_;
  const WorkList& work_;
  const Tiling& tiling_;
  const Sharer* sharers_ = nullptr;  // set where the step has groups
  Gathered* gathered_ = nullptr;
  int teams_ = 0;  // that get work
  int units_ = 0;
  int items_ = 0;
  int slices_ = 0;
  int longest_ = 0;      // in key tiles
  int even_splits_ = 0;  // set where every unit is cut alike
  int last_units_ = 0;   // the first few, which a queue runs last
  int last_splits_ = 0;
  int64_t line_ = 0;   // the cost of all units
  int64_t quota_ = 1;  // a team's share of it
};

}  // namespace latens
