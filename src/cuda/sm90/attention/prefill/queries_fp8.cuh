// What goes before the prefill kernel's FP8 mainloop: a warp transforms its 16 queries as the cache's keys
// were, multiplies them by the first key, and rounds each to E4M3 with a scale of its own.
#pragma once

#include <functional>

#include "cuda/common/hadamard.cuh"
#include "cuda/sm90/attention/fp8_operands.cuh"
#include "cuda/sm90/attention/prefill/stage.cuh"

namespace latens::sm90 {

template <class Config>
class QueryRounder {
  using Layout = typename Config::QueryLayout;
  static constexpr int kDim = Config::kDim;
  static constexpr int kRuns = kDim / kRun;
  static constexpr int kBlockRuns = hadamard::block_runs(kDim);
  static constexpr int kFours = (kDim + Config::kValueDim) / 4;  // of the first token
  static_assert(kFours * sizeof(float4) <= 16 * Layout::kSpan, "it takes the place of the warp's queries");

 public:
  __device__ QueryRounder(const Problem& problem, const PrefillTask& task, typename Config::Shared& shared,
                          int warp)
      : problem_(problem), task_(task), shared_(shared), thread_{warp, ptx::fresh_lane()} {}

  template <class Queries, class Start>
  __device__ void run(Queries& queries, float (&factors)[2], Start start) {
    const bool refines = ptx::uniform(refines_first_key(problem_, task_.item)) != 0;
    float4 first_token[ceil_div(kFours, 32)] = {};
    if (refines) read_first_token(first_token);
    load();
    float factor = task_.score_factor;
    float offsets[2] = {};
    if (problem_.transform) {
      scale(offsets);
      rotate();
      factor *= hadamard::normalizer(kBlockRuns);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) shared_.offsets[row(i)] = offsets[i];
    float first_scores[2] = {};
    if (refines) score_first_key(first_token, task_.negates ? -factor : factor, first_scores);
    uint32_t words[kRuns][2];
#pragma unroll
    for (int i = 0; i < 2; ++i) factors[i] = fmaxf(factor * power_of_two(-quantize(i, words)), 0x1p-126F);
    if (refines) start(first_scores, scratch() + kDim / 4);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      if constexpr (Config::kHoldsQueries) {
        queries[i / 4][i % 4] = words[i / 2][i % 2];
      } else {
        const uint32_t at = Config::RoundedLayout::at(row(i % 2), 4 * thread_.quad);
        reinterpret_cast<uint32_t&>(shared_.rounded[Config::RoundedLayout::moved(at, 0, kRun * (i / 2))]) =
            words[i / 2][i % 2];
      }
    }
  }

 private:
  [[nodiscard]] __device__ int row(int i) const { return 16 * thread_.warp + thread_.row + 8 * i; }

  // The thread's four channels of a run.
  template <class Four>
  [[nodiscard]] __device__ Four& at(int i, int run) const {
    const uint32_t first = Layout::at(row(0), thread_.quad * int{sizeof(Four)});
    return reinterpret_cast<Four&>(shared_.queries[Layout::moved(first, 8 * i, 4 * sizeof(Four) * run)]);
  }

  [[nodiscard]] __device__ float4* scratch() const {
    return reinterpret_cast<float4*>(shared_.queries + 16 * thread_.warp * Layout::kSpan);
  }

  __device__ static float sum_of_quad(float value) { return common::across_lanes<1, 4>(value, std::plus{}); }

