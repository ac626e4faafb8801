// MLA's softmax. A thread has two keys of a quarter of the rows, so a row lies across the whole warpgroup. Its
// threads agree on references through shared memory, which they need to change only when one is outgrown.
#pragma once

#include "cuda/sm100/mla_stage.cuh"

namespace latens::sm100 {

template <class Shared>
class MlaWeigher {
  static constexpr Format kFormat = Shared::kFormat;
  static constexpr int kRows = Shared::kRows;
  static constexpr int kHeld = kRows / 4;  // of those
  using Row = tile::SoftmaxRow<kFormat>;
  using Scores = float[2 * kHeld];

 public:
  __device__ MlaWeigher(const Problem& problem, const WorkList& work, Shared& shared, uint32_t columns, int warp)
      : problem_(problem), work_(work), shared_(shared), columns_(ptx::in_quarter(columns, warp)), warp_(warp) {}

  __device__ void run(const tile::Tasks& tasks, const tile::Task& task) {
    const int index = task.index;
    const int first_key = task.item.key_begin;
    const KeyRange unmasked =
        problem_.seen_by_all(task.item, task.row_begin, smaller(task.row_end, task.row_begin + kRows));
    const tile::Factors factors = tile::factors_for<kFormat, true>(problem_, 0);
    stage_queries(task, factors.score);
    if (first_key < task.item.key_end) shared_.handoffs.queries.fill(progress_.tasks);
    synchronize();

    Row rows[kHeld];
    progress_.for_each_tile(task.item, [&](int key) {
      Scores scores;
      int exponents[2] = {};
      read_scores(scores, exponents, factors.latent);
      if (!unmasked.holds(key, kTileKeys)) {
        const tile::Task again = tasks.at(index);
        tile::mask_by_tree(scores, problem_, again.item, [&](int i) {
          return int2{again.row_begin + row_of(held_of(i)), key + key_of(i / 2 % 2)};
        });
      }
      weigh(rows, scores, exponents, key == first_key);
    });
    finish(rows, tasks.at(index));
  }

 private:
  __device__ static void synchronize() { ptx::warpgroup_sync(1); }
  __device__ static int held_of(int score) { return score / 4 * 2 + score % 2; }
  __device__ static int row_of(int held) { return held / 2 * 8 + lane() % 4 * 2 + held % 2; }
  [[nodiscard]] __device__ int key_of(int half) const { return 16 * warp_ + lane() / 4 + 8 * half; }

  // Eight lanes take a row, and each of them a run of every panel.
  __device__ void stage_queries(const tile::Task& task, float factor) {
    const int run = lane() % 8;
    const DType dtype = problem_.q.dtype;
#pragma unroll 1
    for (int row = static_cast<int>(threadIdx.x / 8); row < kRows; row += ptx::kWarpgroup / 8) {
      const bool present = task.row_begin + row < task.row_end;
      const QueryRow source = present ? problem_.source_row(task.item, 0, task.row_begin + row) : QueryRow{};
      uint32_t latent[kLatent / 64][4];
      uint32_t rope[1][4];
      read_queries<64>(latent, present ? problem_.q.at(source.token, source.head) + 16 * run : nullptr);
      read_queries<64>(rope, present ? problem_.q_rope.at(source.token, source.head) + 16 * run : nullptr);
      int headroom = 0;
      if (Shared::kQuantized && dtype == DType::kBFloat16) {
        const uint32_t largest = max(tile::largest_bf16(latent), tile::largest_bf16(rope));
        headroom = tile::fp16_headroom(tile::across_lanes<1, 8>(largest, tile::Larger{}));
      }
#pragma unroll
      for (int panel = 0; panel < kLatent / 64; ++panel) {
        if constexpr (Shared::kQuantized) tile::match_keys<kFormat>(latent[panel], dtype, headroom);
        place_run(row, panel, run, latent[panel]);
      }
      if constexpr (Shared::kQuantized) tile::match_keys<Format::kFP8>(rope[0], dtype, headroom);
      if constexpr (Shared::kRopeTerms == 2) {
        uint32_t rest[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint2 terms = tile::bf16_terms(rope[0][i]);
          rope[0][i] = terms.x;
          rest[i] = terms.y;
        }
        place_run(row, kLatent / 64 + 1, run, rest);
      }
      place_run(row, kLatent / 64, run, rope[0]);
      shared_.factors[row] = factor * power_of_two(-headroom);
      shared_.references[row] = Row{}.reference;
    }
    ptx::fence_for_async();
  }

  // Expanded keys come in the order of a fragment: four channels from each thread of a quad in turn.
  __device__ void place_run(int row, int panel, int run, const uint32_t (&pairs)[4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int byte = Shared::kQuantized ? run % 2 * 64 + 32 * half + run / 2 * 8 : 16 * run + 8 * half;
      *reinterpret_cast<uint2*>(shared_.queries + Shared::QueryLayout::at(row, 128 * panel + byte)) = {
          pairs[2 * half], pairs[2 * half + 1]};
    }
  }

