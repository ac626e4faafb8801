// A block takes one job.
#include <algorithm>

#include "cuda/common/hadamard.cuh"
#include "cuda/portable/decoder/rowwise.h"
#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime.h"

namespace latens::portable {
namespace {

// A sampler has few jobs, so each takes all that an SM has. The others leave room for the next kernel.
template <class Kernel>
constexpr int kMaxThreads =
    std::is_same_v<Kernel, rowwise::Sample> || std::is_same_v<Kernel, rowwise::SampleRows> ? 1024 : 256;

// The Threads of problems/decoder/layer.h, in whole warps.
struct Block {
  __device__ static int rank() { return static_cast<int>(threadIdx.x); }
  __device__ static int size() { return static_cast<int>(blockDim.x); }
  __device__ static void sync() { __syncthreads(); }
  __device__ static void await() { ptx::wait_for_prior_kernel(); }

  template <class Load, class Store>
  __device__ static void rotate(int dim, Load load, Store store) {
    if (rank() < 32) common::rotate_in_warp(dim, load, store);
  }

  template <class T>
  struct Words {
    uint32_t at[sizeof(T) / 4];
  };

  // `combine` commutes, so all lanes end with the same bits.
  template <class T, class Combine>
  __device__ static T reduce_warp(T value, Combine combine) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      auto other = __builtin_bit_cast(Words<T>, value);
#pragma unroll
      for (uint32_t& word : other.at) word = __shfl_xor_sync(~0U, word, distance);
      value = combine(value, __builtin_bit_cast(T, other));
    }
    return value;
  }

  template <class T, class Combine>
  __device__ static T reduce(T value, Combine combine) {
    __shared__ Words<T> by_warp[32];
    const int lane = rank() % 32;
    value = reduce_warp(value, combine);
    if (lane == 0) by_warp[rank() / 32] = __builtin_bit_cast(Words<T>, value);
    sync();
    value = T{};
    if (lane < size() / 32) value = __builtin_bit_cast(T, by_warp[lane]);
    sync();
    return reduce_warp(value, combine);
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kMaxThreads<Kernel>) rowwise_kernel(const __grid_constant__ Kernel kernel) {
  ptx::let_next_kernel_start();
  kernel(Block{}, static_cast<int>(blockIdx.x));
}

template <class Kernel>
void launch(const Kernel& kernel, Stream stream) {
  const int threads = std::min(round_up(kernel.width(), 32), +kMaxThreads<Kernel>);
  cuda::launch(rowwise_kernel<Kernel>, {dim3(kernel.jobs()), threads, 0, stream, /*pdl=*/true}, kernel);
}

}  // namespace

void run(const rowwise::Kernel& kernel, Stream stream) {
  std::visit([&](const auto& chosen) { launch(chosen, stream); }, kernel);
}

}  // namespace latens::portable
