// Attention to selected keys, as dense attention: each token becomes a request of its own, whose page table
// lists the selected keys that it sees.
#pragma once

#include "problems/attention/problem.h"
#include "problems/attention/static_schedule.h"

namespace latens {

inline constexpr int kMaxSelectedKeys = 1 << 18;

// A call's `blocks` or `tokens`, and a slice of its tokens.
struct Selection {
  Rows entries;   // int32 [tokens, lists, k]
  int lists = 1;  // of a token: one for each KV head, or one for all
  int k = 0;
  int block = 1;  // keys that an entry stands for
  Step step{};
  int first_token = 0;
  int tokens = 0;

  // These two count tokens within the slice.
  [[nodiscard]] LATENS_HD const int* list_of(int token, int list) const {
    return reinterpret_cast<const int*>(entries.at(first_token + token, list));
  }

  [[nodiscard]] LATENS_HD Item item_of(int token) const { return step.item_of(first_token + token); }
};

// Whether a query sees exactly the keys before some point, so that a mask cuts at most one of its blocks.
LATENS_HD bool is_plain(const Problem& problem, const Mask& mask) {
  return !problem.has_tree() && !mask.has_window() && mask.period.value == mask.interleave.value;
}

// A slice's tokens as a batch.
struct TokenBatch {
  Runs runs;
  Divisor block_runs{1};
  int columns = 0;
  int* table = nullptr;    // [tokens, lists, columns]
  int* lengths = nullptr;  // [tokens, lists]
  int* starts = nullptr;   // [tokens + 1]
  int* splits = nullptr;   // [tokens], where requests have their own
  StaticSchedule static_schedule;
};

// Fills one row of the table. Runs keep the selection's order, but the one that the mask cuts goes last.
template <class Threads>
LATENS_HD void list_selected(const Problem& problem, const Selection& selection, const TokenBatch& batch,
                             int token, int list) {
  constexpr int kEach = 4;  // reads that a thread has under way
  constexpr int kNone = -1;
  const int* entries = selection.list_of(token, list);
  const auto candidate = [&](int first, int i) {
    return batch.block_runs.divide(first + kEach * Threads::rank() + i);
  };
  int keys[kEach];
  const auto read_entries = [&](int first) {
    for (int i = 0; i < kEach; ++i) {
      const int entry = candidate(first, i).quotient;
      keys[i] = entry < selection.k ? entries[entry] : kNone;
    }
  };
  read_entries(0);  // while the lengths are on their way
  const Item item = selection.item_of(token);
  const int end = problem.visible(item, item.row_begin).end;
  const int run = batch.runs.keys.value;
  const int candidates = selection.k * batch.block_runs.value;
  const int64_t row = int64_t{token} * selection.lists + list;
  int* table = batch.table + row * batch.columns;
  const auto key_of = [&](int entry, int part) {
    const int64_t position = int64_t{entry} * selection.block + part * run;
    if (position < 0 || position >= kMaxPositions) return kNone;
    if (is_plain(problem, problem.mask)) return position < end ? static_cast<int>(position) : kNone;
    const int key = problem.mask.keys_before(static_cast<int>(position));
    return problem.mask.position_of(key) == position && problem.sees(item, item.row_begin, key) ? key : kNone;
  };

  int64_t count = 0;
  int cut = kNone;
  for (int first = 0; first < candidates; first += kEach * Threads::size()) {
    if (first > 0) read_entries(first);
    int runs[kEach];
    for (int i = 0; i < kEach; ++i) keys[i] = key_of(keys[i], candidate(first, i).remainder);
    for (int i = 0; i < kEach; ++i)
      runs[i] = keys[i] != kNone ? batch.runs.number(problem.place_of(item.request, keys[i])) : kNone;
    int whole = 0;
    for (int i = 0; i < kEach; ++i) {
      if (keys[i] != kNone && keys[i] + run > end) {
        cut = runs[i];
        runs[i] = kNone;
      }
      whole += runs[i] != kNone ? 1 : 0;
    }
    int64_t column = Threads::scan(whole, count);
    for (const int number : runs) {
      if (number != kNone && column < batch.columns) table[column++] = number;
    }
  }
  if (run > 1) cut = Threads::max(cut);

  // Only repeated entries can overfill a row.
  const int columns = smaller(static_cast<int>(count), batch.columns);
  const bool has_cut = cut != kNone && columns < batch.columns;
  const int length = columns * run + (has_cut ? end % run : 0);
  if (list == 0 && batch.static_schedule.splits > 0) {
    const int longest =
        selection.lists == 1 ? length : smaller(larger(end, 0), selection.k * selection.block);
    batch.static_schedule.list<Threads>(token, selection.tokens, longest, item.row_end == 0);
  }
  if (Threads::rank() != 0) return;
  if (has_cut) table[columns] = cut;
  batch.lengths[row] = length;
  if (list > 0 || batch.static_schedule.splits > 0) return;
  const int used = larger(selection.step.token_start(selection.step.requests) - selection.first_token, 0);
  batch.starts[token + 1] = smaller(token + 1, used);
  if (token == 0) batch.starts[0] = 0;
  if (batch.splits != nullptr) batch.splits[token] = selection.step.request_splits[item.request];
}

}  // namespace latens
