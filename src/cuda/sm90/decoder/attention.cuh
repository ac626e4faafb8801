// Attention for one token between two GEMVs of the same launch. A block takes a split of one query head's
// keys. There is too little work for tensor cores: what counts is how few trips to memory follow each other.
#pragma once

#include <algorithm>

#include "cuda/common/hadamard.cuh"
#include "cuda/sm90/decoder/megakernel.h"
#include "cuda/sm90/gemm/gemv.cuh"
#include "problems/attention/mask.h"

namespace latens::sm90 {

// The Threads of problems/decoder/layer.h.
struct Warp {
  __device__ static int rank() { return static_cast<int>(threadIdx.x % 32); }
  __device__ static int size() { return 32; }
  __device__ static void sync() { __syncwarp(); }

  template <class Combine>
  __device__ static float reduce(float value, Combine combine) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(~0U, value, distance));
    return value;
  }

  template <class Load, class Store>
  __device__ static void rotate(int dim, Load load, Store store) {
    common::rotate_in_warp(dim, load, store);
  }
};

// Eight channels of a key or a value.
template <Format kFormat>
class Channels {
  static constexpr bool kNibbles = kFormat == Format::kNVFP4;
  static constexpr int kPairs = common::pairs_per_word(kFormat);
  using Words = Pack<uint32_t, 4 / kPairs>;

 public:
  __device__ void load(const Plane& plane, int key, int head, int octet) {
    const std::byte* row = plane.codes.at(0, key, head);
    __builtin_assume(__isGlobal(row));
    words_ = reinterpret_cast<const Words*>(row)[octet];
    if (kNibbles) scale_ = reinterpret_cast<const uint8_t*>(plane.scales.at(0, key, head))[octet / 2];
  }

  // Calls visit(channel, value), which lacks the global scale and common::dequantize_factor.
  template <class Visit>
  __device__ void decode(Visit visit) const {
    const __half2 scale = common::both(common::e4m3_pair(scale_, 0), 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 two = common::unpack<common::operand_type(kFormat)>(
          common::dequantize<kFormat>(words_.at[i / kPairs], i % kPairs, scale));
      visit(kNibbles ? i : 2 * i, two.x);
      visit(kNibbles ? i + 4 : 2 * i + 1, two.y);
    }
  }

 private:
  Words words_{};
  uint32_t scale_ = 0;
};

// The slots of the layer's cache that the token sees.
__device__ __forceinline__ KeyRange slots_seen(const Layer& layer, int position) {
  const bool lags = static_cast<bool>(layer.rotate.transform);
  const int end = max(position + 1 - (lags ? rowwise::kLag : 0), 0);
  return {max(end - layer.window + (lags ? rowwise::kRecent : 0), 0), end};
}

__device__ __forceinline__ int head_splits(const Layer& layer, int position) {
  constexpr int kSplitKeys = 64;  // fewer gain nothing from a block of their own
  const int most = min(kMostHeadSplits, static_cast<int>(gridDim.x) / layer.rotate.query_heads);
  const auto [begin, end] = slots_seen(layer, position);
  return min(most, ceil_div(max(end - begin, 1), kSplitKeys));
}

// Awaits an octet of all heads' results.
__device__ __forceinline__ void merge_splits(const Layer& layer, int splits, int octet, float (&values)[8]) {
  const MatrixView& x = layer.gemms[1].x;
  const auto* lse = reinterpret_cast<const uint32_t*>(layer.lses) + 8 * octet / layer.rotate.cache.a.dim;
  uint4 parts[kMostHeadSplits] = {};
  float lses[kMostHeadSplits];
  bool awaited[kMostHeadSplits];
#pragma unroll
  for (int i = 0; i < kMostHeadSplits; ++i) {
    lses[i] = -kInfinity;
    awaited[i] = i < splits;
  }
  for (bool any = true; any;) {
#pragma unroll
    for (int i = 0; i < kMostHeadSplits; ++i) {
      if (!awaited[i]) continue;
      parts[i] = ptx::load_relaxed(reinterpret_cast<const uint4*>(x.codes) + i * (x.columns / 8) + octet);
      lses[i] = float_of(ptx::load_relaxed(lse + i * layer.rotate.query_heads));
    }
    any = false;
#pragma unroll
    for (int i = 0; i < kMostHeadSplits; ++i)
      any |= awaited[i] = handoff::lacks_half(parts[i]) || bits_of(lses[i]) == handoff::kBlank;
    if (any) handoff::pause();
  }
  float largest = -kInfinity;
  for (const float of_split : lses) largest = fmaxf(largest, of_split);
  float total = 0;
  for (float& of_split : lses) total += of_split = ptx::exp2(of_split - largest);
#pragma unroll
  for (int i = 0; i < kMostHeadSplits; ++i) {
    float part[8];
    gemv::unpack(parts[i], dtype_of(x.encoding), part);
    const float share = __fdividef(lses[i], total);
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] = fmaf(share, part[j], values[j]);
  }
}

