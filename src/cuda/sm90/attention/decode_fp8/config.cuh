// The shape of an FP8 decode kernel, and what its warpgroups share.
#pragma once

#include "cuda/sm90/attention/decode_fp8/joined_stage.cuh"
#include "cuda/sm90/attention/lookup.cuh"

namespace latens::sm90 {

// A block has kCrews crews, each with tasks of its own. A crew's kSquads squads take a task's rounds in turn.
// In a round, each of a squad's kSquad warpgroups scores kTiles tiles of keys, and then sums its own channels
// of all the round's values. With kTerms of 2, a query is the sum of two E4M3 vectors.
template <Format kFormat_, class Shape_, int kRows_, int kTerms_, int kCrews_, int kSquads_, int kSquad_,
          int kTiles_>
struct Fp8DecodeConfig {
  static constexpr Format kFormat = kFormat_;
  static constexpr int kRows = kRows_;
  static constexpr int kTerms = kTerms_;
  static constexpr int kCrews = kCrews_;
  static constexpr int kSquads = kSquads_;
  static constexpr int kSquad = kSquad_;
  static constexpr int kTiles = kTiles_;
  static_assert(kFormat == Format::kFP8 || kFormat == Format::kNVFP4);

  static constexpr bool kJoined = kIsJoined<Shape_>;
  using Stage = std::conditional_t<kJoined, JoinedStage<Shape_::kGeometry.key_dim>,
                                   sm90::Stage<kFormat, Shape_, false>>;
  static constexpr bool kMla = Stage::kMla;
  static constexpr int kKeyDim = Stage::kGeometry.key_dim;
  static constexpr int kValueDim = Stage::kGeometry.value_dim;
  static constexpr int kCrew = kSquads * kSquad;
  static constexpr int kWarps = 4 * kCrew;
  static constexpr int kRoundTiles = kSquad * kTiles;
  static constexpr int kRoundKeys = kRoundTiles * common::kTileKeys;
  static constexpr int kBlocks = kValueDim / 64 / kSquad;  // of 64 channels, that a warpgroup sums
  // 64 rows fill wgmma's own, so the second product is O += P V. P is then in registers, which halves the
  // reads of shared memory.
  static constexpr bool kTransposesSums = kRows < 64;
  static constexpr int kMostStages = 8;

  static constexpr float kUnit = e4m3_unit(kFormat);

  // Rows are numbered within the task. Scores are in base 2, and lack the offset.
  struct Squad {
    union {
      struct {
        common::Operand<kValueDim, kRoundKeys / 2> values;  // transposed
        common::Operand<kRows, kRoundKeys / 2> probs;
      } round;
      uint32_t result[kRows][kValueDim / 2 + 4];  // FP16, padded against bank conflicts
    };
    alignas(16) float by_warp[4 * kSquad][kRows];
    float references[kRows];  // what the round's scores are reduced by
    float rescales[kRows];    // of the sums so far
    ptx::Barrier full[kMostStages];
    ptx::Barrier empty[kMostStages];
  };

  struct Crew {
    common::Operand<kTerms * kRows, kKeyDim / 2> queries;
    Squad squads[kSquads];
    float2 shares[kRows];  // the first key's of all keys', and theirs beside the sink
    float factors[kRows];  // from products to scores
    float offsets[kRows];  // what centring took from the scores, in natural log
    float first_scores[kRows];
    float4 first_token[(kMla ? kKeyDim : kKeyDim + kValueDim) / 4];  // with its residual
  };

  static constexpr int kStages =
      std::min<int>(kMostStages, ((common::kSharedBytes - sizeof(Tables<kFormat>)) / kCrews - sizeof(Crew)) /
                                     kSquads / sizeof(Stage));
  static_assert(kStages >= kRoundTiles);

  struct Shared {
    Stage stages[kCrews][kSquads][kStages];
    Crew crews[kCrews];
    Tables<kFormat> tables;
  };
};

// A thread of a crew. A transposed product's accumulator i is of its seen row i / 4 * 2 + i % 2.
template <class Config>
struct CrewThread {
  static constexpr int kSeenRows = Config::kRows / 4;
  // Each warp works out what concerns a whole row, and a lane does so for these.
  static constexpr int kOwnRows = ceil_div(Config::kRows, 32);

