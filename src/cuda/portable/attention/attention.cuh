// Attention by mma.sync, with formats and dimensions as run-time data.
//
// For each tile of keys a block loads it, scores it, takes the softmax and adds up the values. Scores and
// probabilities pass through shared memory, so each step can share out its work in its own way: by keys, by
// rows and by value columns. The last keeps 576 columns of output within the registers.
#pragma once

#include "cuda/common/attention/flush.cuh"
#include "cuda/common/attention/rows.cuh"
#include "cuda/portable/attention/loader.cuh"
#include "cuda/ptx/mma.cuh"

namespace latens::portable {

inline constexpr int kFragment = 16;  // rows, keys and columns are multiplied 16 by 16

struct Shape {
  DType type;
  int rows;
  int keys;
  int warps;
  int max_dim;
  int blocks_per_sm;  // that the registers must allow

  [[nodiscard]] constexpr int threads() const { return 32 * warps; }
  [[nodiscard]] constexpr int fp8_blocks() const { return max_dim / fp8_block::kMlaBlock; }
  [[nodiscard]] constexpr int score_fragments() const { return rows / kFragment * (keys / kFragment); }
  [[nodiscard]] constexpr int column_fragments() const {
    return ceil_div(max_dim / kFragment, warps);
  }  // a warp's
  [[nodiscard]] constexpr int thread_sums() const { return 8 * (rows / kFragment) * column_fragments(); }
  // Where warps outnumber the fragments of scores, several share one, and each takes some of the columns.
  [[nodiscard]] constexpr int score_parts() const { return ceil_div(warps, score_fragments()); }
};

// The bytes between rows in shared memory: an odd number of chunks, so that ldmatrix meets no bank conflict.
LATENS_HD int row_stride(int dim) { return 2 * dim + static_cast<int>(sizeof(Chunk)); }

// The queries follow it, and then the tile, with planes a and b side by side.
template <Shape kShape>
struct alignas(16) SharedState {
  float scores[kShape.score_parts()][kShape.rows][kShape.keys + 8];
  uint32_t probs[kShape.rows][kShape.keys / 2 + 4];
  float block_scales[kShape.fp8_blocks()][kShape.keys];
  float factors[kShape.rows];  // for each row's output: its rescale, and at last its normalizer
  Place places[2][kShape.keys];

  static int bytes(const CacheView& cache) {
    return static_cast<int>(sizeof(SharedState)) + kShape.rows * row_stride(padded(cache.key_dim())) +
           kShape.keys * row_stride(padded(cache.a.dim) + padded(cache.b.dim));
  }
};

template <Shape kShape>
class Attention {
 public:
  using FlushScratch = common::FlushScratch<kShape.warps, kShape.thread_sums() + 4>;

  __device__ Attention(const Problem& problem, const WorkList& work, const common::Task& task,
                       std::byte* memory)
      : problem_(problem),
        cache_(problem.cache),
        work_(work),
        task_(task),
        shared_(*reinterpret_cast<SharedState<kShape>*>(memory)),
        queries_(memory + sizeof(shared_)),
        tile_(queries_ + kRows * query_stride()),
        keys_{problem.visible(task.item, task.row_begin).begin,
              problem.visible(task.item, std::min(task.row_begin + kRows, task.row_end) - 1).end} {}

  __device__ void run() {
    Output out{};  // as a member, it makes nvcc keep the whole object in memory
    load_queries();
    if (thread() < kKeys) shared_.places[0][thread()] = locate(keys_.begin);
    __syncthreads();
    common::FlushClock clock;
    for (int first_key = keys_.begin, turn = 0; first_key < keys_.end; first_key += kKeys, turn ^= 1) {
      if (clock.is_due(first_key - keys_.begin)) [[unlikely]] {
        flush(out, clock.has_flushed(), first_key + kKeys >= keys_.end);
        clock.reschedule(first_key - keys_.begin, keys_.end - keys_.begin - kKeys);
      }
      const Place next = thread() < kKeys ? locate(first_key + kKeys) : Place{};
      load_tile(shared_.places[turn]);
      if (thread() < kKeys) shared_.places[turn ^ 1][thread()] = next;
      ptx::wait_for_async_copies();
      __syncthreads();
      Tiles::prefetch(cache_.a, shared_.places[turn ^ 1]);
      Tiles::prefetch(cache_.b, shared_.places[turn ^ 1]);
      score();
      __syncthreads();
      online_softmax(first_key);
      __syncthreads();
      add_values(out);
      __syncthreads();
    }
    ptx::wait_for_async_copies();  // of the queries, if there was no key
    finish(out);
  }

