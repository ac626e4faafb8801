// Block scores. Each of two warpgroups holds 128 query rows in registers, and keys are wgmma's columns, so
// that a block's maximum is mostly within a thread.
#pragma once

#include "cuda/sm90/indexer/stage.cuh"

namespace latens::sm90::scores {

// A thread's part of 64 rows. It multiplies two, and writes the scores of one: the lower, if its lane is odd.
template <DType kType>
class Band {
 public:
  __device__ Band(const Scoring& scoring, const ScoringTask& task, int first_row,
                  const common::Thread& thread) {
    const Item& item = task.item;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 16 * thread.warp + thread.row + 8 * half;
      const QueryRow query = scoring.query_row(item, task.kv_head, smaller(row, item.row_end - 1));
      const auto* pairs =
          reinterpret_cast<const uint32_t*>(scoring.q.at(query.token, query.head)) + thread.quad;
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) queries_[i / 2][i % 2 * 2 + half] = pairs[4 * i];
      if (half == thread.quad % 2) {
        scores_ = scoring.scores_of(query);
        keys_ = row < item.row_end ? scoring.keys_of_row(item, row) : 0;
      }
    }
  }

  __device__ void multiply(float (&products)[kKeys / 2], ptx::Matrix keys) {
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      ptx::wgmma<kType>(products, queries_[step], keys + step_offset(step, kKeys));
    }
    ptx::wgmma_commit();
  }

  // A block is 2^`shift` keys.
  __device__ void write(float (&products)[kKeys / 2], int first_key, int shift, bool masked, float factor,
                        const float* scales) const {
    const int lane = ptx::fresh_lane();
    const bool odd = lane % 2 != 0;
    ptx::pin(products);
    if (scales != nullptr) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) products[i] *= scales[i / 4 * 8 + lane % 4 * 2 + i % 2];
    }
    float largest[2][kKeys / 16];  // by row, of each 16 keys
    if (masked) [[unlikely]] {
      const int other = __shfl_xor_sync(~0U, keys_, 1);
      const int key = first_key + lane % 4 * 2;
      const int seen[] = {(odd ? other : keys_) - key, (odd ? keys_ : other) - key};
      take_maxima(largest,
                  [&](int i) { return i / 4 * 8 + i % 2 < seen[i / 2 % 2] ? products[i] : -kInfinity; });
    } else {
      take_maxima(largest, [&](int i) { return products[i]; });
    }
    const auto larger = [](float a, float b) { return ptx::max_or_nan(a, b); };
    fold(largest, shift, lane, larger, [&](int column, float score) {
      if (first_key + column < keys_) scores_[(first_key + column) >> shift] = score * factor;
    });
  }

 private:
  template <class Score>
  __device__ static void take_maxima(float (&largest)[2][kKeys / 16], Score product) {
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const int first = i / 2 * 8 + i % 2 * 2;
      largest[i % 2][i / 2] = ptx::max_or_nan(ptx::max_or_nan(product(first), product(first + 1)),
                                              ptx::max_or_nan(product(first + 4), product(first + 5)));
    }
  }

  uint32_t queries_[kDim / 16][4];
  float* scores_ = nullptr;
  int keys_ = 0;  // that its row sees
};

template <DType kType>
struct BlockScorer {
  Ring ring;

  __device__ void run(const Scoring& scoring, const common::TensorMaps& tma, const ScoringTask& task,
                      Cursor& cursor, int warp) {
    const Item& item = task.item;
    const int shift = __ffs(scoring.block.value) - 1;
    const int first_row = item.row_begin + warp / 4 * 128;
    const common::Thread thread{warp % 4, ptx::fresh_lane()};
    Band<kType> first(scoring, task, first_row, thread);
    Band<kType> second(scoring, task, first_row + 64, thread);
    const int unmasked = ptx::uniform(scoring.keys_of_row(item, first_row));
    const float factor = scoring.cache.a.global.of(task.kv_head);
    for (int key = item.key_begin; key < item.key_end; key += kKeys, cursor.advance()) {
      const ptx::Matrix keys = ring.await(cursor, tma, key + kKeys <= item.key_end);
      if (first_row < item.row_end) {
        const float* scales =
            scoring.cache.format() == Format::kFP8Block ? ring.scales[cursor.stage] : nullptr;
        float products[2][kKeys / 2] = {};
        ptx::pin(products);
        ptx::wgmma_fence();
        first.multiply(products[0], keys);
        second.multiply(products[1], keys);
        ptx::wgmma_wait<1>();
        first.write(products[0], key, shift, key + kKeys > unmasked, factor, scales);
        ptx::wgmma_wait<0>();
        second.write(products[1], key, shift, key + kKeys > unmasked, factor, scales);
      }
      ring.release(cursor);
    }
  }
};

}  // namespace latens::sm90::scores
