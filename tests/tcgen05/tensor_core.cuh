// What tcgen05.mma and tcgen05.cp compute, from the PTX ISA's descriptors and layouts. Every operand is exact
// in TF32, so Hopper's mma.sync does the sums. A warp of the engine keeps to its own quarters of the lanes.
#pragma once

#include <cuda_fp16.h>

#include "state.cuh"

namespace tcgen05 {

__device__ inline uint32_t field(uint64_t bits, int first, int count) {
  return static_cast<uint32_t>(bits >> first) & ((1U << count) - 1);
}

class SharedMatrix {
 public:
  __device__ explicit SharedMatrix(uint64_t descriptor)
      : start_(16 * field(descriptor, 0, 14)),
        leading_(16 * field(descriptor, 16, 14)),
        stride_(16 * field(descriptor, 32, 14)),
        swizzled_(field(descriptor, 61, 3) != 0) {}

  __device__ static void check(uint64_t descriptor, uint32_t rows, bool transposed, uint32_t row_bytes = 32) {
    const auto high = static_cast<uint32_t>(descriptor >> 32);
    require(field(descriptor, 46, 3) == 1, "a matrix descriptor lacks Blackwell's version", high);
    require(field(descriptor, 49, 12) == 0 && (field(descriptor, 61, 3) & ~2U) == 0,
            "not modelled: a base offset, or a swizzle of other than 128 bytes", high);
    const SharedMatrix matrix(descriptor);
    const uint32_t last =
        transposed ? matrix.across_k(rows - 1, 15) : matrix.along_k(rows - 1, row_bytes - 1);
    require(matrix.start_ >= local(shared_start()) &&
                matrix.start_ + last < local(shared_start()) + shared_bytes(),
            "a matrix descriptor reaches outside shared memory", matrix.start_ + last);
  }

  // An offset, where a row's bytes lie together.
  [[nodiscard]] __device__ uint32_t along_k(uint32_t row, uint32_t byte) const {
    return row / 8 * stride_ +
           (swizzled_ ? row % 8 * 128 + byte : row % 8 * 16 + byte / 16 * leading_ + byte % 16);
  }

  // And where the rows' 16-bit elements at one `k` do.
  [[nodiscard]] __device__ uint32_t across_k(uint32_t row, uint32_t k) const {
    return swizzled_ ? row / 64 * leading_ + k / 8 * stride_ + k % 8 * 128 + row % 64 * 2
                     : row / 8 * stride_ + k / 8 * leading_ + k % 8 * 16 + row % 8 * 2;
  }

  template <class T>
  [[nodiscard]] __device__ T read(uint32_t offset) const {
    uint32_t address = start_ + offset;
    if (swizzled_) address ^= address >> 3 & 0x70;
    return reinterpret_cast<const T*>(shared_words)[(address - local(shared_start())) / sizeof(T)];
  }

 private:
  uint32_t start_;
  uint32_t leading_;
  uint32_t stride_;
  bool swizzled_;
};

// The instruction descriptor. Of two operands, 0 is A and 1 is B.
struct Instruction {
  uint32_t bits;

  [[nodiscard]] __device__ uint32_t m() const { return 16 * field(bits, 24, 5); }
  [[nodiscard]] __device__ uint32_t n() const { return 8 * field(bits, 17, 6); }
  [[nodiscard]] __device__ uint32_t type(int operand) const { return field(bits, 7 + 3 * operand, 3); }
  [[nodiscard]] __device__ bool transposes(int operand) const { return field(bits, 15 + operand, 1) != 0; }
  [[nodiscard]] __device__ uint32_t scale_byte(int operand) const {
    return field(bits, operand == 0 ? 29 : 4, 2);
  }
  [[nodiscard]] __device__ bool scales_are_powers() const { return field(bits, 23, 1) != 0; }

  __device__ void check(Kind kind, bool a_in_tensor_memory) const {
    require((m() == 64 || m() == 128) && n() > 0 && n() <= 256, "an MMA has an illegal shape", bits);
    require((bits & 0x8000604F) == 0, "not modelled: sparsity, saturation, negation or a reserved bit", bits);
    require(type(0) == type(1), "not modelled: operands of two types", bits);
    require(kind == Kind::kF16 || !(transposes(0) || transposes(1) || a_in_tensor_memory),
            "not modelled: 8 or 4 bits, transposed or in tensor memory", bits);
    require(!a_in_tensor_memory || (!transposes(0) && (m() == 64 || n() % 16 == 0)),
            "an MMA has an illegal form for A in tensor memory", bits);
    if (kind == Kind::kF16 || kind == Kind::kF8) {
      require(field(bits, 4, 2) == 1 && field(bits, 29, 2) == 0 && type(0) <= (kind == Kind::kF16 ? 1 : 0),
              "not modelled: other types than FP16, BF16 and E4M3, into float32", bits);
      return;
    }
    const uint32_t bytes = scale_byte(0) | scale_byte(1);
    require(m() == 128 && type(0) == 1, "a block-scaled MMA needs 128 rows of E2M1", bits);
    require(kind == Kind::kFP4By16 ? bytes == 0 : bytes % 2 == 0 && scales_are_powers(),
            "a block-scaled MMA has an illegal scale type or id", bits);
  }
};

__device__ inline float fp16(uint32_t bits) { return __half2float(__ushort_as_half(bits & 0xFFFF)); }

__device__ inline float e4m3(uint32_t bits) {
  return (bits & 0x7F) == 0x7F ? __uint_as_float(kNaN) : 256 * fp16((bits & 0x80) << 8 | (bits & 0x7F) << 7);
}

__device__ inline float e2m1(uint32_t bits) { return 16384 * fp16((bits & 8) << 12 | (bits & 7) << 9); }

__device__ inline float e8m0(uint32_t bits) {
  return __uint_as_float(bits == 0xFF ? kNaN : max(bits << 23, 0x400000U));
}

// Each row of an operand has 32 bytes along K. Four threads take eight each, which one block scale covers.
template <int kBits>
struct Piece {
  static constexpr int kCount = 64 / kBits;
  float values[kCount];

