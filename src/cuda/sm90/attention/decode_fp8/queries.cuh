// What goes before the mainloop: each row's query is transformed as the cache's keys were, and rounded to
// E4M3 with a scale of its own. problems/transform/attention.h does the first for other kernels.
#pragma once

#include "cuda/common/attention/rows.cuh"
#include "cuda/common/hadamard.cuh"
#include "cuda/sm90/attention/decode_fp8/config.cuh"
#include "cuda/sm90/attention/fp8_operands.cuh"

namespace latens::sm90 {

template <class Config>
class QueryStager {
  using Chunks = RowChunks<Config::kKeyDim>;
  static constexpr int kChunks = Chunks::kCount;
  static constexpr int kNopeDim = Config::Stage::kDim;
  // A warp's rows at a time, enough to hide their instructions' latency.
  static constexpr int kBatch =
      std::clamp(4 / kChunks, Config::kRows < 64 ? 1 : 2, Config::kRows / Config::kWarps);
  using Raw = uint2[kBatch][kChunks];
  using Values = float[kChunks][4];

 public:
  __device__ QueryStager(const Problem& problem, const common::Task& task, typename Config::Crew& crew,
                         CrewThread<Config> thread)
      : problem_(problem), task_(task), crew_(crew), thread_(thread) {}

  __device__ void run() {
    constexpr int kStride = kBatch * Config::kWarps;
    const int rows = ptx::uniform(smaller(task_.row_end - task_.row_begin, Config::kRows));
    Raw raw;
    load(raw, thread_.warp);
    read_constants();
    refines_ = ptx::uniform(refines_first_key(problem_, task_.item)) != 0;
    if (refines_) read_first_token();
#pragma unroll 1
    for (int row = thread_.warp; row < rows; row += kStride) {
      Values values[kBatch];
      unpack(values, raw);
      if (Config::kRows > kStride && row + kStride < rows) load(raw, row + kStride);
      transform(values, row);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) quantize(values[i], row + i * Config::kWarps);
    }
    ptx::fence_proxy_async();
    thread_.sync_crew();
  }

 private:
  __device__ static constexpr bool is_rope(int chunk) { return 128 * chunk >= kNopeDim; }
  [[nodiscard]] __device__ int channel(int chunk) const { return Chunks::channel(chunk, thread_.lane); }

  __device__ static float sum_of_lanes(float value) {
    return common::across_lanes<1, 32>(value, std::plus{});
  }

