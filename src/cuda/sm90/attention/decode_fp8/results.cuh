// What goes after the mainloop: a row's sums meet the first key and the sink, and are written in the caller's
// basis. So splits merge as they do on a cache without a transform.
#pragma once

#include "cuda/common/attention/rows.cuh"
#include "cuda/common/hadamard.cuh"
#include "cuda/sm90/attention/decode_fp8/config.cuh"

namespace latens::sm90 {

// A thread's part of a task's result. Each probability is 2^(score - reference).
template <class Config>
struct Fp8Sums {
  using Thread = CrewThread<Config>;
  static constexpr float kUnset = -0x1p126F;  // finite, so that a masked score gives 0 and not NaN

  float out[Config::kBlocks][Config::kRows / 2] = {};
  float2 totals = {};  // of the warp's probabilities before they were rounded, in `summed_octet`
  struct {
    float reference = kUnset;
    float max_logit = kUnset;
  } own[Thread::kOwnRows];
};

template <class Config>
class ResultWriter {
  using Thread = CrewThread<Config>;
  using Chunks = RowChunks<Config::kValueDim>;
  static constexpr int kChunks = Chunks::kCount;
  // Results pass through FP16 times this, which leaves room for the rotation's sums.
  static constexpr float kGain = 4;

 public:
  __device__ ResultWriter(const Problem& problem, const WorkList& work, const common::Task& task,
                          typename Config::Crew& crew, Thread thread)
      : problem_(problem), work_(work), task_(task), crew_(crew), thread_(thread) {}

  __device__ void run(const Fp8Sums<Config>& sums) {
    read_constants();
    reinterpret_cast<float2&>(
        squad().by_warp[thread_.squad_warp()][thread_.seen_row(2 * thread_.summed_octet())]) = sums.totals;
#pragma unroll
    for (int i = 0; i < Thread::kOwnRows; ++i) squad().references[thread_.own_row(i)] = sums.own[i].reference;
    thread_.sync_crew();
#pragma unroll 1
    for (int i = 0; i < Thread::kOwnRows; ++i) weigh(thread_.own_row(i));
    __syncwarp();
    stage(sums);
    thread_.sync_crew();
    write_rows();
  }

 private:
  [[nodiscard]] __device__ typename Config::Squad& squad() const { return crew_.squads[thread_.squad()]; }

  [[nodiscard]] __device__ Destination destination(int row) const {
    return problem_.destination(work_, task_.item, task_.kv_head, task_.row_begin + row);
  }

  [[nodiscard]] __device__ int rows() const {
    return smaller(task_.row_end - task_.row_begin, Config::kRows);
  }
  [[nodiscard]] __device__ bool rotates() const { return Config::kMla && problem_.transform; }

  __device__ void read_constants() {
    const bool refines = refines_first_key(problem_, task_.item);
    const float unit = problem_.cache.value_scale().of(task_.kv_head) * (Config::kUnit / kGain);
    const Transform& transform = problem_.transform;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int at = Chunks::channel(chunk, thread_.lane) / 4;
      const auto read = [&](float (&to)[4], const void* from, bool is_there, float otherwise, float factor) {
        const float4 four = is_there ? static_cast<const float4*>(from)[at]
                                     : float4{otherwise, otherwise, otherwise, otherwise};
        to[0] = four.x * factor;
        to[1] = four.y * factor;
        to[2] = four.z * factor;
        to[3] = four.w * factor;
      };
      read(first_[chunk], crew_.first_token + (Config::kMla ? 0 : Config::kKeyDim / 4), refines, 0, kGain);
      read(scales_[chunk], transform.scales, rotates(), 1,
           rotates() ? unit * Chunks::normalizer(chunk) : unit);
      read(means_[chunk], transform.mean, rotates() && transform.mean != nullptr, 0, 1);
    }
  }

