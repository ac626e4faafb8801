// MLA's softmax. A thread has two or four keys of a quarter of the rows, so a row lies across the whole
// warpgroup. Its threads agree on running maxes through shared memory, which they need to change only when
// one is outgrown.
#pragma once

#include "cuda/sm100/attention/mla/queries.cuh"

namespace latens::sm100 {

template <class Shared>
class MlaSoftmaxWarpgroup {
  static constexpr Format kFormat = Shared::kFormat;
  static constexpr int kRows = Shared::kRows;
  static constexpr int kKeys = Shared::kKeys;
  static constexpr int kHeld = kRows / 4;      // rows
  static constexpr int kFragment = 2 * kHeld;  // scores, from 16 lanes
  static constexpr int kCount = kFragment * (kKeys / 64);
  using Row = common::RoundedSumRow<kFormat>;
  using Scores = float[kCount];

 public:
  // A thread's sums, its rows' two totals, and the running max of the row that has its number.
  static constexpr int kFlushedTotals = 4 * kRows;
  static constexpr int kFlushedMax = kFlushedTotals + 2 * kHeld;
  using FlushScratch = common::FlushScratch<4, kFlushedMax + 1>;

  __device__ MlaSoftmaxWarpgroup(const Problem& problem, const WorkList& work, Shared& shared,
                                 uint32_t columns, int warp)
      : problem_(problem),
        work_(work),
        shared_(shared),
        columns_(ptx::in_quarter(columns, warp)),
        warp_(warp) {}

  __device__ void run(const common::Tasks& tasks, const common::Task& task) {
    const int index = task.index;
    const int first_key = task.item.key_begin;
    stage_queries(shared_, problem_, task);
    if (threadIdx.x < kRows) shared_.running_maxes[threadIdx.x] = Row{}.running_max;
    synchronize();
    if constexpr (Shared::kNative) shared_.terms.store_scales(columns_ + Shared::kTermScalesAt);
    if (first_key < task.item.key_end) shared_.handoffs.queries.fill(progress_.tasks);

    const KeyRange unmasked =
        problem_.seen_by_all(task.item, task.row_begin, smaller(task.row_end, task.row_begin + kRows));
    const float latent_factor = common::factors_for<kFormat, true>(problem_, 0).latent;
    Row rows[kHeld];
    common::FlushClock clock(ptx::uniform(first_key));
    const auto end = [&] { return ptx::uniform(tasks.at(index).item.key_end); };
    progress_.for_each_tile<kKeys>(task.item, [&](int key) {
      if (clock.is_due(key)) [[unlikely]] {
        flush(rows, clock.has_flushed(), key + kKeys >= end());
        clock.reschedule(key, end() - kKeys);
      }
      Scores scores;
      int exponents[2] = {};
      read_scores(scores, exponents, latent_factor);
      if (!unmasked.holds(key, kKeys)) {
        const common::Task again = tasks.at(index);
        common::mask_by_tree(scores, problem_, again.item, [&](int i) {
          return int2{again.row_begin + row_of(held_of(i)), key + key_of(i)};
        });
      }
      online_softmax(rows, scores, exponents, key == first_key, [&] { clock.flush_early(key, end()); });
    });
    finish(rows, tasks.at(index));
  }

 private:
  __device__ static void synchronize() { ptx::warpgroup_sync(1); }
  __device__ static constexpr int held_of(int score) { return score % kFragment / 4 * 2 + score % 2; }
  __device__ static int row_of(int held) { return held / 2 * 8 + lane() % 4 * 2 + held % 2; }
  [[nodiscard]] __device__ int key_of(int score) const {
    return kKeys / 4 * warp_ + score / kFragment * 16 + score / 2 % 2 * 8 + lane() / 4;
  }