  __device__ void load(Raw& raw, int first_row) const {
    const int size = problem_.q.dtype == DType::kE4M3 ? 1 : 2;
    const auto load_with = [&](auto read) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = smaller(task_.row_begin + first_row + i * Config::kWarps, task_.row_end - 1);
        const QueryRow query = problem_.source_row(task_.item, task_.kv_head, row);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          const Rows& part = is_rope(chunk) ? problem_.q_rope : problem_.q;
          raw[i][chunk] = read(part.at(query.token, query.head) + size * (channel(chunk) % kNopeDim));
        }
      }
    };
    if (((problem_.q.address_bits() | problem_.q_rope.address_bits()) & (4 * size - 1)) != 0) [[unlikely]] {
      load_with([&](const std::byte* from) {
        uint64_t bits = 0;
#pragma unroll 1
        for (int i = 0; i < 4 * size; ++i) bits |= static_cast<uint64_t>(from[i]) << 8 * i;
        return uint2{static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)};
      });
    } else if (size == 1) {
      load_with([](const std::byte* from) { return uint2{*reinterpret_cast<const uint32_t*>(from), 0}; });
    } else {
      load_with([](const std::byte* from) { return *reinterpret_cast<const uint2*>(from); });
    }
  }

  __device__ void unpack(Values (&values)[kBatch], const Raw& raw) const {
    with_query_type(problem_.q.dtype, [&](auto pair_of) {
#pragma unroll
      for (int i = 0; i < kBatch * kChunks * 2; ++i) {
        const float2 pair = pair_of(raw[i / 2 / kChunks][i / 2 % kChunks], i % 2);
        values[i / 2 / kChunks][i / 2 % kChunks][i % 2 * 2] = pair.x;
        values[i / 2 / kChunks][i / 2 % kChunks][i % 2 * 2 + 1] = pair.y;
      }
    });
  }

  // Both parts of a latent's key meet in one accumulator, so its RoPE queries make up for the difference in
  // their units.
  __device__ void read_constants() {
    const int head = task_.kv_head;
    const float unit = problem_.cache.a.global.of(head) * Config::kUnit;
    scale_ = problem_.score_scale(head);
    factor_ = scale_ * unit * kLog2E;
    const float rope_factor = Config::kFormat == Format::kNVFP4 ? __frcp_rn(unit) : 1;
    const Transform& transform = problem_.transform;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int at = (head * Config::kKeyDim + channel(chunk)) / 4;
      const bool is_idle = Chunks::is_idle(chunk, thread_.lane);
      const float4 scales =
          transform ? reinterpret_cast<const float4*>(transform.scales)[at] : float4{1, 1, 1, 1};
      means_[chunk] = transform.mean != nullptr && !is_idle
                          ? reinterpret_cast<const float4*>(transform.mean)[at]
                          : float4{};
      float factor = is_rope(chunk) ? rope_factor : 1;
      if (transform) factor *= is_idle ? 0 : Chunks::normalizer(chunk);
      scales_[chunk] = {scales.x * factor, scales.y * factor, scales.z * factor, scales.w * factor};
    }
  }

  __device__ void read_first_token() const {
    static_assert(sizeof(crew_.first_token) / sizeof(float4) <= 32 * Config::kWarps);
    const int index = 32 * thread_.warp + thread_.lane;
    const bool second = 4 * index >= kNopeDim;
    const int page = problem_.place_of(task_.item.request, 0).page;
    constexpr int kQuarter = Config::Stage::kIsRecord ? Config::Stage::kQuarter : 0;
    const int first = 4 * index % kNopeDim;
    if (index < int{sizeof(crew_.first_token) / sizeof(float4)}) {
      crew_.first_token[index] =
          Config::kMla && second
              ? refined_four<Format::kFP8>(problem_, true, page, task_.kv_head, first)
              : refined_four<Config::kFormat, kQuarter>(problem_, second, page, task_.kv_head, first);
    }
    thread_.sync_crew();
  }

  __device__ void transform(Values (&values)[kBatch], int first_row) const {
    float offsets[kBatch] = {};
    float firsts[kBatch] = {};
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kBatch * kChunks; ++i)
        visit(values[i / kChunks][i % kChunks], i / kChunks, i % kChunks);
    };
    for_each([&](float (&four)[4], int i, int chunk) {
      offsets[i] = dot(four, means_[chunk], offsets[i]);
      four[0] *= scales_[chunk].x;
      four[1] *= scales_[chunk].y;
      four[2] *= scales_[chunk].z;
      four[3] *= scales_[chunk].w;
    });
    if (problem_.transform) {
      for_each([&](float (&four)[4], int i, int chunk) {
        common::rotate_by_mma<DType::kBFloat16>(four, thread_.lane);
        const float sum = dot(four, crew_.first_token[channel(chunk) / 4], firsts[i]);
        if (!Chunks::is_idle(chunk, thread_.lane)) firsts[i] = sum;
      });
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        offsets[i] = sum_of_lanes(offsets[i]);
        firsts[i] = sum_of_lanes(firsts[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      crew_.offsets[first_row + i * Config::kWarps] = offsets[i] * scale_;
      crew_.first_scores[first_row + i * Config::kWarps] = refines_ ? firsts[i] * factor_ : -kInfinity;
    }
  }

  __device__ void quantize(const Values& values, int row) const {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) largest = fmaxf(largest, fabsf(values[i / 4][i % 4]));
    const int exponent = e4m3_headroom(__reduce_max_sync(~0U, __float_as_uint(largest)));
    crew_.factors[row] = factor_ * power_of_two(-exponent);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      // RunReader gives a thread 16 neighbouring channels, where wgmma has four in each 16.
      const int at = channel(chunk);
      float rest[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) rest[i] = values[chunk][i] * power_of_two(exponent);
#pragma unroll
      for (int term = 0; term < Config::kTerms; ++term) {
        const uint32_t word = ptx::fp32_to_e4m3(rest);
        crew_.queries.pairs[at / 64 * 4 + at / 4 % 4][term * Config::kRows + row][at / 16 % 4] = word;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          rest[i] -= __low2float(common::both(common::e4m3_pair(word, i / 2), i % 2));
      }
    }
  }

  const Problem& problem_;
  const common::Task& task_;
  typename Config::Crew& crew_;
  CrewThread<Config> thread_;
  bool refines_ = false;
  float scale_ = 0;
  float factor_ = 0;
  float4 scales_[kChunks] = {};
  float4 means_[kChunks] = {};
};

}  // namespace latens::sm90
