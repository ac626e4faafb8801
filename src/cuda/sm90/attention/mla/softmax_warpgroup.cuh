// The MLA kernel's softmax warpgroup, which holds the queries in registers, and turns keys into
// probabilities.
#pragma once

#include <functional>

#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/attention/mla/stage.cuh"

namespace latens::sm90 {

template <class Shared>
class MlaSoftmaxWarpgroup {
  static constexpr Format kFormat = Shared::kFormat;
  static constexpr int kKeyDim = Shared::kGeometry.key_dim;
  static constexpr DType kType = common::operand_type(kFormat);
  using Row = common::SoftmaxRow<kType>;
  static constexpr Format kRopeFormat = common::rope_format(kFormat);
  static constexpr int kHeldSteps = Shared::kHeldSteps;
  static constexpr bool kRopeApart = Shared::kHasRope && common::kScalesLatent<kFormat, true>;
  static constexpr int kBarrier = 1;

 public:
  __device__ MlaSoftmaxWarpgroup(const Problem& problem, Shared& shared, int warp, bool small_pages)
      : problem_(problem),
        shared_(shared),
        thread_{warp},
        small_pages_(small_pages),
        finds_max_logits_(!Shared::kQuantized && ptx::uniform(problem.max_logits != nullptr) != 0) {}

  __device__ void run(const WorkList& work, const common::Tasks& tasks, const common::Task& task) {
    // In shared memory, as there is no register for it.
    KeyRange& plain = shared_.seen_by_all[thread_.warp];
    plain =
        problem_.seen_by_all(task.item, task.row_begin, std::min(task.row_begin + kMlaRows, task.row_end));
    uint32_t queries[kHeldSteps][4];
    float score_factors[2];
    take_queries(queries, score_factors, factors().score * (kRopeApart ? 1 : factors().latent));
    const Item item = tasks.at(task.index).item;  // not kept while the queries fill the registers
    // Rows that see nothing get one tile too, of zeros and all masked.
    const int end = ptx::uniform(std::max(item.key_begin + 1, item.key_end));
    Row rows[2];
    float max_logits[] = {-kInfinity, -kInfinity};
    int held = kNone;
    common::FlushClock clock(ptx::uniform(item.key_begin));
    for (int key = ptx::uniform(item.key_begin); key < end; key += common::kTileKeys) {
      // The last tile's probabilities are held back until this tile's scores are under way, so that their
      // product with the values fills the tensor cores during this tile's softmax. With only two stages, that
      // would starve the dequantization.
      ptx::Barrier& loaded = shared_.loaded[ring_.stage];
      const bool on_edge = !plain.holds(key, common::kTileKeys);
      if (!Shared::kQuantized && !__all_sync(~0U, loaded.passed(ring_.phase))) release(held);
      loaded.wait(ring_.phase);
      const bool may_be_gathered = small_pages_ || on_edge;
      if (!Shared::kQuantized && may_be_gathered) ptx::fence_proxy_async();
      float scores[32] = {};
      multiply(scores, queries, held);
      if (problem_.softcap > 0) cap(scores, score_factors);
      if constexpr (kFormat == Format::kFP8Block) {
#pragma unroll
        for (int i = 0; i < 32; ++i) scores[i] = fmaf(scores[i], score_factors[i / 2 % 2], exponent(i));
      }
      if (on_edge) mask(scores, tasks.at(task.index), key);
      constexpr bool kScaled = kFormat == Format::kFP8Block;
      float factors[] = {kScaled ? 1 : score_factors[0], kScaled ? 1 : score_factors[1]};
      float rescales[] = {1, 1};
      const float2 bounds = common::bounds_of_rows(scores);
      if (finds_max_logits_) raise_max_logits(scores, bounds, max_logits);
      const bool flushes = clock.is_due(key);
      if (common::must_raise(scores, bounds, factors, rows, flushes)) {
        if (flushes) flush(work, clock, key, end - common::kTileKeys, rows);
        common::raise_rows(scores, factors, rows, rescales, [&] { clock.flush_early(key, end); });
        if (flushes) rescales[0] = -rescales[0];
      }
      exponentiate(scores, factors, rows, {rescales[0], rescales[1]});
      const bool last = key + common::kTileKeys >= end;
      if (last) normalize(rows, tasks.at(task.index));
      shared_.finished_item[ring_.stage] = last ? task.index : kKeys;
      held = ring_.stage;
      if constexpr (Shared::kQuantized) release(held);
      ring_.advance();
    }
    release(held);
    write_lse(work, tasks.at(task.index), rows,
              {max_logits[0] * score_factors[0], max_logits[1] * score_factors[1]});
    __syncwarp();
  }