  // For B, `quarter` is that of the lanes which it is about to meet.
  __device__ void load(Block& block, const Operation& mma, int operand, uint32_t row, uint32_t quarter) {
    const Instruction instruction{mma.instruction};
    const SharedMatrix matrix(operand == 0 ? mma.a : mma.b);
    const uint32_t piece = lane() % 4;
    uint64_t bytes = 0;
    if (kBits == 16 && operand == 0 && mma.a_in_tensor_memory) {
      const uint32_t* words = block.cell(mma.a, 32 * quarter + row % (instruction.m() / 4), 2 * piece);
      bytes = __ldcg(words) | uint64_t{__ldcg(words + 1)} << 32;
    } else if (kBits == 16 && instruction.transposes(operand)) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        bytes |= uint64_t{matrix.read<uint16_t>(matrix.across_k(row, 4 * piece + i))} << 16 * i;
    } else {
      bytes = matrix.read<uint64_t>(matrix.along_k(row, 8 * piece));
    }

    float scale = 1;
    if (kBits == 4) {
      const uint32_t column = (operand == 0 ? mma.a_scales : mma.b_scales) + row / 32;
      const uint32_t index =
          instruction.scale_byte(operand) + (mma.kind == Kind::kFP4By16 ? piece : piece / 2);
      const uint32_t byte = field(__ldcg(&block.memory[32 * quarter + row % 32][column]), 8 * index, 8);
      scale = instruction.scales_are_powers() ? e8m0(byte) : e4m3(byte & 0x7F);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t code = field(bytes, kBits * i, kBits);
      if (kBits == 4) values[i] = e2m1(code) * scale;
      if (kBits == 8) values[i] = e4m3(code);
      if (kBits == 16) values[i] = instruction.type(operand) == 0 ? fp16(code) : __uint_as_float(code << 16);
    }
  }
};

// Of 16 rows by 8 columns, in mma.sync's layout.
template <int kBits>
__device__ inline float4 product(const Piece<kBits> (&a)[2], const Piece<kBits>& b) {
  float4 sums{};
#pragma unroll
  for (int k = 0; k < Piece<kBits>::kCount; k += 2) {
    const auto bits = [&](const Piece<kBits>& piece, int i) { return __float_as_uint(piece.values[k + i]); };
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(bits(a[0], 0)), "r"(bits(a[1], 0)), "r"(bits(a[0], 1)), "r"(bits(a[1], 1)), "r"(bits(b, 0)),
          "r"(bits(b, 1)));
  }
  return sums;
}

// A reduction does not wait for memory, and one thread's keep their order.
__device__ inline void deposit(uint32_t* to, float2 pair, bool accumulates) {
  if (accumulates) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)), "f"(pair.x),
                 "f"(pair.y)
                 : "memory");
  } else {
    __stcg(reinterpret_cast<float2*>(to), pair);
  }
}

// A quarter of the rows goes to each quarter of the lanes, so 64 rows leave half of each unused.
// Inlined, the three forms together would spill.
template <int kBits>
__device__ __noinline__ void multiply(Block& block, const Operation& queued, uint32_t quarter) {
  __builtin_assume(__isGlobal(&block) != 0);
  const Operation mma = queued;
  const Instruction instruction{mma.instruction};
  const uint32_t rows = instruction.m() / 4;
#pragma unroll 1
  for (uint32_t row = lane() / 4; row < rows; row += 16) {
    Piece<kBits> a[2];
    a[0].load(block, mma, 0, quarter * rows + row, quarter);
    a[1].load(block, mma, 0, quarter * rows + row + 8, quarter);
    uint32_t* to = block.cell(mma.to, 32 * quarter + row, lane() % 4 * 2);
#pragma unroll 1
    for (uint32_t first = 0; first < instruction.n(); first += 8) {
      Piece<kBits> b;
      b.load(block, mma, 1, first + lane() / 4, quarter);
      __syncwarp();
      const float4 sums = product(a, b);
      deposit(to + first, {sums.x, sums.y}, mma.accumulates);
      deposit(to + first + 8 * kColumns, {sums.z, sums.w}, mma.accumulates);
    }
  }
}

// The shape 32x128b.warpx4: every quarter gets the same 32 rows of 16 bytes.
__device__ inline void copy(Block& block, const Operation& operation, uint32_t quarter) {
  const SharedMatrix from(operation.a);
  __stcg(reinterpret_cast<uint4*>(block.cell(operation.to, 32 * quarter + lane(), 0)),
         from.read<uint4>(from.along_k(lane(), 0)));
  __threadfence_block();
}

__device__ inline void execute(Block& block, const Operation& operation, uint32_t quarter) {
  if (operation.kind == Kind::kF16) multiply<16>(block, operation, quarter);
  if (operation.kind == Kind::kF8) multiply<8>(block, operation, quarter);
  if (operation.kind == Kind::kFP4By16 || operation.kind == Kind::kFP4By32)
    multiply<4>(block, operation, quarter);
  if (operation.kind == Kind::kCopy) copy(block, operation, quarter);
  __syncwarp();
}

}  // namespace tcgen05