  template <int kCount>
  __device__ void read_first_token(float4 (&fours)[kCount]) const {
    const int page = ptx::uniform(problem_.place_of(task_.item.request, 0).page);
    const int head = ptx::uniform(task_.kv_head);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int first = 4 * smaller(32 * i + thread_.lane, kFours - 1);
      const bool second = kDim % 128 == 0 ? 128 * i >= kDim : first >= kDim;
      fours[i] = refined_four<Config::kFormat>(problem_, second, page, head, second ? first - kDim : first);
    }
  }

  __device__ void load() {
    uint2 raw[kRuns][2];
    const auto read_with = [&](auto read) {
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i) raw[i / 2][i % 2] = read(i % 2, i / 2);
    };
    if (problem_.q.dtype == DType::kE4M3) {
      read_with([&](int i, int run) { return uint2{at<uint32_t>(i, run), 0}; });
    } else {
      read_with([&](int i, int run) { return at<uint2>(i, run); });
    }
    with_query_type(problem_.q.dtype, [&](auto pair_of) {
#pragma unroll
      for (int i = 0; i < 4 * kRuns; ++i) {
        const float2 pair = pair_of(raw[i / 4][i / 2 % 2], i % 2);
        values_[i / 4][i / 2 % 2][i % 2 * 2] = pair.x;
        values_[i / 4][i / 2 % 2][i % 2 * 2 + 1] = pair.y;
      }
    });
  }

  __device__ void scale(float (&offsets)[2]) {
    const auto fours_of = [&](const float* by_head) {
      return reinterpret_cast<const float4*>(by_head + task_.kv_head * kDim) + thread_.quad;
    };
    if (problem_.transform.mean != nullptr) {
      const float4* means = fours_of(problem_.transform.mean);
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i)
        offsets[i % 2] = dot(values_[i / 2][i % 2], means[i / 2 * 4], offsets[i % 2]);
      for (float& offset : offsets) offset = sum_of_quad(offset) * problem_.score_scale(task_.kv_head);
    }
    const float4* scales = fours_of(problem_.transform.scales);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float4 factors = scales[4 * run];
#pragma unroll
      for (auto& four : values_[run]) {
        four[0] *= factors.x;
        four[1] *= factors.y;
        four[2] *= factors.z;
        four[3] *= factors.w;
      }
    }
  }

  // Not normalized. Each run is rotated on the tensor cores, and the runs' butterflies lie within a thread.
  __device__ void rotate() {
    constexpr DType kType = DType::kBFloat16;
    const uint32_t eight = common::hadamard_fragment<kType>(thread_.lane);
#pragma unroll
    for (auto& [low, high] : values_) {
      const uint32_t run[] = {common::pack<kType>(low[0], low[1]), common::pack<kType>(high[0], high[1]),
                              common::pack<kType>(low[2], low[3]), common::pack<kType>(high[2], high[3])};
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        float sums[4] = {};
        ptx::mma_16x8x16<kType>(sums, run, eight, i == 0 ? eight : eight ^ 0x80008000);
        low[i] = sums[0];
        low[i + 1] = sums[1];
        high[i] = sums[2];
        high[i + 1] = sums[3];
      }
    }
#pragma unroll
    for (int distance = 1; distance < kBlockRuns; distance *= 2) {
#pragma unroll
      for (int i = 0; i < 8 * kRuns; ++i) {
        if ((i / 8 & distance) != 0) continue;
        float& low = values_[i / 8][i / 4 % 2][i % 4];
        float& high = values_[i / 8 + distance][i / 4 % 2][i % 4];
        const float sum = low + high;
        high = low - high;
        low = sum;
      }
    }
  }

  template <int kCount>
  __device__ void score_first_key(const float4 (&fours)[kCount], float factor, float (&scores)[2]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scratch()[smaller(32 * i + thread_.lane, kFours - 1)] = fours[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i)
      scores[i % 2] = dot(values_[i / 2][i % 2], scratch()[i / 2 * 4 + thread_.quad], scores[i % 2]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scores[i] = sum_of_quad(scores[i]) * factor;
      if (problem_.softcap > 0) scores[i] = common::capped(problem_, scores[i]);
      if (!problem_.sees(task_.item, task_.item.row_begin + row(i), 0)) scores[i] = -kInfinity;
    }
  }

  // Returns the exponent of the power of two by which the row was scaled.
  __device__ int quantize(int i, uint32_t (&words)[kRuns][2]) const {
    float largest = 0;
#pragma unroll
    for (int j = 0; j < 4 * kRuns; ++j) largest = fmaxf(largest, fabsf(values_[j / 4][i][j % 4]));
    const int exponent = e4m3_headroom(bits_of(common::across_lanes<1, 4>(largest, common::Larger{})));
    const float gain = task_.negates ? -power_of_two(exponent) : power_of_two(exponent);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto& four = values_[run][i];
      words[run][i] = ptx::fp32_to_e4m3({four[0] * gain, four[1] * gain, four[2] * gain, four[3] * gain});
    }
    return exponent;
  }

  const Problem& problem_;
  const PrefillTask& task_;
  typename Config::Shared& shared_;
  common::Thread thread_;
  float values_[kRuns][2][4] = {};
};

}  // namespace latens::sm90
