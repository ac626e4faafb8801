// Split-KV by a static schedule: a work list that needs no planner, for requests of one token and about one
// length. Each is cut alike, and the pieces go round-robin to the teams, so a request can list its own.
#pragma once

#include "problems/attention/planner.h"

namespace latens {

struct StaticSchedule {
  WorkList work;
  int group = 0;
  int max_keys = 0;
  int splits = 0;       // none where the planner would do much better
  int most_splits = 0;  // which, unlike `splits`, never falls as the keys grow

  StaticSchedule() = default;
  StaticSchedule(const Step& step, const Tiling& tiling) : group(step.group), max_keys(step.max_keys) {
    if (step.mode != SplitMode::kBalanced || tiling.queued || group > tiling.unit_rows()) return;
    const int tiles = std::max(1, ceil_div(step.max_keys, tiling.tile_keys));
    const int room = tiling.teams / step.tokens;
    const int worthwhile = std::min(room, tiles / std::max(tiling.least_share, 1));
    most_splits = std::clamp(std::max(room / tiling.teams_per_sm, worthwhile), 1, tiles);
    const int each = ceil_div(tiles, most_splits);
    const int64_t cost = int64_t{ceil_div(step.tokens, tiling.teams)} * (each + tiling.item_cost);
    const auto quota = ceil_div<int64_t>(int64_t{step.tokens} * (tiles + tiling.item_cost), tiling.teams);
    const int64_t slack = quota / 16 + int64_t{2} * tiling.item_cost + tiling.least_share;
    if (step.tokens == 1 || cost <= quota + slack) splits = ceil_div(tiles, each);
  }

  [[nodiscard]] Capacity capacity(int tokens) const {
    const int64_t items = int64_t{tokens} * most_splits;
    const int64_t slices = most_splits > 1 ? items : 0;
    return {0, items, slices, slices * group};
  }

  template <class Threads>
  LATENS_HD void list(int token, int tokens, int keys, bool is_padding) const {
    const Tiling& tiling = work.tiling;
    const int items = tokens * splits;
    const auto share = [&](int team) {
      return team * (items / tiling.teams) + smaller(team, items % tiling.teams);
    };
    keys = smaller(keys, max_keys);  // repeated entries can ask for more than the scratch was laid out for
    const int split_keys = round_up(ceil_div(keys, splits), tiling.tile_keys);
    const int first = token * splits;
    for (int split = Threads::rank(); split < splits; split += Threads::size()) {
      const int piece = first + split;
      Item item{};
      item.request = token;
      item.leads = split == 0 && !is_padding;
      item.first_token = token;
      item.first_position = keys - 1;
      item.partial = splits > 1 ? piece * group : kWhole;
      item.row_end = group;
      item.key_begin = split * split_keys < keys ? split * split_keys : 0;
      item.key_end = split * split_keys < keys ? smaller(item.key_begin + split_keys, keys) : 0;
      work.items[share(piece % tiling.teams) + piece / tiling.teams] = item;
      if (splits > 1) work.parts[piece] = {token, 0, group, first * group, splits, first, splits};
    }
    for (int team = Threads::rank(); token == 0 && team <= tiling.teams; team += Threads::size()) {
      work.shares[team] = share(team);
      if (team == 0) *work.num_slices = splits > 1 ? items : 0;
    }
  }
};

}  // namespace latens