  __device__ void read_scores(Scores& scores, int (&exponents)[2], [[maybe_unused]] float latent_factor) {
    const unsigned use = progress_.tiles;
    if constexpr (kFormat == Format::kFP8Block) {
      const unsigned stage = shared_.records.wait_full(use);
#pragma unroll
      for (int half = 0; half < 2; ++half) exponents[half] = shared_.exponent(stage, key_of(half));
    }
    auto& channel = shared_.handoffs.scores;
    const uint32_t from = columns_ + Shared::kScoresAt + channel.wait_full(use) * Shared::kScoreColumns;
    ptx::load_fragment(scores, from);
    if constexpr (Shared::kRopeApart) {
      constexpr int kAtOnce = smaller(2 * kHeld, 16);
#pragma unroll
      for (int first = 0; first < 2 * kHeld; first += kAtOnce) {
        float rope[kAtOnce];
        ptx::load_fragment(rope, from + kRows + 2 * first);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          scores[first + i] = fmaf(scores[first + i], latent_factor * power_of_two(exponents[i / 2 % 2]), rope[i]);
      }
    }
    channel.release(use);
#pragma unroll
    for (int i = 0; i < 2 * kHeld; ++i) scores[i] *= shared_.factors[row_of(held_of(i))];
    if (problem_.softcap != 0) {
#pragma unroll
      for (float& score : scores) score = tile::capped(problem_, score);
    }
  }

  __device__ void weigh(Row (&rows)[kHeld], Scores& scores, const int (&exponents)[2], bool is_first) {
    bool outgrown = false;
#pragma unroll
    for (int i = 0; i < 2 * kHeld; ++i) {
      // An fp8_block key's weight carries the power of two that its values lack.
      if constexpr (kFormat == Format::kFP8Block) scores[i] += static_cast<float>(exponents[i / 2 % 2]);
      outgrown |= Row{shared_.references[row_of(held_of(i))]}.outgrown_by(scores[i]);
    }
    const bool raised = ptx::warpgroup_sync_any(2, outgrown);
    if (raised) raise(rows, scores);

    uint32_t pairs[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int held = held_of(2 * i);
      const float inverse = power_of_two(-exponents[i % 2]);
      const auto weight = [&](int j) { return Row{shared_.references[row_of(held + j)]}.weight(scores[2 * i + j]); };
      const float2 exact{weight(0), weight(1)};
      pairs[i] = tile::pack<Shared::kType>(exact.x, exact.y);
      const float2 rounded = tile::unpack<Shared::kType>(pairs[i]);
      rows[held].add(exact.x, rounded.x, inverse);
      rows[held + 1].add(exact.y, rounded.y, inverse);
    }

    shared_.handoffs.weights.wait_empty(progress_.tiles);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) shared_.weights.pairs[i / 2][key_of(i % 2)][lane() % 4] = pairs[i];
    ptx::fence_for_async();
    if (raised && !is_first) {
#pragma unroll 1
      for (int first = 0; first < 4 * kRows; first += 16)
        rescale(columns_ + first, [&](int i) { return shared_.multipliers[first % kRows + i]; });
      ptx::wait_for_stores();
    }
    shared_.handoffs.weights.fill(progress_.tiles);
  }

  __device__ void raise(Row (&rows)[kHeld], const Scores& scores) {
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      const int i = held / 2 * 4 + held % 2;
      const float largest = tile::across_lanes<4, 32>(fmaxf(scores[i], scores[i + 2]), tile::Larger{});
      if (lane() < 4) shared_.largest[warp_][row_of(held)] = largest;
    }
    synchronize();
    if (const unsigned own = threadIdx.x; own < kRows) {
      const auto& largest = shared_.largest;
      Row row{shared_.references[own]};
      shared_.multipliers[own] =
          row.raise(fmaxf(fmaxf(largest[0][own], largest[1][own]), fmaxf(largest[2][own], largest[3][own])));
      shared_.references[own] = row.reference;
    }
    synchronize();
#pragma unroll
    for (int held = 0; held < kHeld; ++held)
      rows[held].reduce([&](float total) { return total * shared_.multipliers[row_of(held)]; });
  }

  __device__ void finish(Row (&rows)[kHeld], const tile::Task& task) {
    auto& ending = shared_.ending;
    shared_.handoffs.weights.wait_empty(progress_.tiles);
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      rows[held].reduce([](float total) {
        return tile::across_lanes<4, 32>(total, [](float a, float b) { return a + b; });
      });
      if (lane() < 4) ending.totals[warp_][row_of(held)] = {rows[held].total, rows[held].exact_total};
    }
    synchronize();
    const int count = smaller(task.row_end - task.row_begin, kRows);
    if (const int own = static_cast<int>(threadIdx.x); own < count) {
      Row row{shared_.references[own]};
#pragma unroll
      for (const auto& of_warp : ending.totals) {
        row.total += of_warp[own].x;
        row.exact_total += of_warp[own].y;
      }
      const float shrink = row.add_sink(problem_.sink(task.item, 0, task.row_begin + own));
      shared_.multipliers[own] = shrink * row.normalizer() * tile::factors_for<kFormat, true>(problem_, 0).out;
      const Destination to = problem_.destination(work_, task.item, 0, task.row_begin + own);
      ending.destinations[own] = to;
      if (to.lse != nullptr) *to.lse = row.lse();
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
        const auto value = [&](int run, int channel) { return has_sums ? sums[run + channel][i] * multiplier : 0; };
        const Destination to = shared_.ending.destinations[first + i];
        if constexpr (Shared::kQuantized) {
          tile::store_runs<1, 4>(to, 4 * thread, 0, value);
        } else {
          tile::store_runs<4, 1>(to, thread, 128, value);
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
