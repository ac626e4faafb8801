// The planner on one thread, against random steps. A GPU runs the same source.
#include "schedule/planner.h"

#include <gtest/gtest.h>

#include <array>
#include <climits>
#include <random>
#include <vector>

#include "schedule/problem.h"

namespace latens {
namespace {

// An array of exactly its capacity, followed by a guard that must stay as it is.
template <class T>
class Guarded {
 public:
  explicit Guarded(int64_t count) : end_(count * sizeof(T)), bytes_(end_ + 64 * sizeof(T), 0xFF) {}
  T* data() { return reinterpret_cast<T*>(bytes_.data()); }
  [[nodiscard]] bool intact() const {
    return std::all_of(bytes_.begin() + end_, bytes_.end(), [](uint8_t byte) { return byte == 0xFF; });
  }

 private:
  int64_t end_;
  std::vector<uint8_t> bytes_;
};

struct Case {
  Geometry geometry;
  Step step;
  std::vector<int> kv_lens;
  std::vector<int> kv_starts{};
  std::vector<int> query_starts;
  std::vector<int> splits{};
};

struct Planned {
  std::vector<int> shares;
  std::vector<Item> items;
  std::vector<Part> parts;
};

Planned plan(const Case& given) {
  Step step = given.step;
  step.kv_lens = given.kv_lens.data();
  step.kv_starts = given.kv_starts.empty() ? nullptr : given.kv_starts.data();
  step.query_starts = given.query_starts.data();
  step.request_splits = given.splits.empty() ? nullptr : given.splits.data();
  const Capacity capacity = capacity_for(step, given.geometry);
  const int teams = given.geometry.teams;
  Guarded<Request> requests(step.requests + 1);
  Guarded<Unit> units(capacity.units);
  Guarded<int> item_teams(capacity.items);
  Guarded<int> shares(teams + 1);
  Guarded<Item> items(capacity.items);
  Guarded<Part> parts(capacity.slots);
  int slots = -1;
  const PlannerScratch scratch{static_cast<int>(capacity.units), requests.data(), units.data(),
                               item_teams.data()};
  std::array counters{-1, -1};
  const WorkList work{given.geometry, static_cast<int>(capacity.slots),
                      shares.data(),  items.data(),
                      &slots,         parts.data(),
                      nullptr,        nullptr,
                      counters.data()};
  Planner<OneThread>(step, scratch, work).run();

  const int count = shares.data()[teams];
  EXPECT_TRUE(requests.intact() && units.intact() && item_teams.intact());
  EXPECT_TRUE(shares.intact() && items.intact() && parts.intact());
  EXPECT_EQ(counters, (std::array{0, 0}));
  EXPECT_LE(count, capacity.items);
  EXPECT_LE(slots, capacity.slots);
  EXPECT_EQ(shares.data()[0], 0);
  EXPECT_TRUE(std::is_sorted(shares.data(), shares.data() + teams + 1));
  return {{shares.data(), shares.data() + teams + 1},
          {items.data(), items.data() + count},
          {parts.data(), parts.data() + slots}};
}

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(engine_); }
  int among(std::initializer_list<int> values) {
    return values.begin()[between(0, static_cast<int>(values.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

Case random_case(Random& random, SplitMode mode) {
  Case made;
  made.geometry = {random.among({8, 16, 64}), random.between(1, 4), random.among({16, 64, 128}),
                   random.among({1, 2, 7, 132}), random.between(1, 4)};
  made.geometry.queued = random.between(0, 2) == 0;
  Step& step = made.step;
  step.mode = mode;
  step.requests = random.among({1, 2, 5, 40, 300});
  step.max_keys = random.among({0, 1, 100, 8192, 200000});
  step.group = random.among({1, 3, 16, 128});
  const bool causal = random.between(0, 3) > 0;
  const int world = random.among({1, 1, 3});
  const int interleave = random.among({1, 50});
  step.mask = {causal, causal ? random.among({1, 100, 3000, kMaxPositions}) : kMaxPositions,
               Divisor(world * interleave), Divisor(interleave), random.between(0, world - 1) * interleave};
  step.splits = random.between(1, 32);
  const bool alike = random.between(0, 3) == 0;
  const bool splits_differ = mode == SplitMode::kForced && random.between(0, 1) == 1;
  made.query_starts = {0};
  for (int request = 0; request < step.requests; ++request) {
    const int keys =
        random.among({0, std::min(1, step.max_keys), random.between(0, step.max_keys), step.max_keys});
    made.kv_lens.push_back(alike ? step.max_keys : keys);
    made.query_starts.push_back(made.query_starts.back() +
                                (alike ? 1 : random.among({0, 1, 1, 4, step.requests > 5 ? 19 : 300})));
    if (splits_differ) made.splits.push_back(random.between(1, step.splits));
  }
  step.tokens = std::max(1, made.query_starts.back() + random.among({0, 0, 5}));
  return made;
}

// Calls `check` on many cases in each mode, and names the first that fails.
void for_random_cases(auto check) {
  for (const SplitMode mode : {SplitMode::kBalanced, SplitMode::kForced, SplitMode::kInvariant}) {
    for (int seed = 0; seed < 200 && !testing::Test::HasFailure(); ++seed) {
      SCOPED_TRACE(testing::Message() << "mode " << static_cast<int>(mode) << ", seed " << seed);
      Random random(seed);
      check(random_case(random, mode), random);
    }
  }
}

// The keys that each row of q sees, straight from the API's rule, or {0, 0}. Padding sees none.
std::vector<std::pair<int, int>> visible_keys(const Case& given) {
  const Step& step = given.step;
  const Mask& mask = step.mask;
  std::vector<int> held;
  for (int position = 0; position < step.max_keys; ++position) {
    const int interleave = mask.interleave.value;
    if (position / interleave % (mask.period.value / interleave) == mask.offset / interleave)
      held.push_back(position);
  }
  const auto below = [&](int position) {
    return static_cast<int>(std::ranges::lower_bound(held, position) - held.begin());
  };
  std::vector<std::pair<int, int>> keys(static_cast<std::size_t>(step.tokens) * step.group);
  for (int request = 0; request < step.requests; ++request) {
    const int end = given.query_starts[request + 1];
    for (int token = given.query_starts[request]; token < end; ++token) {
      const int after_last = given.kv_lens[request] - (mask.causal ? end - 1 - token : 0);
      const std::pair seen{below(after_last - mask.window), below(after_last)};
      if (seen.first < seen.second) std::fill_n(&keys[token * step.group], step.group, seen);
    }
  }
  return keys;
}

TEST(Planner, EveryRowMeetsEachVisibleKeyOnceAndIsWrittenOnce) {
  for_random_cases([](const Case& given, Random&) {
    const int group = given.step.group;
    const Planned planned = plan(given);
    const auto expected = visible_keys(given);
    Problem problem;
    problem.tokens = given.step.tokens;
    problem.group = group;
    problem.by_group = Divisor(group);
    problem.mask = given.step.mask;
    std::vector<std::pair<int, int>> reached(expected.size());
    std::vector<int> writes(expected.size());
    int next_slot = 0;
    for (const Item& item : planned.items) {
      ASSERT_EQ(item.key_begin % given.geometry.tile_keys, 0);
      ASSERT_EQ(item.first_token, given.query_starts[item.request]);
      ASSERT_LE(item.row_end - item.row_begin, given.geometry.unit_rows());
      bool last = true;  // of its unit's splits, whose merge writes the rows
      if (item.slot != kNoSlot) {
        ASSERT_EQ(item.slot, next_slot++);
        const Part& part = planned.parts.at(item.slot);
        ASSERT_EQ(std::tie(part.first_token, part.row_begin, part.row_end),
                  std::tie(item.first_token, item.row_begin, item.row_end));
        ASSERT_EQ(item.slot == part.first_slot, item.leads == 1);
        ASSERT_LT(item.key_begin, item.key_end);
        last = item.slot == part.first_slot + part.count - 1;
      }
      for (int row = item.row_begin; row < item.row_end; ++row) {
        const int index = item.first_token * group + row;
        writes.at(index) += last ? 1 : 0;
        const auto [begin, end] = problem.visible(item, row);
        // The rule from a key's side must agree, on both sides of both ends.
        for (const int key : {begin - 1, begin, end - 1, end}) {
          if (key < item.key_begin) continue;
          ASSERT_TRUE(problem.rows_seeing(item, key).holds(row) == (begin <= key && key < end))
              << "row " << index;
        }
        if (begin >= end) continue;
        auto& [first, next] = reached[index];
        if (next == 0) first = next = begin;
        ASSERT_TRUE(next == begin) << "row " << index;
        next = end;
      }
    }
    EXPECT_EQ(next_slot, planned.parts.size());
    EXPECT_EQ(reached, expected);
    EXPECT_EQ(writes, std::vector(writes.size(), 1));
  });
}

TEST(Planner, GarbageLengthsStayWithinCapacitiesAndTensors) {
  for_random_cases([](Case given, Random& random) {
    const Step& step = given.step;
    for (int& keys : given.kv_lens) keys = random.among({INT_MIN, -1, keys, INT_MAX});
    for (int& start : given.query_starts) start = random.among({INT_MIN, 0, start, step.tokens, INT_MAX});
    if (random.between(0, 2) == 0) {
      given.kv_starts = given.kv_lens;
      given.kv_starts.push_back(INT_MAX);
    }
    for (const Item& item : plan(given).items) {
      if (!given.kv_starts.empty() && item.key_end > 0) {
        ASSERT_LE(std::clamp(given.kv_starts[item.request], 0, step.max_keys) + item.key_end, step.max_keys);
      }
      ASSERT_TRUE(0 <= item.key_begin && item.key_begin <= item.key_end && item.key_end <= step.max_keys);
      ASSERT_TRUE(item.request < step.requests || item.key_end == 0);
      ASSERT_TRUE(0 <= item.first_token && 0 <= item.row_begin && item.row_begin < item.row_end);
      ASSERT_LE(item.row_end, (step.tokens - item.first_token) * step.group);
    }
  });
}

TEST(Planner, NoTeamGetsMuchMoreThanItsShare) {
  for_random_cases([](const Case& given, Random&) {
    if (given.step.mode != SplitMode::kBalanced || given.geometry.queued) return;
    const Geometry& geometry = given.geometry;
    const Planned planned = plan(given);
    std::vector<int64_t> costs(geometry.teams);
    int64_t unsplit_cost = 0;
    for (int team = 0; team < geometry.teams; ++team) {
      for (int index = planned.shares[team]; index < planned.shares[team + 1]; ++index) {
        const Item& item = planned.items[index];
        const int tiles = ceil_div(item.key_end - item.key_begin, geometry.tile_keys);
        costs[team] += tiles + geometry.item_cost;
        unsplit_cost += tiles + (item.slot == kNoSlot || item.leads ? geometry.item_cost : 0);
      }
    }
    EXPECT_LE(std::ranges::max(costs),
              ceil_div<int64_t>(unsplit_cost, geometry.teams) + 2 * geometry.item_cost);
  });
}

TEST(Planner, AQueueSplitsOnlyWhatIsLongerThanAShare) {
  const Case given{.geometry = {.tile_rows = 128, .tile_keys = 128, .teams = 4, .queued = true},
                   .step = {.requests = 3, .tokens = 3, .max_keys = 8192, .group = 1},
                   .kv_lens = {30 * 128, 10 * 128, 0},
                   .query_starts = {0, 1, 2, 3}};
  std::vector<int> tiles;
  for (const Item& item : plan(given).items) tiles.push_back((item.key_end - item.key_begin) / 128);
  EXPECT_EQ(tiles, (std::vector{10, 10, 10, 10, 0}));
}

TEST(Planner, AWindowSkipsTheTilesOutsideIt) {
  for_random_cases([](const Case& given, Random&) {
    for (const Item& item : plan(given).items) {
      ASSERT_LT(item.key_end - item.key_begin,
                given.step.mask.window + kMaxTreeTokens + given.geometry.tile_keys);
    }
  });
}

TEST(Planner, InvariantModeCutsARequestAlikeInAnyBatch) {
  for_random_cases([](const Case& given, Random& random) {
    if (given.step.mode != SplitMode::kInvariant) return;
    const auto cuts_of = [](const Case& batch, int request) {
      std::vector<std::array<int, 4>> cuts;
      for (const Item& item : plan(batch).items) {
        if (item.request == request)
          cuts.push_back({item.row_begin, item.row_end, item.key_begin, item.key_end});
      }
      return cuts;
    };
    const int request = random.between(0, given.step.requests - 1);
    Case alone = given;
    alone.kv_lens = {given.kv_lens[request]};
    alone.query_starts = {0, given.query_starts[request + 1] - given.query_starts[request]};
    alone.step.requests = 1;
    alone.step.tokens = alone.query_starts[1] + 1;
    alone.step.max_keys = alone.kv_lens[0];
    alone.geometry.teams = 3;
    EXPECT_EQ(cuts_of(alone, 0), cuts_of(given, request));
  });
}

}  // namespace
}  // namespace latens