class HeadAttention {
  static constexpr int kWarps = gemv::kWarps;
  static constexpr int kAtOnce = 4;  // keys that a thread loads

 public:
  static constexpr int kMaxDim = 256;

  struct Scratch {
    uint4 heads[3][kMaxDim / 8];  // the token's query, key and value
    float sums[kWarps][kMaxDim];
    float2 totals[kWarps];
  };

  __device__ HeadAttention(const Layer& layer, int position)
      : layer_(layer),
        rotate_(layer.rotate),
        position_(position),
        head_(static_cast<int>(blockIdx.x % rotate_.query_heads)),
        kv_head_(head_ * rotate_.cache.heads / rotate_.query_heads),
        split_(static_cast<int>(blockIdx.x / rotate_.query_heads)) {
    splits_ = head_splits(layer, position);
  }

  // `scratch` is free again after the next sync.
  __device__ void run(Scratch& scratch, const rowwise::Turn* turns) const {
    if (split_ >= splits_) return;
    const bool is_last = split_ == splits_ - 1;
    // The first warps are still writing the GEMV's results, so the last ones await the token's heads. Each
    // block that needs its key and value appends them, so a group's heads write the same bytes.
    const int which = kWarps - 1 - ptx::warp_index();
    if (which < (is_last ? 3 : 1)) {
      const int index =
          which == 0 ? head_ : rotate_.query_heads + (which - 1) * rotate_.cache.heads + kv_head_;
      if (8 * Warp::rank() < dim()) {
        const uint4* from = reinterpret_cast<const uint4*>(rotate_.heads.at(0, index)) + Warp::rank();
        uint4 octet = ptx::load_relaxed(from);
        while (handoff::lacks_half(octet)) octet = ptx::load_relaxed(from);
        scratch.heads[which][Warp::rank()] = octet;
      }
      __syncwarp();
      rotate_.apply(Warp{}, reinterpret_cast<std::byte*>(scratch.heads[which]), index, position_, turns);
    }
    gemv::sync();
    attend_as(common::HeadFormats{}, scratch, share_of_warp(is_last && rotate_.transform));
    gemv::sync();
    if (static_cast<int>(threadIdx.x) < dim()) post(scratch, static_cast<int>(threadIdx.x));
  }

 private:
  // Slots of a cache, among which `warps` take turns.
  struct Share {
    const CacheView& cache;
    int begin;
    int end;
    int turn;
    int warps;
  };

  // Where the block has the exact tokens too, they are its last warp's.
  [[nodiscard]] __device__ Share share_of_warp(bool has_exact) const {
    const int warp = ptx::warp_index();
    if (has_exact && warp == kWarps - 1)
      return {rotate_.exact, 0, rowwise::count_exact(position_, layer_.window), 0, 1};
    const KeyRange seen = slots_seen(layer_, position_);
    const auto first_slot = [&](int split) { return seen.begin + (seen.end - seen.begin) * split / splits_; };
    return {rotate_.cache, first_slot(split_), first_slot(split_ + 1), warp, kWarps - (has_exact ? 1 : 0)};
  }

  template <Format... kFormats>
  __device__ void attend_as(Formats<kFormats...> /*formats*/, Scratch& scratch, const Share& share) const {
    const Format format = share.cache.format();
    ((format == kFormats ? attend<kFormats>(scratch, share) : void()), ...);
  }

