// GEMV: a GEMM with one token, whose pace memory sets. An SM's block takes tiles of 16 features, which pass
// through a ring that needs nothing of x. So a ring can fill while x is still being made.
//
// With one token, the MMA's eight columns are free to keep a step's eight half chunks apart. Each thread then
// ends with the sums of its own two, and block scales multiply those instead of every code.
#pragma once

#include "cuda/common/gemm/dequantize.cuh"
#include "cuda/common/layout.cuh"
#include "cuda/common/tensor_map.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/decoder/handoff.cuh"
#include "cuda/sm90/gemm/stage_window.cuh"

namespace latens::sm90::gemv {

inline constexpr int kFeatures = 16;
inline constexpr int kPartitions = 2;  // of K: they take turns at the stages, and each has as many
inline constexpr int kPartitionWarps = 8;
inline constexpr int kWarps = kPartitions * kPartitionWarps;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kBlockThreads = kThreads + 32;  // with the producer warp
inline constexpr int kPieceBytes = 2 * kStepBytes;   // of a row, for a warp
inline constexpr int kLeastStages = 2 * kPartitions;
inline constexpr int kMaxStages = 12;
inline constexpr int kMaxColumns = 48 << 10;
inline constexpr int kRunValues = 256;  // of x, under one power of two

// Each half of a tile comes by itself, as a gate lies far from its partners. Rows are swizzled.
struct Stage {
  uint4 codes[2][kPartitionWarps][kFeatures / 2][kPieceBytes / kChunkBytes];
  uint8_t scales[kFeatures * 128];
};

constexpr int scale_span(Encoding w) { return kPartitionWarps * 2 * step_scales(w); }

// In shared memory, this is followed by the stages, the scratch, which holds x, and the partial sums.
struct alignas(1024) Control {
  ptx::Barrier full[kMaxStages];
  ptx::Barrier empty[kMaxStages];
  ptx::Barrier token;  // for a TMA copy of x
  float factors[kMaxColumns / kRunValues];
};

// A row of 4-bit codes may end within a piece. TMA fills that with zeros, but needs a box for each piece.
LATENS_HD bool is_ragged(const MatrixView& w) { return w.row_bytes() % kPieceBytes != 0; }

// In bytes. `Consumer::take` fills it with zeros up to the end of a run.
LATENS_HD int x_room(const Gemm& gemm) { return 2 * round_up(gemm.x.columns, kRunValues); }

inline bool suits(const Gemm& gemm) {
  const MatrixView& x = gemm.x;
  return x.rows == 1 && !is_quantized(x.encoding) && codes_of(x).is_aligned(kChunkBytes) &&
         x.columns <= kMaxColumns && (is_4_bit(gemm.w.encoding) || !is_ragged(gemm.w)) &&
         common::suits_tma(gemm.w);
}

struct TensorMaps {
  CUtensorMap codes;
  CUtensorMap scales{};

  explicit TensorMaps(const MatrixView& w)
      : codes(is_ragged(w) ? common::make_matrix_tensor_map(w, {{w.rows, 1, kFeatures / 2}, {}, {}})
                           : common::make_tensor_map(w.codes, {kPieceBytes, kPieceBytes},
                                                     {{w.rows, w.stride, kFeatures / 2},
                                                      {static_cast<int>(w.row_bytes() / kPieceBytes),
                                                       kPieceBytes, kPartitionWarps}})) {
    if (is_4_bit(w.encoding))
      scales = common::make_tensor_map(w.block_scales, {scales_of(w).bytes, scale_span(w.encoding)},
                                       {{w.rows, w.scale_stride, kFeatures / 2}});
  }
};

// Of each warp's sums, for each of a block's tiles.
inline int64_t partial_bytes(const Gemm& gemm, int blocks) {
  return int64_t{ceil_div(gemm.tiles(kFeatures / 2), blocks)} * kWarps * kFeatures * 4;
}

template <class Visit>
auto with_encoding(Encoding encoding, Visit visit) {
  using enum Encoding;
  if (encoding == kNVFP4) return visit.template operator()<kNVFP4>();
  if (encoding == kMXFP4) return visit.template operator()<kMXFP4>();
  if (encoding == kFP8) return visit.template operator()<kFP8>();
  return encoding == kBF16 ? visit.template operator()<kBF16>() : visit.template operator()<kFP16>();
}

struct Ring {
  Control* control;
  int size;
  int scratch_bytes;

