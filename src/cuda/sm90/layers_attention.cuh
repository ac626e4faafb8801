// Attention for one token between two products of the same launch. A block takes a split of one query head's
// keys. There is too little work for tensor cores: what counts is how few trips to memory follow each other.
#pragma once

#include <algorithm>

#include "core/knob.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/layers.h"
#include "cuda/tile/pairs.cuh"

namespace latens::sm90 {

// The team of rowwise/layer.h.
struct Warp {
  __device__ static int rank() { return static_cast<int>(threadIdx.x % 32); }
  __device__ static int size() { return 32; }
  __device__ static void sync() { __syncwarp(); }

  template <class Combine>
  __device__ static float reduce(float value, Combine combine) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value = combine(value, __shfl_xor_sync(~0U, value, distance));
    return value;
  }
};

// Eight channels of a key or a value.
template <Format kFormat>
class Channels {
  static constexpr bool kNibbles = kFormat == Format::kNVFP4;
  static constexpr int kPairs = tile::pairs_per_word(kFormat);
  using Words = Pack<uint32_t, 4 / kPairs>;

 public:
  __device__ void load(const Plane& plane, int key, int head, int octet) {
    const std::byte* row = plane.codes.at(0, key, head);
    __builtin_assume(__isGlobal(row));
    words_ = reinterpret_cast<const Words*>(row)[octet];
    if (kNibbles) scale_ = reinterpret_cast<const uint8_t*>(plane.scales.at(0, key, head))[octet / 2];
  }

  // Calls visit(channel, value), which lacks the global scale and tile::expansion_factor.
  template <class Visit>
  __device__ void decode(Visit visit) const {
    const __half2 scale = tile::both(tile::e4m3_pair(scale_, 0), 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 two = tile::unpack<tile::operand_type(kFormat)>(tile::expand<kFormat>(words_.at[i / kPairs], i % kPairs, scale));
      visit(kNibbles ? i : 2 * i, two.x);
      visit(kNibbles ? i + 4 : 2 * i + 1, two.y);
    }
  }

 private:
  Words words_{};
  uint32_t scale_ = 0;
};

template <class Team>
class HeadAttention {
  static constexpr int kWarps = Team::kThreads / 32;
  static constexpr int kAtOnce = 4;      // keys that a thread loads
  static constexpr int kLeastKeys = 64;  // that are worth another split

 public:
  static constexpr int kMaxDim = 256;

  struct Scratch {
    uint4 heads[3][kMaxDim / 8];  // the token's query, key and value
    float sums[kWarps][kMaxDim];
    float2 totals[kWarps];
  };

  __device__ HeadAttention(const Layers& job, const Layer& layer, int position, int least)
      : job_(job), rotate_(layer.rotate), position_(position), keys_(min(position + 1, layer.window)),
        splits_(min(min(kMostHeadSplits, static_cast<int>(gridDim.x) / rotate_.query_heads), ceil_div(keys_, least))) {}

  // Asks L2 for the block's first keys and values.
  __device__ void prefetch() const {
    if (!has_work()) return;
    const Plane& plane = threadIdx.x % 2 == 0 ? rotate_.cache.a : rotate_.cache.b;
    const int key = first_key(split()) + static_cast<int>(threadIdx.x / 2);
    if (key >= min(first_key(split() + 1), position_)) return;
    for (int byte = 0; byte < code_bytes(plane); byte += 128) ptx::prefetch_to_l2(plane.codes.at(0, key, kv_head()) + byte);
    if (plane.format == Format::kNVFP4) ptx::prefetch_to_l2(plane.scales.at(0, key, kv_head()));
  }