  int crew;
  int warp;  // within it
  int lane = ptx::fresh_lane();

  [[nodiscard]] __device__ int squad() const { return Config::kSquads > 1 ? warp / 4 / Config::kSquad : 0; }
  [[nodiscard]] __device__ int squad_warp() const { return warp % (4 * Config::kSquad); }
  [[nodiscard]] __device__ int member() const { return Config::kSquad > 1 ? squad_warp() / 4 : 0; }
  [[nodiscard]] __device__ int seen_row(int i) const { return i / 2 * 8 + lane % 4 * 2 + i % 2; }
  // An array's entries for seen rows 2 * octet and the next.
  [[nodiscard]] __device__ float2 pair_of(const float* by_row, int octet) const {
    return reinterpret_cast<const float2&>(by_row[seen_row(2 * octet)]);
  }
  // An array's entries for the rows of the thread's sums. Sum i has the one that `of_sum` gives.
  static constexpr int kSumPairs = Config::kTransposesSums ? Config::kRows / 8 : 1;
  [[nodiscard]] __device__ Pack<float2, kSumPairs> for_sums(const float* by_row) const {
    Pack<float2, kSumPairs> pairs;
    const int row = 16 * (warp % 4) + lane / 4;
#pragma unroll
    for (int i = 0; i < kSumPairs; ++i)
      pairs.at[i] = Config::kTransposesSums ? pair_of(by_row, i) : float2{by_row[row], by_row[row + 8]};
    return pairs;
  }
  __device__ static float of_sum(const Pack<float2, kSumPairs>& pairs, int i) {
    const float2 pair = pairs.at[i / 4 % kSumPairs];
    return (Config::kTransposesSums ? i : i / 2) % 2 == 0 ? pair.x : pair.y;
  }

  [[nodiscard]] __device__ int own_row(int i) const {
    return lane % std::min(Config::kRows, 32) * kOwnRows + i;
  }
  // For code that seldom runs, whose addresses should not hold registers through the mainloop.
  [[nodiscard]] __device__ CrewThread fresh() const { return {crew, warp}; }
  __device__ void sync_squad() const {
    ptx::warpgroup_sync(1 + (Config::kCrews > 1 ? crew : 0) * Config::kSquads + squad(), Config::kSquad);
  }
  __device__ void sync_crew() const { ptx::warpgroup_sync(8 + crew, Config::kCrew); }

  // Combines values over the warp's keys. At each step a lane gives half of them away, so it is left with an
  // eighth, or one, from `first_kept` on.
  template <int kBit = 16, class T, int kCount, class Combine>
  [[nodiscard]] __device__ auto reduce(const Pack<T, kCount>& values, Combine combine) const {
    const bool is_high = kCount > 1 && (lane & kBit) != 0;
    Pack<T, ceil_div(kCount, 2)> kept;
#pragma unroll
    for (int i = 0; i < ceil_div(kCount, 2); ++i) {
      const T low = values.at[i];
      const T high = values.at[i + kCount / 2];
      kept.at[i] = combine(is_high ? high : low, __shfl_xor_sync(~0U, is_high ? low : high, kBit));
    }
    if constexpr (kBit == 4) {
      return kept;
    } else {
      return reduce<kBit / 2>(kept, combine);
    }
  }

  [[nodiscard]] __device__ int first_kept(int count) const { return lane / 4 * count / 8; }
  // Of the two rows whose totals this lane keeps.
  [[nodiscard]] __device__ int summed_octet() const { return first_kept(Config::kRows / 8); }
};

// Outside the mainloop a warp takes whole rows, in chunks of 128 channels, and a lane has four of each.
template <int kDim>
struct RowChunks {
  static constexpr int kCount = ceil_div(kDim, 128);
  static_assert(kDim % 64 == 0 && kDim != 192, "a chunk is one block of the rotation");

  __device__ static constexpr int size(int chunk) { return smaller(128, kDim - 128 * chunk); }
  __device__ static bool is_idle(int chunk, int lane) { return 4 * lane >= size(chunk); }
  // An idle lane has another's.
  __device__ static int channel(int chunk, int lane) { return 128 * chunk + (4 * lane & (size(chunk) - 1)); }
  __device__ static constexpr float normalizer(int chunk) { return hadamard::normalizer(size(chunk) / kRun); }
};

}  // namespace latens::sm90
