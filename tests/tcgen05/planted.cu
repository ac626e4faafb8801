// Usage: planted FAULT. One NVFP4 product, and a second of 16 bits from tensor memory, with a fault planted
// in the kernel or `none`. It exits with 0 only if the model lets the kernel through and its values are
// right.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <random>
#include <string_view>

#include "cuda/ptx/tcgen05.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/runtime.h"

namespace {

using namespace latens;

constexpr auto kNames = std::to_array<std::string_view>(
    {"none", "wrong_stride", "hopper_descriptor", "wrong_scale_column", "no_wait_for_mma",
     "no_wait_for_stores", "stage_reused_early", "wrong_lanes", "leak", "no_commit"});

enum Fault : uint8_t {
  kNone,
  kWrongStride,
  kHopperDescriptor,
  kWrongScaleColumn,
  kNoWaitForMma,
  kNoWaitForStores,
  kStageReusedEarly,
  kWrongLanes,
  kLeak,
  kNoCommit
};

struct Matrix {
  uint8_t codes[128][32];
  uint8_t scales[128][4];
};

struct Data {
  Matrix operands[2];
  float products[128][128];
};

struct Shared {
  uint8_t codes[2][2][128][16];
  uint32_t scales[2][32][4];
  uint32_t ones[2][128][4];
  ptx::Barrier done;
  uint32_t columns;
};

// products = a * b^T + 16, where the 16 comes from a product of ones.
__global__ void __launch_bounds__(128) multiply(Data* data, Fault fault) {
  constexpr uint32_t kOnes = 0x3C003C00;
  extern __shared__ __align__(1024) std::byte bytes[];
  auto& shared = *reinterpret_cast<Shared*>(bytes);
  const unsigned row = threadIdx.x;
  const int warp = ptx::warp_index();
  for (int i = 0; i < 2; ++i) {
    for (int byte = 0; byte < 32; ++byte)
      shared.codes[i][byte / 16][row][byte % 16] = data->operands[i].codes[row][byte];
    memcpy(&shared.scales[i][row % 32][row / 32], data->operands[i].scales[row], 4);
    for (uint32_t& pair : shared.ones[i][row]) pair = kOnes;
  }
  if (row == 0) shared.done.init(1);
  __syncwarp();
  if (warp == 0) ptx::allocate_columns(shared.columns, 256);
  ptx::fence_proxy_async();
  __syncthreads();

  const uint32_t sums = shared.columns;
  const uint32_t scales = sums + 128;
  const uint32_t ones = sums + 136;
  const uint32_t lane[] = {kOnes, kOnes, kOnes, kOnes, kOnes, kOnes, kOnes, kOnes};
  ptx::cccl::tcgen05_st_32x32b(ptx::in_quarter(ones, warp), lane);
  if (fault != kNoWaitForStores) ptx::cccl::tcgen05_wait_st();
  __syncthreads();
  if (row == 0) {
    const auto operand = [&](const void* rows) {
      const uint64_t bits = ptx::SharedMatrix::plain(rows, fault == kWrongStride ? 1024 : 2048, 128).at(0);
      return fault == kHopperDescriptor ? bits & ~(uint64_t{1} << 46) : bits;
    };
    for (int i = 0; i < 2; ++i) ptx::copy_scales(scales + 4 * i, shared.scales[i]);
    ptx::mma_nvfp4({128, 128}, sums, operand(shared.codes[0]), operand(shared.codes[1]), scales,
                   fault == kWrongScaleColumn ? scales : scales + 4, false);
    ptx::mma(DType::kFloat16, {128, 128}, sums, ones, operand(shared.ones), true);
    if (fault != kNoCommit) ptx::commit(shared.done);
  }
  __syncthreads();
  if (fault == kStageReusedEarly) shared.codes[0][0][row][0] = 0;
  __syncthreads();
  if (fault != kNoWaitForMma) shared.done.wait(0);
  __syncwarp();
  for (int first = 0; first < 128; first += 8) {
    float values[8];
    ptx::load_lane(values, ptx::in_quarter(sums + first, fault == kWrongLanes ? 0 : warp));
    for (int i = 0; i < 8; ++i) data->products[row][first + i] = values[i];
  }
  __syncthreads();
  if (warp == 0 && fault != kLeak) ptx::free_columns(sums, 256);
}

double value_of(const Matrix& matrix, int row, int k) {
  constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const int code = matrix.codes[row][k / 2] >> k % 2 * 4;
  const int scale = matrix.scales[row][k / 16];
  return ((code & 8) != 0 ? -1 : 1) * kMagnitudes[code & 7] * std::ldexp(8 + scale % 8, scale / 8 - 10);
}

}  // namespace

int main(int count, char** words) try {
  const auto* name = std::ranges::find(kNames, count == 2 ? words[1] : "");
  if (name == kNames.end()) return 2;
  Data* data = nullptr;
  if (cudaMallocHost(&data, sizeof(Data)) != cudaSuccess) return 2;
  std::minstd_rand draw;
  for (Matrix& matrix : data->operands) {
    for (int i = 0; i < 128 * 32; ++i) matrix.codes[i / 32][i % 32] = draw() % 256;
    for (int i = 0; i < 128 * 4; ++i) matrix.scales[i / 4][i % 4] = 48 + draw() % 16;
  }
  latens::cuda::launch(multiply, {dim3(1), 128, sizeof(Shared)}, data,
                       static_cast<Fault>(name - kNames.begin()));
  if (cudaDeviceSynchronize() != cudaSuccess) return 1;
  int wrong = 0;
  for (int i = 0; i < 128 * 128; ++i) {
    double sum = 16;
    for (int k = 0; k < 64; ++k)
      sum += value_of(data->operands[0], i / 128, k) * value_of(data->operands[1], i % 128, k);
    wrong += sum != data->products[i / 128][i % 128] ? 1 : 0;  // float32 holds these sums exactly
  }
  std::puts(wrong == 0 ? "right values" : "wrong values");
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 2;
}