  __device__ void add_terms(Scores& scores, uint32_t from) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float products[(kQueryTerms + 1) * kFragment];  // RoPE's are last
      ptx::load_fragment(products, from + half * ptx::kUpperLanes);
#pragma unroll
      for (int i = 0; i < kFragment; ++i) {
        float sum = 0;
#pragma unroll
        for (int term = kQueryTerms - 1; term >= 0; --term)
          sum = fmaf(sum, 0.125F, products[term * kFragment + i]);
        scores[half * kFragment + i] =
            fmaf(sum, shared_.terms.units[row_of(held_of(i))], products[kQueryTerms * kFragment + i]);
      }
    }
  }

  __device__ void read_scores(Scores& scores, int (&exponents)[2], [[maybe_unused]] float latent_factor) {
    const unsigned use = progress_.tiles;
    if constexpr (kFormat == Format::kFP8Block) {
      const unsigned stage = shared_.records.wait_full(use);
#pragma unroll
      for (int half = 0; half < 2; ++half) exponents[half] = shared_.exponent(stage, key_of(2 * half));
    }
    auto& channel = shared_.handoffs.scores;
    const uint32_t from = columns_ + Shared::kScoresAt + channel.wait_full(use) * Shared::kScoreColumns;
    if constexpr (Shared::kNative) {
      add_terms(scores, from);
    } else {
      ptx::load_fragment(scores, from);
    }
    if constexpr (Shared::kRopeApart && !Shared::kNative) {
      constexpr int kAtOnce = smaller(kCount, 16);
#pragma unroll
      for (int first = 0; first < kCount; first += kAtOnce) {
        float rope[kAtOnce];
        ptx::load_fragment(rope, from + Shared::kRopeOffset + 2 * first);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          scores[first + i] =
              fmaf(scores[first + i], latent_factor * power_of_two(exponents[i / 2 % 2]), rope[i]);
      }
    }
    channel.release(use);
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] *= shared_.factors[row_of(held_of(i))];
    if (problem_.softcap != 0) {
#pragma unroll
      for (float& score : scores) score = common::capped(problem_, score);
    }
  }

  __device__ void flush(Row (&rows)[kHeld], bool has_flushed, bool is_last) {
    const FlushScratch room(work_, warp_);
    synchronize();  // the last tile has read all that is written here
    if (const int own = ptx::fresh_thread(); own < kRows) {
      Row row{shared_.running_maxes[own]};
      const float2 factors = row.absorb({has_flushed ? room[kFlushedMax] : Row::kUnset});
      shared_.multipliers[own] = factors.x;
      shared_.largest[0][own] = factors.y;
      room[kFlushedMax] = row.running_max;
      shared_.running_maxes[own] = is_last ? row.running_max : Row::kUnset;
    }
    synchronize();
    const auto factors = [&](int row) { return float2{shared_.multipliers[row], shared_.largest[0][row]}; };
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      float totals[1 + int{Row::kRounded}] = {rows[held].total};
      if constexpr (Row::kRounded) totals[1] = rows[held].exact_total;
      common::flush_sums(room.from(kFlushedTotals + 2 * held), has_flushed, is_last, totals,
                         [&](int) { return factors(row_of(held)); });
      rows[held].total = totals[0];
      if constexpr (Row::kRounded) rows[held].exact_total = totals[1];
    }
    shared_.handoffs.probs.wait_empty(progress_.tiles);
    flush_columns(room, has_flushed, is_last, columns_, 4 * kRows, [&](int i) { return factors(i % kRows); });
  }

  template <class OnUnderflow>
  __device__ void online_softmax(Row (&rows)[kHeld], Scores& scores, const int (&exponents)[2], bool is_first,
                                 OnUnderflow on_underflow) {
    bool outgrown = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // An fp8_block key's probability carries the power of two that its values lack.
      if constexpr (kFormat == Format::kFP8Block) scores[i] += static_cast<float>(exponents[i / 2 % 2]);
      outgrown |= Row{shared_.running_maxes[row_of(held_of(i))]}.outgrown_by(scores[i]);
    }
    const bool raised = ptx::warpgroup_sync_any(2, outgrown);
    if (raised && raise(rows, scores)) on_underflow();

    uint32_t pairs[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int held = held_of(2 * i);
      const float inverse = power_of_two(-exponents[i % 2]);
      const auto prob = [&](int j) {
        return Row{shared_.running_maxes[row_of(held + j)]}.prob(scores[2 * i + j]);
      };
      const float2 exact{prob(0), prob(1)};
      pairs[i] = common::pack<Shared::kType>(exact.x, exact.y);
      const float2 rounded = common::unpack<Shared::kType>(pairs[i]);
      rows[held].template add<kFormat>(exact.x, rounded.x, inverse);
      rows[held + 1].template add<kFormat>(exact.y, rounded.y, inverse);
    }

    shared_.handoffs.probs.wait_empty(progress_.tiles);
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      shared_.probs.pairs[held_of(i) / 2][key_of(i)][lane() % 4] = pairs[i / 2];
    ptx::fence_proxy_async();
    if (raised && !is_first) {
#pragma unroll 1
      for (int first = 0; first < 4 * kRows; first += 16)
        rescale_columns(columns_ + first, [&](int i) { return shared_.multipliers[first % kRows + i]; });
    }
    shared_.handoffs.probs.fill(progress_.tiles);
  }

  // Returns whether any row's spread exceeds FP16's range.
  __device__ bool raise(Row (&rows)[kHeld], const Scores& scores) {
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      float largest = -kInfinity;
#pragma unroll
      for (int i = held / 2 * 4 + held % 2; i < kCount; i += kFragment)
        largest = fmaxf(largest, fmaxf(scores[i], scores[i + 2]));
      largest = common::across_lanes<4, 32>(largest, common::Larger{});
      if (lane() < 4) shared_.largest[warp_][row_of(held)] = largest;
    }
    synchronize();
    bool underflows = false;
    if (const unsigned own = threadIdx.x; own < kRows) {
      const auto& largest = shared_.largest;
      const auto spread =
          common::ScoreSpread::of(largest[0][own], largest[1][own], largest[2][own], largest[3][own]);
      Row row{shared_.running_maxes[own]};
      shared_.multipliers[own] = row.raise(spread);
      shared_.running_maxes[own] = row.running_max;
      underflows = Row::kUnderflows && spread.exceeds_range();
    }
    underflows = ptx::warpgroup_sync_any(2, underflows);