  [[nodiscard]] __device__ Stage& operator[](int stage) const {
    return reinterpret_cast<Stage*>(control + 1)[stage];
  }
  [[nodiscard]] __device__ std::byte* scratch() const { return reinterpret_cast<std::byte*>(&(*this)[size]); }

  // All threads call it.
  __device__ void initialize() const {
    static_assert(kMaxStages <= kWarps);
    if (const auto i = static_cast<int>(threadIdx.x / 32); threadIdx.x % 32 == 0 && i < size) {
      control->full[i].init(1);
      control->empty[i].init(kPartitionWarps);
      if (i == 0) control->token.init(1);
      ptx::fence_proxy_async();
    }
    __syncthreads();
  }
};

// One thread's work.
template <Encoding kEncoding>
class Producer {
  static constexpr int kScaleSpan = scale_span(kEncoding);
  static constexpr int kPieceValues = 2 * step_values(kEncoding);
  static constexpr int kWindow = is_4_bit(kEncoding) ? 2 : 3;

 public:
  __device__ explicit Producer(const Ring& ring) : ring_(ring) {}

  // Asks L2 for the first stages.
  __device__ static void prefetch(const Gemm& gemm, const TensorMaps& maps, int stages) {
    for_each_stage(gemm, [&](int tile, int stage) {
      if (stages-- <= 0) return false;
      for_each_box(gemm, maps, tile, stage, [](const CUtensorMap& map, ptx::Box box, int /*offset*/) {
        ptx::tma_prefetch(&map, box);
      });
      return true;
    });
  }

  // Weights are read once, and must not push all else out of L2.
  __device__ void fetch(const Gemm& gemm, const TensorMaps& maps) {
    for_each_stage(gemm, [&](int tile, int stage) {
      window_.admit(ring_.control->full, ring_.size);
      ring_.control->empty[next_.stage].wait(next_.phase ^ 1);
      ptx::Barrier& full = ring_.control->full[next_.stage];
      full.arrive_expecting(
          kFeatures * ((ragged(gemm) ? pieces_in(gemm, stage) : kPartitionWarps) * kPieceBytes + kScaleSpan));
      for_each_box(gemm, maps, tile, stage, [&](const CUtensorMap& map, ptx::Box box, int offset) {
        ptx::tma_load(ptx::shared_address(&ring_[next_.stage]) + offset, &map, box, full,
                      ptx::Eviction::kFirst);
      });
      next_.advance(1, ring_.size);
      return true;
    });
  }

 private:
  __device__ static bool ragged(const Gemm& gemm) {
    return is_4_bit(kEncoding) && gemm.w.columns % kPieceValues != 0;
  }
  __device__ static int pieces_in(const Gemm& gemm, int stage) {
    return smaller(ceil_div(gemm.w.columns, kPieceValues) - stage * kPartitionWarps, kPartitionWarps);
  }

  // Until `visit` returns false.
  template <class Visit>
  __device__ static void for_each_stage(const Gemm& gemm, Visit visit) {
    const int stages = ceil_div(gemm.w.columns, kPartitionWarps * kPieceValues);
    const int tiles = gemm.tiles(kFeatures / 2);
#pragma unroll 1
    for (auto tile = static_cast<int>(blockIdx.x); tile < tiles; tile += static_cast<int>(gridDim.x)) {
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage) {
        if (!visit(tile, stage)) return;
      }
    }
  }