  [[nodiscard]] __device__ int dim() const { return rotate_.cache.a.dim; }

  __device__ void post(const Scratch& scratch, int channel) const {
    float running_max = -kInfinity;
#pragma unroll
    for (const float2& of_warp : scratch.totals) running_max = fmaxf(running_max, of_warp.x);
    float sum = 0;
    float total = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const float coefficient = ptx::exp2(scratch.totals[i].x - running_max);
      sum = fmaf(coefficient, scratch.sums[i][channel], sum);
      total = fmaf(coefficient, scratch.totals[i].y, total);
    }
    const int part = split_ * rotate_.query_heads + head_;
    handoff::post(layer_.gemms[1].x.codes, rotate_.heads.dtype, part * dim() + channel,
                  __fdividef(sum, total));
    if (channel == 0)
      handoff::post(reinterpret_cast<std::byte*>(layer_.lses), DType::kFloat32, part,
                    running_max + __log2f(total));
  }

  // Neighbouring lanes share a key, and keep a softmax of their own. It leaves each warp's sums in `scratch`.
  template <Format kFormat>
  __device__ void attend(Scratch& scratch, const Share& share) const {
    const CacheView& cache = share.cache;
    const int end = share.end;
    const int lane_bits = 32 - __clz(dim() / 8 - 1);
    const int lanes = 1 << lane_bits;
    const bool idle = 8 * (Warp::rank() & (lanes - 1)) >= dim();
    const int octet = idle ? 0 : Warp::rank() & (lanes - 1);
    const float factor = idle ? 0
                              : kLog2E * rsqrtf(static_cast<float>(dim())) *
                                    common::dequantize_factor(kFormat) * cache.a.global.of(kv_head_);
    const float value_factor = common::dequantize_factor(kFormat) * cache.b.global.of(kv_head_);
    float query[8];
    gemv::unpack(scratch.heads[0][octet], rotate_.heads.dtype, query);
    for (float& channel : query) channel *= factor;
    float sums[8] = {};
    float running_max = -0x1p126F;
    float total = 0;
    const auto raise = [&](float to) {
      const float rescale = ptx::exp2(running_max - to);
      running_max = to;
      total *= rescale;
#pragma unroll
      for (float& sum : sums) sum *= rescale;
    };
    const int apart = 32 >> lane_bits;
#pragma unroll 1
    for (int first = share.begin + share.turn * kAtOnce * apart; first < end;
         first += share.warps * kAtOnce * apart) {
      const auto key = [&](int i) { return first + (Warp::rank() >> lane_bits) + i * apart; };
      Channels<kFormat> keys[kAtOnce];
      Channels<kFormat> values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (key(i) < end) keys[i].load(cache.a, key(i), kv_head_, octet);
        if (key(i) < end) values[i].load(cache.b, key(i), kv_head_, octet);
      }
      float scores[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        keys[i].decode([&](int j, float value) { scores[i] = fmaf(value, query[j], scores[i]); });
#pragma unroll 1
      for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
        for (float& score : scores) score += __shfl_xor_sync(~0U, score, distance);
      }
      float largest = running_max;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (key(i) >= end) scores[i] = -kInfinity;
        largest = fmaxf(largest, scores[i]);
      }
      raise(largest);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float prob = ptx::exp2(scores[i] - running_max);
        total += prob;
        values[i].decode([&](int j, float value) { sums[j] = fmaf(prob, value, sums[j]); });
      }
    }
#pragma unroll 1
    for (int distance = lanes; distance < 32; distance *= 2) {
      raise(fmaxf(running_max, __shfl_xor_sync(~0U, running_max, distance)));
      total += __shfl_xor_sync(~0U, total, distance);
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(~0U, sum, distance);
    }
    if (Warp::rank() == 0) scratch.totals[threadIdx.x / 32] = {running_max, total};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (8 * Warp::rank() < dim()) scratch.sums[threadIdx.x / 32][8 * octet + i] = sums[i] * value_factor;
    }
  }

  const Layer& layer_;
  const rowwise::Rotate& rotate_;
  int position_;
  int head_;
  int kv_head_;
  int split_;
  int splits_;
};

}  // namespace latens::sm90