#pragma unroll
    for (int held = 0; held < kHeld; ++held)
      rows[held].reduce([&](float total) { return total * shared_.multipliers[row_of(held)]; });
    return underflows;
  }

  __device__ void finish(Row (&rows)[kHeld], const common::Task& task) {
    auto& ending = shared_.ending;
    shared_.handoffs.probs.wait_empty(progress_.tiles);
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      rows[held].reduce([](float total) {
        return common::across_lanes<4, 32>(total, [](float a, float b) { return a + b; });
      });
      if (lane() < 4) ending.totals[warp_][row_of(held)] = {rows[held].total, rows[held].exact_total};
    }
    synchronize();
    const int count = smaller(task.row_end - task.row_begin, kRows);
    if (const int own = static_cast<int>(threadIdx.x); own < count) {
      Row row{shared_.running_maxes[own]};
#pragma unroll
      for (const auto& of_warp : ending.totals) {
        row.total += of_warp[own].x;
        row.exact_total += of_warp[own].y;
      }
      const float rescale = row.add_sink(problem_.sink(task.item, 0, task.row_begin + own));
      shared_.multipliers[own] =
          rescale * row.normalizer() * common::factors_for<kFormat, true>(problem_, 0).out;
      const Destination to = problem_.destination(work_, task.item, 0, task.row_begin + own);
      ending.destinations[own] = to;
      to.write_lse(row.lse());
    }
    synchronize();
    write(count, task.item.key_begin < task.item.key_end);
  }

  // A thread has a channel of each block, for every row.
  __device__ void write(int count, bool has_sums) {
    const int thread = static_cast<int>(threadIdx.x);
#pragma unroll 1
    for (int first = 0; first < count; first += 4) {
      float sums[4][4];
      __syncwarp();
#pragma unroll
      for (int block = 0; block < 4; ++block) ptx::load_lane(sums[block], columns_ + block * kRows + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i >= count) break;
        const float multiplier = shared_.multipliers[first + i];
        const auto value = [&](int run, int channel) {
          return has_sums ? sums[run + channel][i] * multiplier : 0;
        };
        const Destination to = shared_.ending.destinations[first + i];
        if constexpr (Shared::kQuantized) {
          common::store_runs<1, 4>(to, 4 * thread, 0, value);
        } else {
          common::store_runs<4, 1>(to, thread, 128, value);
        }
      }
    }
    __syncwarp();
  }

  const Problem& problem_;
  const WorkList& work_;
  Shared& shared_;
  uint32_t columns_;  // in this warp's quarter
  int warp_;
  Progress progress_;
};

}  // namespace latens::sm100