  template <class Visit>
  __device__ static void for_each_box(const Gemm& gemm, const TensorMaps& maps, int tile, int stage,
                                      Visit visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = gemm.first_feature(tile, kFeatures / 2, half);
      if (!ragged(gemm))
        visit(maps.codes, {0, row, stage * kPartitionWarps, 0}, half * sizeof(Stage::codes[0]));
#pragma unroll 1
      for (int piece = 0; ragged(gemm) && piece < pieces_in(gemm, stage); ++piece) {
        visit(maps.codes, {(stage * kPartitionWarps + piece) * kPieceBytes, row, 0, 0},
              half * sizeof(Stage::codes[0]) + piece * sizeof(Stage::codes[0][0]));
      }
      if (kScaleSpan > 0)
        visit(maps.scales, {stage * kScaleSpan, row, 0, 0},
              sizeof(Stage::codes) + half * (kFeatures / 2) * kScaleSpan);
    }
  }

  Ring ring_;
  StageWindow window_{kWindow};
  common::RingCursor<> next_;
};

__device__ __forceinline__ void unpack(const uint4& octet, DType dtype, float (&values)[8]) {
  const uint32_t pairs[] = {octet.x, octet.y, octet.z, octet.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 two = dtype == DType::kBFloat16 ? common::unpack<DType::kBFloat16>(pairs[i])
                                                 : common::unpack<DType::kFloat16>(pairs[i]);
    values[2 * i] = two.x;
    values[2 * i + 1] = two.y;
  }
}

// One feature, and what its sum needs. That is loaded early and decoded late, so that no thread waits for it.
class Result {
 public:
  Result() = default;

  __device__ Result(const Gemm& gemm, int index) {
    const int tile = static_cast<int>(index / kFeatures * gridDim.x + blockIdx.x);
    const int row = index % kFeatures;
    const int feature = gemm.feature(tile, kFeatures / 2, row);
    column_ = gemm.gated() && row >= kFeatures / 2 ? gemm.out.columns : gemm.column(tile, kFeatures / 2, row);
    scale_ = gemm.w.row_scale(feature);
    if (gemm.bias.rows != 0) bias_ = bits_at(gemm.bias, 0, feature);
    if (gemm.residual.rows != 0 && column_ < gemm.out.columns) residual_ = bits_at(gemm.residual, 0, column_);
  }

  // Whole warps call it.
  __device__ void write(const Gemm& gemm, float sum) const {
    const float value = fmaf(sum, scale_, decode(gemm.bias, bias_));
    const float up = __shfl_down_sync(~0U, value, kFeatures / 2);
    if (column_ < gemm.out.columns)
      handoff::post(gemm.out.codes, dtype_of(gemm.out.encoding), column_,
                    gemm.activated(value, up) + decode(gemm.residual, residual_));
  }

 private:
  int column_ = 0;
  float scale_ = 0;
  uint32_t bias_ = 0;
  uint32_t residual_ = 0;
};

// The first kWarps warps of a block call this and Multiplier.
__device__ __forceinline__ void sync() { ptx::warpgroup_sync(1, kWarps / 4); }

template <Encoding kEncoding>
class Consumer {
  static constexpr DType kType = kEncoding == Encoding::kBF16 ? DType::kBFloat16 : DType::kFloat16;
  static constexpr int kOctets = step_values(kEncoding) / 32;  // in a chunk
  static constexpr int kPieceValues = 2 * step_values(kEncoding);
  static constexpr int kScaleSpan = scale_span(kEncoding);

 public:
  __device__ Consumer(const Ring& ring, int warp)
      : ring_(ring), thread_{warp}, cursor_{warp / kPartitionWarps}, lead_(warp / kPartitionWarps) {}

  // Takes x from read(octet, values). Only FP16 meets quantized codes at little cost, so runs of x are scaled
  // to its range.
  template <class Read>
  __device__ void take(int columns, Read read) const {
#pragma unroll 1
    for (int first = 32 * thread_.warp; first < columns / 8; first += kThreads) {
      const int octet = first + thread_.lane;
      float values[8] = {};
      if (octet < columns / 8) read(octet, values);
      if constexpr (kType == DType::kFloat16) {
        float largest = 0;
#pragma unroll
        for (const float value : values) largest = fmaxf(largest, fabsf(value));
        const int shift =
            min(127 + 14 - static_cast<int>(__reduce_max_sync(~0U, bits_of(largest)) >> 23), 126);
        if (thread_.lane == 0) ring_.control->factors[first / 32] = power_of_two(-shift);
#pragma unroll
        for (float& value : values) value *= power_of_two(shift);
      }
      const auto pair = [&](int i) {
        return is_4_bit(kEncoding) ? common::pack<kType>(values[i], values[i + 4])
                                   : common::pack<kType>(values[2 * i], values[2 * i + 1]);
      };
      octets()[octet] = {pair(0), pair(1), pair(2), pair(3)};
    }
  }