 private:
  static constexpr int kNone = -1;

  __device__ void write_lse(const WorkList& work, const common::Task& task, const Row (&rows)[2],
                            const float (&max_logits)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = task.row_begin + row_of(i);
      if (row >= task.row_end) break;
      if (thread_.quad == 0) problem_.destination(work, task.item, 0, row).write_lse(rows[i].lse());
      if (finds_max_logits_)
        common::raise_atomically(problem_.max_logits[task.item.first_token * problem_.group + row],
                                 max_logits[i] * kLn2);
    }
  }

  // Leaves the sums' factors for the PV warpgroups.
  __device__ void flush(const WorkList& work, common::FlushClock& clock, int key, int last,
                        Row (&rows)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      common::flush_row_ahead(MlaFlushScratch(work, thread_.warp + 4 * i).from(kFlushedRow), ring_.stage,
                              clock.has_flushed(), key >= last, rows[i]);
    }
    clock.reschedule(key, last);
  }

  // The bounds are exact once they are positive.
  __device__ static void raise_max_logits(const float (&scores)[32], float2 bounds, float (&max_logits)[2]) {
    float tops[] = {bounds.x, bounds.y};
    if (__any_sync(~0U, fminf(fmaxf(max_logits[0], tops[0]), fmaxf(max_logits[1], tops[1])) <= 0)) {
#pragma unroll
      for (int i = 0; i < 2; ++i) tops[i] = common::largest_of_row(scores, i);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) max_logits[i] = fmaxf(max_logits[i], tops[i]);
  }

  [[nodiscard]] __device__ common::Factors factors() const {
    return common::factors_for<kFormat, true>(problem_, 0);
  }
  [[nodiscard]] __device__ int row_of(int i) const { return 16 * thread_.warp + thread_.row + 8 * i; }

  // These two are for accumulator i.
  [[nodiscard]] __device__ int key_of(int i) const { return i / 4 * 8 + 2 * thread_.quad + i % 2; }
  [[nodiscard]] __device__ float exponent(int i) const {
    if constexpr (kFormat != Format::kFP8Block) return 0;
    return shared_.scales[ring_.stage].exponents[key_of(i)];
  }

  [[nodiscard]] __device__ static float token_factor(float exponent) {
    return kFormat == Format::kFP8Block ? ptx::exp2(exponent) : 1;
  }

  __device__ void release(int& stage) {
    __syncwarp();
    if (stage != kNone && thread_.lane == 0) shared_.probs_full[stage].arrive();
    stage = kNone;
  }

  // This thread's four pairs of 32 channels of a row.
  __device__ void read_run(uint32_t (&run)[4], int row, int channel, int lane = 0) const {
    const KeyTile& tile = shared_.tiles[ring_.stage];
    if constexpr (Shared::kSpread) {
      const uint32_t at = KeyLayout::moved(KeyLayout::at(row_of(0), 16 * thread_.quad), 8 * row, 2 * channel);
      *reinterpret_cast<uint4*>(run) = *reinterpret_cast<const uint4*>(tile.bytes + at);
    } else {
      const uint32_t at = tile.address() + KeyLayout::at(16 * thread_.warp + lane % 8, lane / 8 * 16);
      ptx::load_matrices(run, KeyLayout::moved(at, 8 * row, 2 * channel));
    }
  }

  [[nodiscard]] __device__ int headroom_of(int row) const {
    if (!Shared::kSpread || problem_.q.dtype != DType::kBFloat16) return 0;
    uint32_t largest = 0;
#pragma unroll 6
    for (int channel = 0; channel < kKeyDim; channel += 32) {
      alignas(16) uint32_t run[1][4];
      read_run(run[0], row, channel);
      largest = max(largest, common::largest_bf16(run));
    }
    return common::fp16_headroom(common::across_lanes<1, 4>(largest, common::Larger{}));
  }

  // The factors come out positive, so that a row's largest product is its largest score, and -inf stays so.
  __device__ void take_queries(uint32_t (&queries)[kHeldSteps][4], float (&factors)[2], float score_factor) {
    shared_.loaded[ring_.stage].wait(ring_.phase);
    const int headrooms[] = {headroom_of(0), headroom_of(1)};
    const int lane = ptx::fresh_lane();
#pragma unroll
    for (int i = 0; i < 2 * kKeyDim / 32; ++i) {
      const int row = i % 2;
      const int channel = kKeyDim - 32 - i / 2 * 32;  // what goes to shared memory first: registers are few
      alignas(16) uint32_t run[4];
      read_run(run, row, channel, lane);
#pragma unroll
      for (uint32_t& pair : run) pair ^= score_factor < 0 ? 0x80008000 : 0;
      if (Shared::kSpread && channel < kLatent)
        common::match_keys<kFormat>(run, problem_.q.dtype, headrooms[row]);
      if (Shared::kSpread && channel >= kLatent)
        common::match_keys<kRopeFormat>(run, problem_.q.dtype, headrooms[row]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int octet = channel / 8 + j;
        const auto stored = [&](int at) -> uint32_t& {
          return shared_.queries.pairs[at - 2 * kHeldSteps][row_of(row)][thread_.quad];
        };
        if (octet < 2 * kHeldSteps) {
          queries[octet / 2][octet % 2 * 2 + row] = run[j];
        } else if (Shared::kRopeTerms == 2 && channel >= kLatent) {
          stored(octet) = common::bf16_terms(run[j]).x;
          stored(octet + kRope / 8) = common::bf16_terms(run[j]).y;
        } else {
          stored(octet) = run[j];
        }
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row)
      factors[row] = fmaxf(fabsf(score_factor) * power_of_two(-headrooms[row]), 0x1p-126F);
    shared_.finished_item[ring_.stage] = kQueries;
    ptx::fence_proxy_async();
    ptx::warpgroup_sync(kBarrier);
    if (thread_.lane == 0) shared_.probs_full[ring_.stage].arrive();
    ring_.advance();
  }

  template <class Factor>
  __device__ __forceinline__ static void scale_so_far(float (&scores)[32], Factor factor) {
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] *= factor(i);
    ptx::pin(scores);
  }

  template <bool kMantissas>
  __device__ __forceinline__ void multiply_latent(float (&scores)[32], uint32_t (&queries)[kHeldSteps][4],
                                                  const KeyTile& tile) {
    const auto& mantissas = shared_.scales[ring_.stage].mantissas;
    ptx::pin(scores);
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      if (kMantissas && block > 0) {  // Horner's rule, as there are no registers for a second sum
        scale_so_far(scores, [&](int i) {
          return __fdividef(mantissas[block - 1][key_of(i)], mantissas[block][key_of(i)]);
        });
      }
      if (kMantissas || block == 0) ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int step = 8 * block + i;
        if (step < kHeldSteps) {
          ptx::wgmma<kType>(scores, queries[step], tile.keys(step));
        } else {
          ptx::wgmma<kType>(scores, shared_.queries.columns(step - kHeldSteps), tile.keys(step));
        }
      }
    }
    if constexpr (kFormat == Format::kFP8Block) {
      scale_so_far(scores, [&](int i) {
        return token_factor(exponent(i)) * (kMantissas ? mantissas[3][key_of(i)] : 1);
      });
    } else if constexpr (kRopeApart) {
      scale_so_far(scores, [latent = factors().latent](int) { return latent; });
    }
  }

  __device__ void multiply(float (&scores)[32], uint32_t (&queries)[kHeldSteps][4], int& held) {
    const KeyTile& tile = shared_.tiles[ptx::uniform(ring_.stage)];
    if (kFormat == Format::kFP8Block && ptx::uniform(shared_.scales[ring_.stage].any_mantissas())) {
      multiply_latent<kFormat == Format::kFP8Block>(scores, queries, tile);
    } else {
      multiply_latent<false>(scores, queries, tile);
    }
    if constexpr (kRopeApart) ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4 * Shared::kRopeTerms; ++step) {
      ptx::wgmma<common::operand_type(kRopeFormat)>(scores,
                                                    shared_.queries.columns(kLatent / 16 - kHeldSteps + step),
                                                    tile.keys(kLatent / 16 + step % 4));
    }
    ptx::wgmma_commit();
    if constexpr (!Shared::kQuantized) release(held);
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
  }

  // The scores stay unscaled, as `exponentiate` scales them at no cost.
  __device__ void cap(float (&scores)[32], const float (&row_factors)[2]) const {
    float factors[] = {row_factors[0], row_factors[1]};
    ptx::pin(factors);  // or their inverses would hold registers through the mainloop
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float factor = factors[i / 2 % 2];
      scores[i] = common::capped(problem_, scores[i] * factor) * __fdividef(1, factor);
    }
  }

  __device__ void mask(float (&scores)[32], const common::Task& task, int first_key) const {
    if (problem_.has_tree()) {
      return common::mask_by_tree(scores, problem_, task.item, [&](int i) {
        return int2{task.row_begin + row_of(i / 2 % 2), first_key + key_of(i)};
      });
    }
    const int own_key = first_key + key_of(0);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto [begin, end] = problem_.visible(task.item, task.row_begin + row_of(row));
      const KeyRange seen{begin - own_key, end - own_key};
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (!seen.holds(i / 2 * 8 + i % 2)) scores[i / 2 * 4 + 2 * row + i % 2] = -kInfinity;
      }
    }
  }

  __device__ void exponentiate(const float (&scores)[32], const float (&factors)[2], Row (&rows)[2],
                               float2 rescales) {
    const common::Thread thread{thread_.warp, ptx::fresh_lane()};
    const int four_lanes = 8 * thread.warp + thread.row;
    shared_.rescales[ring_.stage][four_lanes] = rescales;
    ptx::warpgroup_sync(kBarrier);  // all four warps have read the RoPE that the probabilities overwrite
    const uint32_t to =
        shared_.tiles[ring_.stage].address() +
        KeyLayout::at(16 * thread.warp + thread.lane % 16, 2 * kLatent + thread.lane / 16 * 16);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = 8 * step + 2 * j;
        Row& row = rows[j % 2];
        const float first = row.prob(scores[i], factors[j % 2]);
        const float second = row.prob(scores[i + 1], factors[j % 2]);
        pairs[j] = common::pack<kType>(first, second);
        row.total += first * token_factor(-exponent(i));
        row.total += second * token_factor(-exponent(i + 1));
      }
      ptx::store_matrices(KeyLayout::moved(to, 0, 32 * step), pairs);
    }
    ptx::fence_proxy_async();
  }

  __device__ void normalize(Row (&rows)[2], const common::Task& task) {
    float normalizers[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i].reduce([](float part) { return common::across_lanes<1, 4>(part, std::plus{}); });
      const float rescale = rows[i].add_sink(problem_.sink(task.item, 0, task.row_begin + row_of(i)));
      normalizers[i] = rows[i].normalizer() * rescale * factors().out;
    }
    auto next = ring_;
    next.advance();
    shared_.emptied[next.stage].wait(next.phase ^ 1);
    shared_.rescales[next.stage][8 * thread_.warp + thread_.row] = {normalizers[0], normalizers[1]};
  }

  const Problem& problem_;
  Shared& shared_;
  const common::Thread thread_;
  const bool small_pages_;
  const bool finds_max_logits_;
  common::RingCursor<Shared::kStages> ring_;
};

}  // namespace latens::sm90