 private:
  static constexpr DType kType = kShape.type;
  static constexpr int kRows = kShape.rows;
  static constexpr int kKeys = kShape.keys;
  static constexpr int kWarps = kShape.warps;
  static constexpr int kScoreFragments = kShape.score_fragments();
  static constexpr int kScoreParts = kShape.score_parts();
  static constexpr int kRowFragments = kRows / kFragment;
  static constexpr int kColumnFragments = kShape.column_fragments();
  static constexpr int kSoftmaxLanes = kShape.threads() / kRows;  // that share a row
  // In FP16 the largest probability is 2^15 and not 1, or small ones would vanish.
  static constexpr float kProbExponent = kType == DType::kFloat16 ? 15.0F : 0.0F;

  using Tiles = Loader<kType, kKeys, 32 * kWarps>;
  using Sums = float[2][4];  // a fragment, as two of mma's results
  using Output = Sums[kRowFragments][kColumnFragments];

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int warp() { return static_cast<int>(threadIdx.x / 32); }
  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }
  // A lane's sums[half][2 * lower + i] lie in row sum_row() + 8 * lower, column sum_column() + 8 * half + i.
  __device__ static int sum_row() { return lane() / 4; }
  __device__ static int sum_column() { return lane() % 4 * 2; }

  // What a lane gives ldmatrix for the fragment at `corner`. It then receives the quarters in mma's order
  // for `a`: top left, bottom left, top right, bottom right.
  __device__ static uint32_t fragment_address(const void* corner, int stride) {
    return ptx::shared_address(corner) + lane() % kFragment * stride + lane() / kFragment * sizeof(Chunk);
  }

  [[nodiscard]] __device__ int query_stride() const { return row_stride(padded(cache_.key_dim())); }
  [[nodiscard]] __device__ int tile_stride() const {
    return row_stride(padded(cache_.a.dim) + padded(cache_.b.dim));
  }
  [[nodiscard]] __device__ bool has_block_scales() const { return cache_.format() == Format::kFP8Block; }

  [[nodiscard]] __device__ Place locate(int first_key) const {
    const int key = first_key + thread();
    if (key >= keys_.end) return {kAbsent, 0, task_.kv_head};
    return problem_.place_of(task_.item.request, problem_.key_offset(task_.item.request) + key,
                             task_.kv_head);
  }

  __device__ void load_queries() {
#pragma unroll 1
    for (int row = thread() / kRowLanes; row < kRows; row += 32 * kWarps / kRowLanes) {
      const auto [token, head] =
          problem_.source_row(task_.item, task_.kv_head, smaller(task_.row_begin + row, task_.row_end - 1));
      const bool present = task_.row_begin + row < task_.row_end;
      std::byte* to = queries_ + row * query_stride();
      copy_row(to, problem_.q.at(token, head), cache_.a.dim, present);
      if (cache_.is_latent())
        copy_row(to + 2 * cache_.a.dim, problem_.q_rope.at(token, head), cache_.b.dim, present);
    }
  }

  __device__ void load_tile(const Place* places) {
    static_assert(kShape.threads() >= kKeys * kShape.fp8_blocks());
    const int block = thread() / kKeys;
    const Place place = places[thread() % kKeys];
    const bool scaled =
        has_block_scales() && place.page != kAbsent && block * fp8_block::kMlaBlock < cache_.a.dim;
    const float scale = scaled ? fp8_scale(cache_.a, place, block) : 0.0F;
#pragma unroll 1
    for (int plane = 0; plane < 2; ++plane) {
      Tiles::load(plane == 0 ? cache_.a : cache_.b, places, tile_ + plane * 2 * padded(cache_.a.dim),
                  tile_stride());
    }
    if (block < kShape.fp8_blocks()) shared_.block_scales[block][thread() % kKeys] = scale;
  }

  template <DType kOperands>
  __device__ static void add_dots(Sums& sums, const uint32_t (&queries)[4], const uint32_t (&keys)[4]) {
    ptx::mma_16x8x16<kOperands>(sums[0], queries, keys[0], keys[2]);
    ptx::mma_16x8x16<kOperands>(sums[1], queries, keys[1], keys[3]);
  }