  // Takes a 16-bit x from `octets`, where each thread reads those that it will write.
  __device__ void take_in_place(const MatrixView& x) const {
    if (kEncoding == Encoding::kBF16) return;
    take(x.columns,
         [&](int octet, float (&values)[8]) { unpack(octets()[octet], dtype_of(x.encoding), values); });
  }

  [[nodiscard]] __device__ uint4* octets() const { return reinterpret_cast<uint4*>(ring_.scratch()); }

  // take_x() calls one of the above. The sums are multiplied by factor(), which is called after a sync.
  template <class Take, class Factor>
  __device__ void multiply(const Gemm& gemm, Take take_x, Factor factor) {
    const int index = static_cast<int>(threadIdx.x);
    const int turns =
        ceil_div(gemm.tiles(kFeatures / 2) - static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x));
    const int pieces = ceil_div(gemm.w.columns, kPieceValues);
    const int stages = ceil_div(pieces, kPartitionWarps);
    auto* partials = reinterpret_cast<float (*)[kWarps][kFeatures]>(ring_.scratch() + ring_.scratch_bytes);
    Result result;
    if (32 * thread_.warp < turns * kFeatures) result = Result(gemm, index);
    const Offsets offsets = find_offsets();
    if (turns > 0) take_x();
    sync();
    Columns columns[2] = {};
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn, lead_ -= stages) {
      float sums[2] = {};
#pragma unroll 1
      for (; lead_ < stages; lead_ += kPartitions, cursor_.advance(kPartitions, ring_.size)) {
        const int piece = lead_ * kPartitionWarps + slot();
        ring_.control->full[cursor_.stage].wait(cursor_.phase);
        if (piece < pieces) add_piece(sums, columns, offsets, piece);
        __syncwarp();
        if (thread_.lane == 0) ring_.control->empty[cursor_.stage].arrive();
      }
      // Even lanes add up the quad's first row, and odd ones its second.
      const int odd = thread_.quad % 2;
      float sum = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(~0U, odd ? sums[0] : sums[1], 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
      if (thread_.quad < 2) partials[turn][thread_.warp][thread_.row + 8 * odd] = sum;
    }
    sync();
#pragma unroll 1
    for (int i = index; i - thread_.lane < turns * kFeatures; i += kThreads) {
      if (i != index) result = Result(gemm, i);
      float sum = 0;
#pragma unroll
      for (const auto& of_warp : partials[min(i / kFeatures, turns - 1)]) sum += of_warp[i % kFeatures];
      result.write(gemm, sum * (is_4_bit(kEncoding) ? 0x1p14F : 1.0F) * factor());
    }
  }

 private:
  using Columns = Pack<uint32_t, 2 * kOctets>;  // x for half a chunk

  [[nodiscard]] __device__ int slot() const { return thread_.warp % kPartitionWarps; }  // in its partition

  // Where a thread reads, in bytes.
  struct Offsets {
    uint32_t chunks[2];  // in a stage, of the first row
    uint32_t scales;
    uint32_t columns;  // in a piece of x
  };

  [[nodiscard]] __device__ Offsets find_offsets() const {
    Offsets offsets{};
    for (int step = 0; step < 2; ++step)
      offsets.chunks[step] = (slot() * kFeatures / 2 + thread_.row) * kPieceBytes +
                             ((2 * thread_.quad + step) ^ thread_.row) * kChunkBytes;
    if constexpr (kScaleSpan > 0)
      offsets.scales =
          common::Swizzled<kScaleSpan>::at(thread_.row, (4 * slot() + thread_.quad) * (kScaleSpan / 32));
    offsets.columns = (4 * thread_.quad + thread_.row % 2) * sizeof(Columns);
    // Or they are worked out anew for each piece.
    ptx::pin(offsets.chunks);
    ptx::pin(offsets.scales);
    ptx::pin(offsets.columns);
    return offsets;
  }

  // Pair `index` of a chunk. 4-bit codes come out as in common::dequantize, over 2^14 and without their
  // scale.
  __device__ static uint32_t pair(const Pack<uint32_t, 4>& chunk, int index) {
    if constexpr (is_4_bit(kEncoding)) {
      const uint32_t word = chunk.at[index / 4];
      const uint32_t even = word & 0x0F0F0F0F;
      const uint32_t nibbles = index % 2 == 0 ? even : ptx::multiply_add(even, ~0U, word);
      constexpr uint32_t kCarry = 0x70007000;
      return (index % 4 == 3 ? (nibbles >> 3) + kCarry
                             : ptx::multiply_add(nibbles, common::nibble_shifts[index % 4], kCarry)) &
             0x8E008E00;
    } else {
      return kEncoding == Encoding::kFP8 ? ptx::e4m3_to_fp16(chunk.at[index / 2], index % 2)
                                         : chunk.at[index];
    }
  }

  // Of the halves of a thread's two chunks of a row.
  __device__ static void read_scales(float2 (&scales)[2], const uint8_t* from) {
    if constexpr (is_4_bit(kEncoding)) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (kEncoding == Encoding::kNVFP4) {
          scales[i] = __half22float2(common::e4m3_pair(*reinterpret_cast<const uint32_t*>(from), i));
        } else {
          scales[i].x = scales[i].y =
              float_of(max(uint32_t{from[i]} << 23, 1U << 22));  // the least is subnormal
        }
      }
    } else {
      scales[0] = scales[1] = {1, 1};
    }
  }

  // Column 2 * quad + half of B holds x for that half of that thread's chunk, and zeros for the other
  // threads'.
  __device__ void add_piece(float (&sums)[2], Columns (&columns)[2], const Offsets& offsets,
                            int piece) const {
    const Stage& stage = ring_[cursor_.stage];
    float2 scales[2][2];
    read_scales(scales[0], stage.scales + offsets.scales);
    read_scales(scales[1], stage.scales + offsets.scales + 8 * kScaleSpan);
    float piece_sums[2] = {};
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      if (thread_.row / 2 == thread_.quad)
        columns[step] =
            reinterpret_cast<const Columns*>(ring_.scratch() + offsets.columns)[16 * piece + 2 * step];
      const std::byte* chunk = reinterpret_cast<const std::byte*>(&stage) + offsets.chunks[step];
      const auto low = *reinterpret_cast<const Pack<uint32_t, 4>*>(chunk);
      const auto high = *reinterpret_cast<const Pack<uint32_t, 4>*>(chunk + sizeof(stage.codes[0]));
      float halves[2][4] = {};
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        const int first = 2 * (i % 2 * kOctets + i / 2);
        ptx::mma_16x8x16<kType>(
            halves[i % 2], {pair(low, first), pair(high, first), pair(low, first + 1), pair(high, first + 1)},
            columns[step].at[i / 2 * 2], columns[step].at[i / 2 * 2 + 1]);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i)
        piece_sums[i] = fmaf(halves[0][2 * i], scales[i][step].x,
                             fmaf(halves[1][2 * i + 1], scales[i][step].y, piece_sums[i]));
    }
    const float factor =
        kType == DType::kFloat16
            ? ring_.control->factors[static_cast<unsigned>(piece) / (kRunValues / kPieceValues)]
            : 1.0F;
#pragma unroll
    for (int i = 0; i < 2; ++i) sums[i] = fmaf(piece_sums[i], factor, sums[i]);
  }

  Ring ring_;
  common::Thread thread_;
  common::RingCursor<> cursor_;
  int lead_;  // the partition's next stage, counted from the first of the tile
};

}  // namespace latens::sm90::gemv
