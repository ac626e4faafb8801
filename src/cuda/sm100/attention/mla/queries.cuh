// Brings a task's MLA queries to where the scores' MMAs read them.
#pragma once

#include "cuda/sm100/attention/mla/stage.cuh"

namespace latens::sm100 {

// Keys that are dequantized as fragments have four channels from each thread of a quad in turn.
template <class Shared>
__device__ __forceinline__ void place_run(Shared& shared, int row, int panel, const uint32_t (&pairs)[4]) {
  const int run = lane() % 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int byte = Shared::kDequantizesKeys ? run % 2 * 64 + 32 * half + run / 2 * 8 : 16 * run + 8 * half;
    *reinterpret_cast<uint2*>(shared.queries + Shared::QueryLayout::at(row, 128 * panel + byte)) = {
        pairs[2 * half], pairs[2 * half + 1]};
  }
}

// For a warpgroup. Eight lanes take a row, and each of them a run of every 64 channels.
template <class Shared>
__device__ __forceinline__ void stage_queries(Shared& shared, const Problem& problem,
                                              const common::Task& task) {
  constexpr Format kFormat = Shared::kFormat;
  const common::Factors factors = common::factors_for<kFormat, true>(problem, 0);
  const int run = lane() % 8;
  const DType dtype = problem.q.dtype;
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x / 8); row < Shared::kRows; row += ptx::kWarpgroup / 8) {
    const bool present = task.row_begin + row < task.row_end;
    const QueryRow origin = present ? problem.source_row(task.item, 0, task.row_begin + row) : QueryRow{};
    uint32_t latent[kLatentPanels][4];
    uint32_t rope[1][4];
    read_queries<64>(latent, present ? problem.q.at(origin.token, origin.head) + 16 * run : nullptr);
    read_queries<64>(rope, present ? problem.q_rope.at(origin.token, origin.head) + 16 * run : nullptr);
    int headroom = 0;
    if constexpr (Shared::kQuantized) {
      if (dtype == DType::kBFloat16) {
        const uint32_t largest = max(common::largest_bf16(latent), common::largest_bf16(rope));
        headroom = common::fp16_headroom(common::across_lanes<1, 8>(largest, common::Larger{}));
      }
      constexpr Format kInOrder = Format::kFP8;
#pragma unroll
      for (auto& pairs : latent)
        common::match_keys<Shared::kNative ? kInOrder : kFormat>(pairs, dtype, headroom);
      common::match_keys<kInOrder>(rope[0], dtype, headroom);
    }
    if constexpr (Shared::kNative) {
      shared.terms.split(row, latent, factors.latent / common::dequantize_factor(kFormat));
    } else {
#pragma unroll
      for (int panel = 0; panel < kLatentPanels; ++panel) place_run(shared, row, panel, latent[panel]);
    }
    if constexpr (Shared::kRopeTerms == 2) {
      uint32_t rest[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 terms = common::bf16_terms(rope[0][i]);
        rope[0][i] = terms.x;
        rest[i] = terms.y;
      }
      place_run(shared, row, Shared::kRopePanel + 1, rest);
    }
    place_run(shared, row, Shared::kRopePanel, rope[0]);
    if (run == 0) shared.factors[row] = factors.score * power_of_two(-headroom);
  }
  ptx::fence_proxy_async();
}

}  // namespace latens::sm100