  // FP16 queries meet fp8_block's BF16 RoPE as two BF16 terms, since neither type holds the other.
  __device__ static void add_mixed_dots(Sums& sums, const uint32_t (&queries)[4], const uint32_t (&keys)[4]) {
    uint32_t terms[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 pair = common::bf16_terms(queries[i]);
      terms[0][i] = pair.x;
      terms[1][i] = pair.y;
    }
    for (const auto& term : terms) add_dots<DType::kBFloat16>(sums, term, keys);
  }

  // Scores are in base 2. Columns come in spans that share their scales: blocks, or else whole planes.
  __device__ void score() {
#pragma unroll 1
    for (int job = warp(); job < kScoreFragments * kScoreParts; job += kWarps) {
      const int part = job / kScoreFragments;
      const int row = job % kRowFragments * kFragment;
      const int key = job % kScoreFragments / kRowFragments * kFragment;
      const uint32_t queries = fragment_address(queries_ + row * query_stride(), query_stride());
      const uint32_t keys = fragment_address(tile_ + key * tile_stride(), tile_stride());
      Sums scores{};
#pragma unroll 1
      for (int begin = 0, end = 0; begin < cache_.key_dim(); begin = end) {
        const bool is_rope = begin >= cache_.a.dim;
        const bool is_block = !is_rope && has_block_scales();
        const Plane& plane = is_rope ? cache_.b : cache_.a;
        const float factor = problem_.score_scale(task_.kv_head) * kLog2E * plane.global.of(task_.kv_head);
        const bool mixed = kType == DType::kFloat16 && plane.format == Format::kBF16;
        end = begin + (is_block ? fp8_block::kMlaBlock : plane.dim);
        Sums sums{};
#pragma unroll 4
        for (int column = begin + part * kFragment; column < end; column += kScoreParts * kFragment) {
          uint32_t a[4];
          uint32_t b[4];
          ptx::load_matrices(a, queries + 2 * column);
          ptx::load_matrices(b, keys + 2 * column);
          if (mixed) {
            add_mixed_dots(sums, a, b);
          } else {
            add_dots<kType>(sums, a, b);
          }
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int column = key + sum_column() + i / 4 * 8 + i % 2;
          const float scale = is_block ? shared_.block_scales[begin / fp8_block::kMlaBlock][column] : 1.0F;
          scores[i / 4][i % 4] += sums[i / 4][i % 4] * scale * factor;
        }
      }
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        float* to = &shared_.scores[part][row + sum_row() + i % 4 / 2 * 8][key + sum_column() + i / 4 * 8];
        *reinterpret_cast<float2*>(to) = {scores[i / 4][i % 4], scores[i / 4][i % 4 + 1]};
      }
    }
  }

  // Float32 block scales could take values out of FP16's range, so values are counted in a unit: the power
  // of two below the largest scale so far. Returns the factor by which that rescales the output so far.
  __device__ float raise_value_unit() {
    float largest = value_unit_;
    for (const auto& scales : shared_.block_scales) {
      for (int key = lane(); key < kKeys; key += 32) largest = fmaxf(largest, fabsf(scales[key]));
    }
    const float unit =
        float_of(bits_of(common::across_lanes<1, 32>(largest, common::Larger{})) & 0x7F800000U);
    const float unit_rescale = value_unit_ / unit;
    value_unit_ = unit;
    return unit_rescale;
  }

  // In the softmax a thread takes pairs of neighbouring keys.
  __device__ static int pair_of(int i) { return thread() % kSoftmaxLanes + i * kSoftmaxLanes; }

  template <int kCount>
  __device__ void mask(float (&scores)[kCount], int row, int first_key) const {
    const auto key_of = [&](int i) { return first_key + 2 * pair_of(i / 2) + i % 2; };
    const KeyRange plain = problem_.seen_by_all(task_.item, row, row + 1);
    if (plain.holds(first_key, kKeys)) return;
    if (problem_.has_tree()) {
      return common::mask_by_tree(scores, problem_, task_.item, [&](int i) { return int2{row, key_of(i)}; });
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!plain.holds(key_of(i))) scores[i] = -kInfinity;
    }
  }

  // In FP16 the running max also falls to a tile that lies far below it, or keys after a sink would
  // underflow.
  __device__ float running_max_for(float tile_max) {
    if constexpr (kType != DType::kFloat16) return fmaxf(running_max_, tile_max);
    constexpr float kSlack = 8;
    constexpr float kDepth = 40;  // below the row's max logit, which keeps the sums finite
    max_logit_ = fmaxf(max_logit_, tile_max);
    const bool stays = tile_max <= running_max_ && tile_max >= running_max_ - kSlack;
    return stays ? running_max_ : fmaxf(tile_max, max_logit_ - kDepth);
  }

  __device__ void online_softmax(int first_key) {
    constexpr int kPairs = kKeys / 2 / kSoftmaxLanes;
    const int row = thread() / kSoftmaxLanes;
    float scores[2 * kPairs]{};
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      for (const auto& part : shared_.scores) {
        const float2 term = *reinterpret_cast<const float2*>(&part[row][2 * pair_of(i)]);
        scores[2 * i] += term.x;
        scores[2 * i + 1] += term.y;
      }
    }
    if (problem_.softcap > 0) {
      const int own = smaller(task_.row_begin + row, task_.row_end - 1);
      const float offset = problem_.score_offset(task_.item, task_.kv_head, own) * kLog2E;
#pragma unroll
      for (float& score : scores) score = common::capped(problem_, score + offset);
    }
    mask(scores, task_.row_begin + row, first_key);
    float max_logit = -kInfinity;
