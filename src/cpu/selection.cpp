#include "cpu/selection.h"

#include <omp.h>

#include <algorithm>
#include <functional>
#include <vector>

#include "cpu/build.h"
#include "formats/run.h"

namespace latens::cpu {
namespace {

constexpr int64_t kParallelScores = 1 << 14;  // with fewer, waking threads costs more than it saves

const char* why_not(const Scoring& scoring) {
  return scoring.cache.a.dim <= kMaxDim ? nullptr : "it takes dimensions up to 4096";
}

ScoringTiling tiling(const Scoring& scoring) {
  constexpr int kRows = 256;  // that share the decoding of a key
  const int rows = scoring.sums_heads ? round_up(kRows, scoring.group) : kRows;
  return {scoring.group, rows, scoring.block.value, 4 * kTileKeys, 8 * omp_get_max_threads()};
}

void run(const Scoring& scoring, Stream /*stream*/) {
  struct alignas(64) Line {
    Run values;
  };
  const auto& build = chosen_table<ScoringBuild>();
  const int64_t tasks = scoring.first_tasks[scoring.requests];
  const int threads = static_cast<int>(std::clamp<int64_t>(tasks, 1, omp_get_max_threads()));
  const int64_t lines = ceil_div<int64_t>(build.room(scoring), kRun);
  std::vector<Line> rooms(threads * lines);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t index = 0; index < tasks; ++index) {
    build.score(scoring, scoring.task(index), rooms[omp_get_thread_num() * lines].values.at);
  }
}

template <class Visit>
void for_each_row(int tokens, int heads, int columns, Visit visit) {
  const int64_t rows = int64_t{tokens} * heads;
#pragma omp parallel for schedule(static, 1) if (rows > 1 && rows * columns >= kParallelScores)
  for (int64_t row = 0; row < rows; ++row)
    visit(static_cast<int>(row / heads), static_cast<int>(row % heads));
}

// One pass that keeps the entries above the k-th best so far, and thins them when their buffer is full.
void rank_row(const Ranking& ranking, const float* scores, int length, int* out) {
  constexpr int kLeastRoom = 64;
  const int k = ranking.k;
  const int room = std::max(2 * k, kLeastRoom);
  uint64_t entries[2 * kMaxK];  // a rank, and below it the inverted index, so that the lower wins a tie
  int count = 0;
  uint32_t bar = kNeverTaken;
  const auto thin = [&] {
    std::nth_element(entries, entries + k - 1, entries + count, std::greater());
    bar = static_cast<uint32_t>(entries[k - 1] >> 32);
    count = k;
  };
  for (int first = 0; first < length; first += kRun) {
    const int end = std::min(first + kRun, length);
    if (end - first == kRun && !ranking.keeps(first, length) && !ranking.keeps(end - 1, length)) {
      uint32_t best = kNeverTaken;
      LATENS_LANES
      for (int i = 0; i < kRun; ++i) best = std::max(best, rank_of(scores[first + i]));
      if (best <= bar) continue;
    }
    for (int index = first; index < end; ++index) {
      const uint32_t rank = ranking.keeps(index, length) ? kAlwaysTaken : rank_of(scores[index]);
      if (rank <= bar) continue;
      entries[count++] = uint64_t{rank} << 32 | ~static_cast<uint32_t>(index);
      if (count == room) thin();
    }
  }
  if (count > k) thin();
  std::transform(entries, entries + count, out, [](uint64_t entry) { return static_cast<int>(~entry); });
  std::sort(out, out + count);
  std::fill(out + count, out + k, -1);
}

}  // namespace

std::span<const ScoringKernel> scoring_kernels() {
  static constexpr ScoringKernel kKernel{"cpu_scores", why_not, tiling, run};
  return {&kKernel, 1};
}

void plan(const Scoring& scoring) {
  int64_t cost = 0;
  for (int request = 0; request < scoring.requests; ++request) cost += scoring.cost(request);
  *scoring.stretch = scoring.stretch_for(cost);
  scoring.first_tasks[0] = 0;
  for (int request = 0; request < scoring.requests; ++request) {
    scoring.first_tasks[request + 1] =
        scoring.first_tasks[request] + scoring.task_count(request, *scoring.stretch);
  }
  for (int token = 0; token < scoring.slice_tokens(); ++token) {
    scoring.lengths[token] = scoring.visible_columns(scoring.slice_begin + token);
  }
}

void fill_unseen(const Scoring& scoring) {
  for_each_row(scoring.slice_tokens(), scoring.out_heads(), scoring.columns, [&](int token, int head) {
    auto* row = reinterpret_cast<float*>(scoring.out.at(token, head));
    std::fill(row + scoring.lengths[token], row + scoring.columns, -kInfinity);
  });
}

void fold_heads(const Scoring& scoring, int count) {
  for_each_row(
      scoring.slice_tokens(), scoring.out_heads() / count, scoring.columns, [&](int token, int group) {
        auto* first = reinterpret_cast<float*>(scoring.out.at(token, group * count));
        for (int head = 1; head < count; ++head) {
          const auto* other = reinterpret_cast<const float*>(scoring.out.at(token, group * count + head));
          std::transform(first, first + scoring.lengths[token], other, first,
                         [](float a, float b) { return higher(a, b); });
        }
      });
}

void topk(const Ranking& ranking) {
  for_each_row(ranking.tokens, ranking.heads, ranking.columns, [&](int token, int head) {
    rank_row(ranking, reinterpret_cast<const float*>(ranking.scores.at(token, head)),
             ranking.length_of(token), reinterpret_cast<int*>(ranking.out.at(token, head)));
  });
}

void list_selected(const Problem& problem, const Selection& selection, const TokenBatch& batch) {
#pragma omp parallel for schedule(static) if (selection.tokens > 1)
  for (int token = 0; token < selection.tokens; ++token) {
    for (int list = 0; list < selection.lists; ++list)
      latens::list_selected<OneThread>(problem, selection, batch, token, list);
  }
}

}  // namespace latens::cpu
