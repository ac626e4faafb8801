// Token scores. Each of two warpgroups takes half of a tile's keys as wgmma's rows, and the query rows are
// its columns, so that the sum over heads is mostly within a thread. DeepGEMM's indexer lies the same way.
#pragma once

#include <functional>

#include "cuda/sm90/indexer/stage.cuh"

namespace latens::sm90::scores {

template <DType kType>
struct TokenScorer {
  using Queries = common::Swizzled<2 * kDim, kRows>;

  Ring ring;
  alignas(1024) std::byte queries[Queries::kBytes];
  float weights[kRows / 16][4][4];  // of each 16 rows, the four that are a quad's columns

  __device__ void run(const Scoring& scoring, const common::TensorMaps& tma, const ScoringTask& task,
                      Cursor& cursor, int warp) {
    const Item& item = task.item;
    stage(scoring, item);
    const ptx::Matrix columns(ptx::shared_address(queries), 16, 1024, true);
    for (int key = item.key_begin; key < item.key_end; key += kKeys, cursor.advance()) {
      ptx::Matrix keys = ring.await(cursor, tma, key + kKeys <= item.key_end);
      keys.low += warp / 4 * 64 * Layout::kSpan / 16;
      const int own = 16 * warp + ptx::fresh_lane() / 4;
      const bool scaled = scoring.cache.format() == Format::kFP8Block;
      const float scales[] = {scaled ? ring.scales[cursor.stage][own] : 1,
                              scaled ? ring.scales[cursor.stage][own + 8] : 1};
      float products[2][64] = {};
      ptx::pin(products);
      ptx::wgmma_fence();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int step = 0; step < kDim / 16; ++step) {
          ptx::wgmma<kType>(products[half], keys + step_offset(step, kKeys),
                            columns + (step_offset(step, kRows) + half * 128 * Queries::kSpan));
        }
        ptx::wgmma_commit();
      }
      ptx::wgmma_wait<1>();
      write(scoring, item, products[0], scales, 0, key + 16 * warp);
      ptx::wgmma_wait<0>();
      ring.release(cursor);
      write(scoring, item, products[1], scales, 1, key + 16 * warp);
    }
  }

 private:
  // A thread brings one row. Those that pad a token's heads are zeros.
  __device__ void stage(const Scoring& scoring, const Item& item) {
    constexpr int kBarrier = 1;
    const int row = ptx::fresh_thread();
    const QueryRow query = scoring.query_row(item, 0, item.row_begin + row);
    const bool exists = item.row_begin + row < item.row_end && query.head < scoring.group;
    const std::byte* from = exists ? scoring.q.at(query.token, query.head) : scoring.q.data;
    const float weight = exists ? scoring.weight_of(query) * scoring.cache.a.global.of(0) / 2 : 0;
    ptx::warpgroup_sync(kBarrier, 2);
#pragma unroll
    for (int byte = 0; byte < Queries::kRowBytes; byte += 16)
      ptx::copy_async_or_zero<16>(ptx::shared_address(queries) + Queries::at(row, byte), from + byte, exists);
    weights[row / 16][row / 2 % 4][row / 8 % 2 * 2 + row % 2] = weight;
    ptx::wait_for_async_copies();
    ptx::fence_proxy_async();
    ptx::warpgroup_sync(kBarrier, 2);
  }

  // x * s + |x * s| is twice relu(x * s), and keeps a NaN.
  __device__ void write(const Scoring& scoring, const Item& item, float (&products)[64],
                        const float (&scales)[2], int half, int first_key) const {
    ptx::pin(products);
    const float signs[] = {copysignf(1, scales[0]), copysignf(1, scales[1])};
    const int lane = ptx::fresh_lane();
    float sums[2][8] = {};
#pragma unroll
    for (int run = 0; run < 8; ++run) {
      alignas(16) float four[4];
      *reinterpret_cast<float4*>(four) = *reinterpret_cast<const float4*>(weights[8 * half + run][lane % 4]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float product = products[8 * run + i];
        float& sum = sums[i / 2 % 2][run];
        sum = fmaf(fmaf(product, signs[i / 2 % 2], fabsf(product)), four[i / 4 * 2 + i % 2], sum);
      }
    }
    const int first_row = ptx::uniform(item.row_begin) + 128 * half;
    const int key = first_key + lane % 2 * 8 + lane / 4;
    const int shift = __ffs(scoring.tiling.token_rows) - 1;
    fold(sums, shift, lane, std::plus{}, [&](int column, float sum) {
      const int token = (first_row + column) >> shift;
      if (first_row + column < item.row_end && key < item.key_end && key <= item.first_position + token)
        scoring.scores_of({item.first_token + token, 0})[key] =
            sum * fabsf(lane % 2 == 0 ? scales[0] : scales[1]);
    });
  }
};

}  // namespace latens::sm90::scores