  __device__ void run(Scratch& scratch, const rowwise::Turn* turns, unsigned long long* trace) const {
    if (!has_work()) return;
    // Each block that needs the token's key and value appends them, so a group's heads write the same bytes.
    const int warp = ptx::warp_index();
    if (warp < (split() == splits_ - 1 ? 3 : 1)) {
      const int index = warp == 0 ? head() : rotate_.query_heads + (warp - 1) * rotate_.cache.heads + kv_head();
      if (8 * Warp::rank() < dim()) scratch.heads[warp][Warp::rank()] = reinterpret_cast<const uint4*>(rotate_.heads.at(0, index))[Warp::rank()];
      __syncwarp();
      rotate_.apply(Warp{}, reinterpret_cast<std::byte*>(scratch.heads[warp]), index, position_, turns);
    }
    Team::sync();
    stamp(trace, 3);
    const Format format = rotate_.cache.format();
    if (format == Format::kNVFP4) attend<Format::kNVFP4>(scratch);
    if (format == Format::kFP8) attend<Format::kFP8>(scratch);
    if (format == Format::kBF16) attend<Format::kBF16>(scratch);
    if (format == Format::kFP16) attend<Format::kFP16>(scratch);
    Team::sync();
    stamp(trace, 4);

    const int channel = static_cast<int>(threadIdx.x);
    if (channel >= dim()) return;
    float reference = -kInfinity;
#pragma unroll
    for (const float2& of_warp : scratch.totals) reference = fmaxf(reference, of_warp.x);
    float sum = 0;
    float total = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const float weight = ptx::exp2(scratch.totals[i].x - reference);
      sum = fmaf(weight, scratch.sums[i][channel], sum);
      total = fmaf(weight, scratch.totals[i].y, total);
    }
    const int part = split() * rotate_.query_heads + head();
    job_.parts[part * dim() + channel] = sum * tile::expansion_factor(format) * rotate_.cache.b.global.of(kv_head());
    if (channel == 0) reinterpret_cast<float2*>(job_.totals)[part] = {reference, total};
    stamp(trace, 5);
  }

  // An octet of all heads' results, once every block has run.
  __device__ void merge(int octet, float (&values)[8]) const {
    const int octets = rotate_.query_heads * dim() / 8;
    float2 totals[kMostHeadSplits];
    Pack<float, 8> parts[kMostHeadSplits];
    float reference = -kInfinity;
#pragma unroll
    for (int i = 0; i < kMostHeadSplits; ++i) {
      totals[i] = {-kInfinity, 0};
      parts[i] = {};
      if (i < splits_) totals[i] = reinterpret_cast<const float2*>(job_.totals)[i * rotate_.query_heads + 8 * octet / dim()];
      if (i < splits_) parts[i] = reinterpret_cast<const Pack<float, 8>*>(job_.parts)[i * octets + octet];
    }
#pragma unroll
    for (const float2& part : totals) reference = fmaxf(reference, part.x);
    float total = 0;
#pragma unroll
    for (int i = 0; i < kMostHeadSplits; ++i) {
      const float weight = ptx::exp2(totals[i].x - reference);
      total = fmaf(weight, totals[i].y, total);
#pragma unroll
      for (int j = 0; j < 8; ++j) values[j] = fmaf(weight, parts[i].at[j], values[j]);
    }
#pragma unroll
    for (float& value : values) value = __fdividef(value, total);
  }

 private:
  [[nodiscard]] __device__ int dim() const { return rotate_.cache.a.dim; }
  [[nodiscard]] __device__ int head() const { return static_cast<int>(blockIdx.x) % rotate_.query_heads; }
  [[nodiscard]] __device__ int split() const { return static_cast<int>(blockIdx.x) / rotate_.query_heads; }
  [[nodiscard]] __device__ int kv_head() const { return head() * rotate_.cache.heads / rotate_.query_heads; }
  [[nodiscard]] __device__ bool has_work() const { return split() < splits_; }
  [[nodiscard]] __device__ int first_key(int split) const { return position_ + 1 - keys_ + keys_ * split / splits_; }

  // Neighbouring lanes share a key, and keep a softmax of their own. It leaves each warp's sums in `scratch`.
  template <Format kFormat>
  __device__ void attend(Scratch& scratch) const {
    const int lane_bits = 32 - __clz(dim() / 8 - 1);
    const int lanes = 1 << lane_bits;
    const bool idle = 8 * (Warp::rank() & (lanes - 1)) >= dim();
    const int octet = idle ? 0 : Warp::rank() & (lanes - 1);
    const float factor = idle ? 0 : kLog2E * rsqrtf(static_cast<float>(dim())) * tile::expansion_factor(kFormat) * rotate_.cache.a.global.of(kv_head());
    float query[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      query[i] = factor * rowwise::value_at(reinterpret_cast<const std::byte*>(scratch.heads[0] + octet), rotate_.heads.dtype, i);
    float sums[8] = {};
    float reference = -0x1p126F;
    float total = 0;
    const auto raise = [&](float to) {
      const float shrink = ptx::exp2(reference - to);
      reference = to;
      total *= shrink;
#pragma unroll
      for (float& sum : sums) sum *= shrink;
    };
    const int end = first_key(split() + 1);
    const int apart = Team::kThreads >> lane_bits;
#pragma unroll 1
    for (int first = first_key(split()) + (32 * ptx::warp_index() >> lane_bits); first < end; first += kAtOnce * apart) {
      const auto key = [&](int i) { return first + (Warp::rank() >> lane_bits) + i * apart; };
      Channels<kFormat> keys[kAtOnce];
      Channels<kFormat> values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (key(i) < end) keys[i].load(rotate_.cache.a, key(i), kv_head(), octet);
        if (key(i) < end) values[i].load(rotate_.cache.b, key(i), kv_head(), octet);
      }
      float scores[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) keys[i].decode([&](int j, float value) { scores[i] = fmaf(value, query[j], scores[i]); });
#pragma unroll 1
      for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
        for (float& score : scores) score += __shfl_xor_sync(~0U, score, distance);
      }
      float largest = reference;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (key(i) >= end) scores[i] = -kInfinity;
        largest = fmaxf(largest, scores[i]);
      }
      raise(largest);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = ptx::exp2(scores[i] - reference);
        total += weight;
        values[i].decode([&](int j, float value) { sums[j] = fmaf(weight, value, sums[j]); });
      }
    }
#pragma unroll 1
    for (int distance = lanes; distance < 32; distance *= 2) {
      raise(fmaxf(reference, __shfl_xor_sync(~0U, reference, distance)));
      total += __shfl_xor_sync(~0U, total, distance);
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(~0U, sum, distance);
    }
    if (Warp::rank() == 0) scratch.totals[threadIdx.x / 32] = {reference, total};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (8 * Warp::rank() < dim()) scratch.sums[threadIdx.x / 32][8 * octet + i] = sums[i];
    }
  }

  const Layers& job_;
  const rowwise::Rotate& rotate_;
  int position_;
  int keys_;
  int splits_;
};

}  // namespace latens::sm90
