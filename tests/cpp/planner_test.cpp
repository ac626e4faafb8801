// The planner on one thread, against random steps. A GPU runs the same source.
#include "problems/attention/planner.h"

#include <gtest/gtest.h>

#include <array>
#include <climits>
#include <numeric>
#include <random>
#include <vector>

#include "problems/attention/problem.h"

namespace latens {
namespace {

// Arrays of exactly their capacity, each followed by a guard that must stay as it is.
class Memory {
 public:
  template <class T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(arrays_.emplace_back(count * sizeof(T) + kGuard, 0xFF).data());
  }

  [[nodiscard]] bool intact() const {
    return std::ranges::all_of(arrays_, [](const auto& bytes) {
      return std::count(bytes.end() - kGuard, bytes.end(), 0xFF) == kGuard;
    });
  }

 private:
  static constexpr int kGuard = 2048;
  std::vector<std::vector<uint8_t>> arrays_;
};

struct Case {
  Tiling tiling;
  Step step;
  std::vector<int> kv_lens;
  std::vector<int> kv_starts{};
  std::vector<int> query_starts;
  std::vector<int> splits{};
  std::vector<int> pages{};  // [requests, columns], where prefixes are to be shared
  int page_size = 1;
  Tiling group_tiling{};
};

struct Planned {
  std::vector<int> shares;
  std::vector<Item> items;
  std::vector<Part> parts;
  std::vector<Item> group_items;
  std::vector<Gathered> gathered;
  int64_t partial_rows;
};

Planned plan(const Case& given) {
  Step step = given.step;
  step.kv_lens = given.kv_lens.data();
  step.kv_starts = given.kv_starts.empty() ? nullptr : given.kv_starts.data();
  step.query_starts = given.query_starts.data();
  step.request_splits = given.splits.empty() ? nullptr : given.splits.data();
  Capacity capacity = capacity_for(step, given.tiling);
  Capacity groups{};
  Sharing sharing;
  if (!given.pages.empty()) {
    sharing = {.most_rows = std::min(given.tiling.unit_rows(), given.group_tiling.tile_rows / 2),
               .pages = {given.pages.data(), std::ssize(given.pages) / step.requests},
               .page_size = given.page_size,
               .work = {given.group_tiling}};
    groups = capacity_for(step, given.tiling, sharing);
  }
  Memory memory;
  const auto list_of = [&](const Tiling& tiling, int64_t items, int64_t slices) {
    return WorkList{.tiling = tiling,
                    .shares = memory.take<int>(tiling.teams + 1),
                    .items = memory.take<Item>(items),
                    .num_slices = memory.take<int>(1),
                    .parts = memory.take<Part>(slices),
                    .counter = memory.take<unsigned>(1)};
  };
  const WorkList work = list_of(given.tiling, capacity.items, capacity.slices + groups.slices);
  sharing.work = list_of(given.group_tiling, groups.items, 0);
  sharing.sharers = memory.take<Sharer>(step.requests);
  sharing.gathered = memory.take<Gathered>(step.tokens);
  for (int** array : {&sharing.marks, &sharing.starts, &sharing.lengths, &sharing.splits})
    *array = memory.take<int>(step.requests + 1);
  const int64_t units = std::max(capacity.units, groups.units);
  const PlannerScratch scratch{static_cast<int>(units), memory.take<Request>(step.requests + 1),
                               memory.take<Unit>(units),
                               memory.take<int>(std::max(capacity.items, groups.items))};
  Planner<OneThread>(step, scratch, work).run(sharing);

  EXPECT_TRUE(memory.intact());
  const auto items_of = [](const WorkList& list) {
    EXPECT_EQ(*list.counter, 0);
    EXPECT_EQ(list.shares[0], 0);
    EXPECT_TRUE(std::is_sorted(list.shares, list.shares + list.tiling.teams + 1));
    return std::vector(list.items, list.items + list.shares[list.tiling.teams]);
  };
  return {{work.shares, work.shares + work.tiling.teams + 1},
          items_of(work),
          {work.parts, work.parts + *work.num_slices},
          sharing.most_rows > 0 ? items_of(sharing.work) : std::vector<Item>(),
          {sharing.gathered, sharing.gathered + step.tokens},
          capacity.partial_rows + groups.partial_rows};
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

// Requests copy the start of an earlier one's pages, which nests, and now and then one page from further on.
void add_pages(Case& made, Random& random) {
  made.group_tiling = {random.among({32, 128}), 1, random.among({64, 128}), random.among({1, 16, 132}), 1};
  made.group_tiling.queued = random.between(0, 1) == 0;
  made.page_size = random.among({16, 100, 1024});
  const int columns = ceil_div(made.step.max_keys, made.page_size) + 1;
  made.pages.resize(static_cast<std::size_t>(made.step.requests) * columns);
  std::iota(made.pages.begin(), made.pages.end(), 0);
  for (int request = 1; request < made.step.requests; ++request) {
    const int* source = &made.pages[random.between(0, request - 1) * columns];
    int* own = &made.pages[request * columns];
    std::copy_n(source, random.among({0, columns / 8, random.between(0, columns), columns}), own);
    const int stray = random.between(0, columns - 1);
    if (random.between(0, 3) == 0) own[stray] = source[stray];
  }
}

Case random_case(Random& random, SplitMode mode) {
  Case made;
  made.tiling = {random.among({8, 16, 64}), random.between(1, 4), random.among({16, 64, 128}),
                 random.among({1, 2, 7, 132}), random.between(1, 4)};
  made.tiling.queued = random.between(0, 2) == 0;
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
  if (mode == SplitMode::kBalanced && !step.mask.has_window() && random.between(0, 3) > 0)
    add_pages(made, random);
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
    // The row of q into which each partial row is merged, and then -1 once it is written.
    std::vector<int> merged_into;
    for (int slice = 0; slice < std::ssize(planned.parts); ++slice) {
      const Part& part = planned.parts[slice];
      ASSERT_TRUE(part.first_slice <= slice && slice < part.first_slice + part.slices);
      ASSERT_EQ(part.partial, planned.parts[part.first_slice].partial);
      if (slice != part.first_slice) continue;
      ASSERT_EQ(part.partial, merged_into.size());
      for (int split = 0; split < part.splits; ++split) {
        for (int row = part.row_begin; row < part.row_end; ++row) {
          merged_into.push_back(part.first_token * group + row);
          writes.at(merged_into.back()) += split == 0 ? 1 : 0;
        }
      }
    }
    ASSERT_LE(merged_into.size(), planned.partial_rows);
    for (const Item& item : planned.group_items) {
      ASSERT_EQ(item.key_begin % given.group_tiling.tile_keys, 0);
      for (int row = item.row_begin; row < item.row_end; ++row) {
        const Gathered& token = planned.gathered.at(item.first_token + row / group);
        const int index = token.token * group + row % group;
        ASSERT_EQ(
            std::exchange(merged_into.at(token.partial + item.partial * token.stride + row % group), -1),
            index);
        ASSERT_EQ(std::exchange(reached[index].second, item.key_end), item.key_begin);
        if (row % group > 0) continue;
        const auto request =
            std::ranges::upper_bound(given.query_starts, token.token) - given.query_starts.begin() - 1;
        const int64_t columns = std::ssize(given.pages) / given.step.requests;
        for (int page = item.key_begin / given.page_size; page * given.page_size < item.key_end; ++page)
          ASSERT_EQ(given.pages[request * columns + page], given.pages[item.request * columns + page]);
      }
    }
    for (const Item& item : planned.items) {
      ASSERT_EQ(item.key_begin % given.tiling.tile_keys, 0);
      ASSERT_EQ(item.first_token, given.query_starts[item.request]);
      ASSERT_LE(item.row_end - item.row_begin, given.tiling.unit_rows());
      for (int row = item.row_begin; row < item.row_end; ++row) {
        const int index = item.first_token * group + row;
        if (item.partial == kWhole) {
          ++writes.at(index);
        } else {
          ASSERT_EQ(std::exchange(merged_into.at(item.partial + row - item.row_begin), -1), index);
        }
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
    EXPECT_EQ(merged_into, std::vector(merged_into.size(), -1));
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
    if (given.step.mode != SplitMode::kBalanced || given.tiling.queued) return;
    const Tiling& tiling = given.tiling;
    const Planned planned = plan(given);
    std::vector<int64_t> costs(tiling.teams);
    int64_t unsplit_cost = 0;
    for (int team = 0; team < tiling.teams; ++team) {
      for (int index = planned.shares[team]; index < planned.shares[team + 1]; ++index) {
        const Item& item = planned.items[index];
        const int tiles = ceil_div(item.key_end - item.key_begin, tiling.tile_keys);
        costs[team] += tiles + tiling.item_cost;
        unsplit_cost += tiles + (item.partial == kWhole || item.leads ? tiling.item_cost : 0);
      }
    }
    EXPECT_LE(std::ranges::max(costs), ceil_div<int64_t>(unsplit_cost, tiling.teams) + 2 * tiling.item_cost);
  });
}

TEST(Planner, AQueueSplitsOnlyWhatIsLongerThanAShare) {
  const Case given{.tiling = {.tile_rows = 128, .tile_keys = 128, .teams = 4, .queued = true},
                   .step = {.requests = 3, .tokens = 3, .max_keys = 8192, .group = 1},
                   .kv_lens = {30 * 128, 10 * 128, 0},
                   .query_starts = {0, 1, 2, 3}};
  std::vector<int> tiles;
  for (const Item& item : plan(given).items) tiles.push_back((item.key_end - item.key_begin) / 128);
  EXPECT_EQ(tiles, (std::vector{10, 10, 10, 10, 0}));
}

TEST(Planner, AQueueCutsWhatIsLeftOverFromWholeRounds) {
  const Case given{.tiling = {.tile_rows = 128, .tile_keys = 128, .teams = 4, .queued = true},
                   .step = {.requests = 5, .tokens = 5, .max_keys = 8192, .group = 1},
                   .kv_lens = std::vector(5, 40 * 128),
                   .query_starts = {0, 1, 2, 3, 4, 5}};
  const Planned planned = plan(given);
  std::vector<int> tiles;
  tiles.reserve(planned.items.size());
  for (const Item& item : planned.items) tiles.push_back((item.key_end - item.key_begin) / 128);
  EXPECT_EQ(tiles, (std::vector{10, 10, 10, 10, 40, 40, 40, 40}));
  EXPECT_EQ(planned.shares[1], 4);
}

TEST(Planner, EachGroupReadsItsLongestCommonPagesOnce) {
  // All begin with one system prompt. Requests 0, 2 and 5 go on to one document, and 1 and 4 to another.
  constexpr int kColumns = 40;
  Case given{.tiling = {.tile_rows = 16, .tile_keys = 64, .teams = 4},
             .step = {.requests = 6, .tokens = 6, .max_keys = kColumns * 128, .group = 4},
             .kv_lens = std::vector(6, kColumns * 128),
             .query_starts = {0, 1, 2, 3, 4, 5, 6},
             .page_size = 128,
             .group_tiling = {.tile_rows = 128, .tile_keys = 128, .teams = 16}};
  for (const auto [own, document, pages] :
       std::vector<std::array<int, 3>>{{1, 7, 35}, {2, 8, 9}, {3, 7, 35}, {4, 9, 0}, {5, 8, 9}, {6, 7, 33}}) {
    for (int page = 0; page < kColumns; ++page)
      given.pages.push_back(100 * (page < 3 ? 0 : page < pages ? document : own) + page);
  }
  const Planned planned = plan(given);
  std::array<int, 6> shared{};
  std::array<int, 6> own{};
  for (const Item& item : planned.group_items)
    shared.at(item.request) += (item.key_end - item.key_begin) / 128;
  for (const Item& item : planned.items) own.at(item.request) += item.key_end - item.key_begin;
  EXPECT_EQ(shared, (std::array{33, 9, 0, 0, 0, 0}));
  EXPECT_EQ(own, (std::array{7 * 128, 31 * 128, 7 * 128, 40 * 128, 31 * 128, 7 * 128}));
}

TEST(Planner, GroupsAreFoundWhereTheirPagesShareHashBuckets) {
  constexpr int kGroups = 500;
  Case given{.tiling = {.tile_rows = 16, .tile_keys = 64, .teams = 4},
             .step = {.requests = 2 * kGroups, .tokens = 2 * kGroups, .max_keys = 512, .group = 1},
             .kv_lens = std::vector(2 * kGroups, 512),
             .query_starts = {0},
             .page_size = 256,
             .group_tiling = {.tile_rows = 128, .tile_keys = 128, .teams = 16}};
  for (int request = 0; request < 2 * kGroups; ++request) {
    const int group = request % kGroups;
    given.pages.insert(given.pages.end(), {group * group, kGroups * kGroups + request});
    given.query_starts.push_back(request + 1);
  }
  std::vector<int> leaders;
  for (const Item& item : plan(given).group_items) leaders.push_back(item.request);
  std::vector<int> expected(kGroups);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(leaders, expected);
}

TEST(Planner, AWindowSkipsTheTilesOutsideIt) {
  for_random_cases([](const Case& given, Random&) {
    for (const Item& item : plan(given).items) {
      ASSERT_LT(item.key_end - item.key_begin,
                given.step.mask.window + kMaxTreeTokens + 2 * given.tiling.tile_keys);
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
    alone.tiling.teams = 3;
    EXPECT_EQ(cuts_of(alone, 0), cuts_of(given, request));
  });
}

}  // namespace
}  // namespace latens