  __device__ void weigh(int row) const {
    float first = crew_.first_scores[row];
    if (problem_.softcap > 0 && first != -kInfinity) first = common::capped(problem_, first);
    float top = first;
#pragma unroll
    for (const auto& each : crew_.squads) top = fmaxf(top, each.references[row]);
    const float of_first = ptx::exp2(first - top);
    float sum = of_first;
#pragma unroll
    for (const auto& each : crew_.squads) {
      float total = 0;
#pragma unroll
      for (const auto& totals : each.by_warp) total += totals[row];
      sum = fmaf(total, ptx::exp2(each.references[row] - top), sum);
    }
    const float inverse = sum == 0 ? 0 : __fdividef(1, sum);
    float lse = sum == 0 ? -kInfinity : (top + __log2f(sum)) * kLn2 + crew_.offsets[row];
    float weight = sum == 0 ? 0 : 1;
    const float sink = problem_.sink(task_.item, task_.kv_head, task_.row_begin + smaller(row, rows() - 1));
    if (sink != -kInfinity) {
      const float largest = fmaxf(lse, sink);
      const float of_keys = __expf(lse - largest);
      const float both = of_keys + __expf(sink - largest);
      weight = __fdividef(of_keys, both);
      lse = largest + __logf(both);
    }
    squad().rescales[row] = ptx::exp2(squad().references[row] - top) * inverse * kGain;
    if (thread_.warp != 0) return;
    crew_.shares[row] = {of_first * inverse, weight};
    if (row < rows()) destination(row).write_lse(lse);
  }

  __device__ void stage(const Fp8Sums<Config>& sums) const {
    const int lane = thread_.lane;
    const int warp = thread_.warp % 4;
    const auto rescales = thread_.for_sums(squad().rescales);
#pragma unroll
    for (int block = 0; block < Config::kBlocks; ++block) {
      const int first = 32 * (Config::kBlocks * thread_.member() + block);
      const auto pair = [&](int i) {
        return common::pack<DType::kFloat16>(sums.out[block][i] * Thread::of_sum(rescales, i),
                                             sums.out[block][i + 1] * Thread::of_sum(rescales, i + 1));
      };
#pragma unroll
      for (int i = 0; i < Config::kRows / 2; i += 4) {
        if constexpr (Config::kTransposesSums) {
          const uint32_t* row = squad().result[2 * i + lane % 8];
          ptx::store_matrices_transposed(ptx::shared_address(row + first + 8 * warp + lane / 8 % 2 * 4),
                                         {pair(i), pair(i + 2)});
        } else if (i % 8 == 0) {
          const uint32_t* row = squad().result[16 * warp + lane % 16];
          ptx::store_matrices(ptx::shared_address(row + first + i + lane / 16 * 4),
                              {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
        }
      }
    }
  }

  __device__ void write_rows() const {
    const int lane = thread_.lane;
#pragma unroll 1
    for (int row = thread_.warp; row < ptx::uniform(rows()); row += Config::kWarps) {
      const auto [first, weight] = crew_.shares[row];
      float values[kChunks][4];
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i) {
        // As `store_transposed` left them.
        const int at = Chunks::channel(i / 2, lane);
        const int place = at / 64 * 32 + at / 4 % 4 * 8 + i % 2 * 4 + at / 16 % 4;
        uint32_t sum = crew_.squads[0].result[row][place];
#pragma unroll
        for (int other = 1; other < Config::kSquads; ++other)
          sum = common::plus(sum, crew_.squads[other].result[row][place]);
        const float2 pair = common::unpack<DType::kFloat16>(sum);
        values[i / 2][i % 2 * 2] = fmaf(first, first_[i / 2][i % 2 * 2], pair.x);
        values[i / 2][i % 2 * 2 + 1] = fmaf(first, first_[i / 2][i % 2 * 2 + 1], pair.y);
      }
      if (rotates()) {
#pragma unroll
        for (auto& four : values) common::rotate_by_mma<DType::kFloat16>(four, lane);
      }
#pragma unroll
      for (int i = 0; i < 4 * kChunks; ++i) {
        float& value = values[i / 4][i % 4];
        value = fmaf(value, scales_[i / 4][i % 4], means_[i / 4][i % 4]) * weight;
      }
      if (!Chunks::is_idle(0, lane))
        common::store_runs<kChunks, 4>(destination(row), 4 * lane, 128,
                                       [&](int chunk, int i) { return values[chunk][i]; });
      __syncwarp();
    }
  }

  const Problem& problem_;
  const WorkList& work_;
  const common::Task& task_;
  typename Config::Crew& crew_;
  Thread thread_;
  float first_[kChunks][4] = {};
  float scales_[kChunks][4] = {};
  float means_[kChunks][4] = {};
};

}  // namespace latens::sm90