#pragma unroll
    for (const float score : scores) max_logit = fmaxf(max_logit, score);
    max_logit = common::across_lanes<1, kSoftmaxLanes>(max_logit, common::Larger{});
    const float running_max = running_max_for(max_logit);
    const float origin = running_max == -kInfinity ? 0.0F : running_max;
    const float rescale = ptx::exp2(running_max_ - origin);
    running_max_ = running_max;
    sum_ *= rescale;
    rounded_sum_ *= rescale;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float even = ptx::exp2(scores[2 * i] - origin + kProbExponent);
      const float odd = ptx::exp2(scores[2 * i + 1] - origin + kProbExponent);
      const uint32_t pair = common::pack<kType>(even, odd);
      const float2 rounded = common::unpack<kType>(pair);
      shared_.probs[row][pair_of(i)] = pair;
      sum_ += even + odd;
      rounded_sum_ += rounded.x + rounded.y;
    }
    const float unit_rescale = has_block_scales() ? raise_value_unit() : 1.0F;
    if (thread() % kSoftmaxLanes == 0) shared_.factors[row] = rescale * unit_rescale;
  }

  // Transposed, a lane's values[i] are one column of two keys, from sum_column() + 8 * (i % 2).
  __device__ void scale_values(uint32_t (&values)[4], const float* scales, float inverse_unit) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 scale = *reinterpret_cast<const float2*>(scales + sum_column() + i % 2 * 8);
      const float2 codes = common::unpack<kType>(values[i]);
      values[i] = common::pack<kType>(codes.x * (scale.x * inverse_unit), codes.y * (scale.y * inverse_unit));
    }
  }

  __device__ static int column_of(int fragment) { return (warp() + fragment * kWarps) * kFragment; }

  __device__ void scale_output(Output& out) {
#pragma unroll
    for (int i = 0; i < 2 * kRowFragments; ++i) {
      const float factor = shared_.factors[8 * i + sum_row()];
#pragma unroll
      for (int j = 0; j < 4 * kColumnFragments; ++j)
        out[i / 2][j / 4][j / 2 % 2][i % 2 * 2 + j % 2] *= factor;
    }
  }

  __device__ void add_values(Output& out) {
    scale_output(out);
    const uint32_t values =
        fragment_address(tile_ + (cache_.is_latent() ? 0 : 2 * padded(cache_.a.dim)), tile_stride());
    const float inverse_unit = has_block_scales() ? 1.0F / value_unit_ : 1.0F;
    const int dim = cache_.value_dim();
#pragma unroll 2
    for (int key = 0; key < kKeys; key += kFragment) {
      uint32_t probs[kRowFragments][4];
#pragma unroll
      for (int i = 0; i < kRowFragments; ++i) {
        ptx::load_matrices(
            probs[i], fragment_address(&shared_.probs[i * kFragment][key / 2], sizeof(shared_.probs[0])));
      }
#pragma unroll
      for (int j = 0; j < kColumnFragments; ++j) {
        if (column_of(j) >= dim) continue;
        uint32_t b[4];
        ptx::load_matrices_transposed(b, values + key * tile_stride() + 2 * column_of(j));
        if (has_block_scales()) {
          scale_values(b, &shared_.block_scales[column_of(j) / fp8_block::kMlaBlock][key], inverse_unit);
        }
#pragma unroll
        for (int i = 0; i < kRowFragments; ++i) {
          ptx::mma_16x8x16<kType>(out[i][j][0], probs[i], b[0], b[1]);
          ptx::mma_16x8x16<kType>(out[i][j][1], probs[i], b[2], b[3]);
        }
      }
    }
  }

  // As common::flush, but the running max and the unit stay.
  __device__ void flush(Output& out, bool has_flushed, bool is_last) {
    constexpr int kSums = kShape.thread_sums();
    const FlushScratch room(work_, warp());
    if (has_flushed) {
      const float rescale = room[kSums] == running_max_ ? 1.0F : ptx::exp2(room[kSums] - running_max_);
      sum_ = fmaf(room[kSums + 1], rescale, sum_);
      rounded_sum_ = fmaf(room[kSums + 2], rescale, rounded_sum_);
      if (thread() % kSoftmaxLanes == 0)
        shared_.factors[thread() / kSoftmaxLanes] = rescale * (room[kSums + 3] / value_unit_);
      __syncthreads();
    }
    common::flush_sums(room, has_flushed, is_last, reinterpret_cast<float (&)[kSums]>(out), [&](int i) {
      return float2{1, shared_.factors[i / (8 * kColumnFragments) * kFragment + i / 2 % 2 * 8 + sum_row()]};
    });
    if (is_last) return;
    room[kSums] = running_max_;
    room[kSums + 1] = sum_;
    room[kSums + 2] = rounded_sum_;
    room[kSums + 3] = value_unit_;
    sum_ = rounded_sum_ = 0.0F;
  }

  __device__ void finish(const Output& out) {
    const auto add = [](float a, float b) { return a + b; };
    const float sum = common::across_lanes<1, kSoftmaxLanes>(sum_, add);
    const float rounded_sum = common::across_lanes<1, kSoftmaxLanes>(rounded_sum_, add);
    const int own_row = thread() / kSoftmaxLanes;
    if (thread() % kSoftmaxLanes == 0 && task_.row_begin + own_row < task_.row_end) {
      const float sink =
          __fmul_rn(problem_.sink(task_.item, task_.kv_head, task_.row_begin + own_row), kLog2E);
      const float max_logit = fmaxf(running_max_, sink);
      const float rescale = max_logit == running_max_ ? 1.0F : ptx::exp2(running_max_ - max_logit);
      const float prob = sink == -kInfinity ? 0.0F : ptx::exp2(sink - max_logit + kProbExponent);
      shared_.factors[own_row] = sum == 0.0F ? 0.0F : rescale / (rounded_sum * rescale + prob);
      problem_.destination(work_, task_.item, task_.kv_head, task_.row_begin + own_row)
          .write_lse((max_logit + (log2f(sum * rescale + prob) - kProbExponent)) * kLn2);
    }
    __syncthreads();
    const float unit = cache_.value_scale().of(task_.kv_head) * (has_block_scales() ? value_unit_ : 1.0F);
#pragma unroll
    for (int i = 0; i < 2 * kRowFragments; ++i) {
      const int row = 8 * i + sum_row();
      if (task_.row_begin + row >= task_.row_end) continue;
      const Destination to = problem_.destination(work_, task_.item, task_.kv_head, task_.row_begin + row);
      const float factor = shared_.factors[row];
#pragma unroll
      for (int j = 0; j < 2 * kColumnFragments; ++j) {
        const int first = column_of(j / 2) + j % 2 * 8;
        if (first >= cache_.value_dim()) continue;
        common::store_runs<1, 2>(to, first + sum_column(), 0, [&](int, int column) {
          return factor == 0.0F ? 0.0F : out[i / 2][j / 2][j % 2][i % 2 * 2 + column] * factor * unit;
        });
      }
    }
    // The next task writes `factors` only after a barrier of its own.
  }

  const Problem& problem_;
  const CacheView& cache_;
  const WorkList& work_;
  const common::Task& task_;
  SharedState<kShape>& shared_;
  std::byte* queries_;
  std::byte* tile_;
  KeyRange keys_;

  // The softmax of this thread's row. The sums are over its own keys.
  float running_max_ = -kInfinity;
  float max_logit_ = -kInfinity;  // kept in FP16
  float sum_ = 0.0F;
  float rounded_sum_ = 0.0F;  // of the probabilities as they were multiplied, so that they come to exactly 1
  float value_unit_ = power_of_two(-126);
};

}  // namespace latens::portable
