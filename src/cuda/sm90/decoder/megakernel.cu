// The megakernel: a token's way through the layers, in one launch. Separate kernels leave memory idle while
// each ends and the next starts. Here the weights of all GEMVs are loaded back to back, and the rings fill
// while blocks wait for each other.
#include <algorithm>
#include <functional>
#include <vector>

#include "cuda/ptx/cp_async.cuh"
#include "cuda/sm90/decoder/attention.cuh"
#include "cuda/sm90/gemm/gemv.cuh"

namespace latens::sm90 {
namespace {

enum class Role : uint8_t { kQkv, kOutput, kGateAndUp, kDown };

struct Shared {
  Layer layers[2];  // this one and the next
  rowwise::Turn turns[HeadAttention::kMaxDim / 2];
  float squares[gemv::kWarps];
  gemv::Control control;
};

// Takes the residual stream times the gains, and returns this thread's squares of it.
template <class Consumer>
__device__ __forceinline__ float take_residual(const Consumer& consumer, const MatrixView& x,
                                               const float* gain) {
  float squares = 0;
  consumer.take(x.columns, [&](int octet, float (&values)[8]) {
    const auto gains = reinterpret_cast<const Pack<float, 8>*>(gain)[octet];
    uint4 fours[2];
    while (true) {
      for (int i = 0; i < 2; ++i)
        fours[i] = ptx::load_relaxed(reinterpret_cast<const uint4*>(x.codes) + 2 * octet + i);
      if (!handoff::lacks_float(fours[0]) && !handoff::lacks_float(fours[1])) break;
      handoff::pause();
    }
    const auto& in = reinterpret_cast<const Pack<float, 8>&>(fours);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      squares = fmaf(in.at[i], in.at[i], squares);
      values[i] = in.at[i] * gains.at[i];
    }
  });
  return squares;
}

// The MLP's x is long, so a thread awaits several octets at once.
template <class Consumer>
__device__ __forceinline__ void take_gated(const Consumer& consumer, const MatrixView& x) {
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (auto first = static_cast<int>(threadIdx.x); first < x.columns / 8; first += kAtOnce * gemv::kThreads) {
    const auto index = [&](int i) { return first + i * gemv::kThreads; };
    uint4 octets[kAtOnce] = {};
    bool awaited[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) awaited[i] = index(i) < x.columns / 8;
    for (bool any = true; any;) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (awaited[i]) octets[i] = ptx::load_relaxed(reinterpret_cast<const uint4*>(x.codes) + index(i));
      }
      any = false;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) any |= awaited[i] = handoff::lacks_half(octets[i]);
      if (any) handoff::pause();
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (index(i) < x.columns / 8) consumer.octets()[index(i)] = octets[i];
    }
  }
  consumer.take_in_place(x);
}

template <Encoding kEncoding>
__device__ __forceinline__ void compute(const MegakernelJob& job, Shared& shared, const gemv::Ring& ring,
                                        int warp) {
  gemv::Consumer<kEncoding> consumer(ring, warp);
  const int thread = static_cast<int>(threadIdx.x);
  const auto copy_layer = [&](int index) {
    if (index < job.count && 16 * thread < static_cast<int>(sizeof(Layer)))
      ptx::copy_async_or_zero<16>(ptx::shared_address(&shared.layers[index % 2]) + 16 * thread,
                                  reinterpret_cast<const uint4*>(job.layers + index) + thread, true);
  };
  copy_layer(0);
  const rowwise::Rotate& rotate = job.layers->rotate;
  const int position = rotate.cursor->done;
  if (thread < rotate.cache.a.dim / 2) shared.turns[thread] = rotate.turns[thread];
  ptx::wait_for_async_copies();
  gemv::sync();

  // As one loop, the GEMVs share their code.
#pragma unroll 1
  for (int step = 0; step < 4 * job.count; ++step) {
    const auto role = static_cast<Role>(step % 4);
    const Layer& layer = shared.layers[step / 4 % 2];
    const Gemm& gemm = layer.gemms[step % 4];
    const bool normalizes = role == Role::kQkv || role == Role::kGateAndUp;
    if (role == Role::kOutput) {
      copy_layer(step / 4 + 1);  // all are done with the last one
      const HeadAttention attention(layer, position);
      attention.run(*reinterpret_cast<HeadAttention::Scratch*>(ring.scratch()), shared.turns);
    }
    if (role == Role::kDown) ptx::wait_for_async_copies();
    const auto take = [&] {
      gemv::sync();  // frees the scratch, and keeps readers from polling while this block still posts
      if (normalizes) {
        const float squares = take_residual(consumer, gemm.x, layer.gains[step % 4 / 2]);
        shared.squares[warp] = Warp::reduce(squares, std::plus{});
      } else if (role == Role::kOutput) {
        const int splits = head_splits(layer, position);
        consumer.take(gemm.x.columns,
                      [&](int octet, float (&values)[8]) { merge_splits(layer, splits, octet, values); });
      } else {
        take_gated(consumer, gemm.x);
      }
    };
    // RMSNorm's division is left to the sums.
    const auto factor = [&] {
      if (!normalizes) return 1.0F;
      float squares = 0;
#pragma unroll
      for (const float of_warp : shared.squares) squares += of_warp;
      return rsqrtf(__fdividef(squares, static_cast<float>(gemm.w.columns)) + layer.rotate.epsilon);
    };
    consumer.multiply(gemm, take, factor);
  }
}

template <Encoding kEncoding>
__global__ void __launch_bounds__(gemv::kBlockThreads, 1)
    megakernel(const __grid_constant__ MegakernelJob job) {
  Shared& shared = common::shared_memory<Shared>();
  const gemv::Ring ring{&shared.control, job.stages, job.scratch_bytes};
  ring.initialize();
  const int warp = ptx::warp_index();
  if (warp < gemv::kWarps) return compute<kEncoding>(job, shared, ring, warp);
  if (!ptx::elect_one()) return;
  gemv::Producer<kEncoding> producer(ring);
  const auto* maps = reinterpret_cast<const gemv::TensorMaps*>(job.maps);
  // Each GEMV is looked up one turn ahead.
  const auto look_up = [&](int index) {
    // No prefetch: acquiring one map while another is being fetched holds up the copies for microseconds.
    ptx::acquire_tensor_map(&maps[index].codes);
    if (is_4_bit(kEncoding)) ptx::acquire_tensor_map(&maps[index].scales);
    return job.layers[index / 4].gemms[index % 4];
  };
  Gemm next = look_up(0);
#pragma unroll 1
  for (int index = 0; index < 4 * job.count; ++index) {
    const Gemm gemm = next;
    next = look_up(min(index + 1, 4 * job.count - 1));
    producer.fetch(gemm, maps[index]);
  }
}

bool is_aligned(const void* address, int64_t strides = 0) {
  return (reinterpret_cast<uintptr_t>(address) | strides) % 16 == 0;
}

// Slots are read by number, so one stride must lead from each to the next.
bool is_one_page(const CacheView& cache, const Paged& rows) {
  return cache.num_pages == 1 || rows.page_stride == cache.page_size * rows.token_stride;
}

bool suits(const Layer& layer, Encoding encoding) {
  const CacheView& cache = layer.rotate.cache;
  const auto readable = [&](const Plane& plane) {
    return common::HeadFormats::has(plane.format) && plane.order == ScaleOrder::kPlain &&
           plane.dim <= HeadAttention::kMaxDim && is_one_page(cache, plane.codes) &&
           is_one_page(cache, plane.scales) &&
           is_aligned(plane.codes.data, plane.codes.token_stride | plane.codes.head_stride);
  };
  const auto streams = [&](const Gemm& gemm) { return gemm.w.encoding == encoding && gemv::suits(gemm); };
  return !cache.is_latent() && readable(cache.a) && readable(cache.b) &&
         layer.rotate.query_heads <= cuda::sm_count() && is_aligned(layer.gains[0]) &&
         is_aligned(layer.gains[1]) && std::ranges::all_of(layer.gemms, streams);
}

// The launch is cooperative, so it waits until all its blocks fit the GPU at once.
cudaError_t launch(MegakernelJob job, Stream stream) {
  cudaError_t status = cudaSuccess;
  gemv::with_encoding(job.encoding, [&]<Encoding kEncoding>() {
    cuda::prepare(megakernel<kEncoding>, gemv::kBlockThreads, common::kSharedBytes);
    void* arguments[] = {&job};
    status = cudaLaunchCooperativeKernel(megakernel<kEncoding>, cuda::sm_count(), gemv::kBlockThreads,
                                         arguments, common::kSharedBytes, static_cast<cudaStream_t>(stream));
  });
  return status;
}

// Under MPS or in a green context, they may never. Only a launch tells, so `job` has no layers yet.
bool fits(const MegakernelJob& job, Stream stream) {
  const cudaError_t status = launch(job, stream);
  if (status == cudaErrorCooperativeLaunchTooLarge || status == cudaErrorNotSupported) {
    cudaGetLastError();
    return false;
  }
  cuda::check(status, "kernel launch");
  return true;
}

}  // namespace

void prepare(MegakernelJob& job, std::span<const Layer> layers, Stream stream) {
  static_assert(kMapBytes == 4 * sizeof(gemv::TensorMaps));
  std::vector<gemv::TensorMaps> maps;
  job.encoding = layers[0].gemms[0].w.encoding;
  job.scratch_bytes = sizeof(HeadAttention::Scratch);
  int64_t partials = 0;
  for (const Layer& layer : layers) {
    if (!suits(layer, job.encoding)) return;
    for (const Gemm& gemm : layer.gemms) {
      job.scratch_bytes = std::max(job.scratch_bytes, gemv::x_room(gemm));
      partials = std::max(partials, gemv::partial_bytes(gemm, cuda::sm_count()));
      maps.emplace_back(gemm.w);
    }
  }
  const int64_t room = (common::kSharedBytes - int64_t{sizeof(Shared)} - job.scratch_bytes - partials) /
                       int64_t{sizeof(gemv::Stage)};
  job.stages =
      static_cast<int>(std::min<int64_t>(room, gemv::kMaxStages)) / gemv::kPartitions * gemv::kPartitions;
  if (job.stages < gemv::kLeastStages) return;
  job.maps += -reinterpret_cast<uintptr_t>(job.maps) % alignof(gemv::TensorMaps);
  // From pageable memory, a copy has read its source when it returns.
  const auto upload = [&](void* to, auto from) {
    cuda::check(cudaMemcpyAsync(to, from.data(), from.size_bytes(), cudaMemcpyHostToDevice,
                                static_cast<cudaStream_t>(stream)),
                "cudaMemcpyAsync");
  };
  upload(job.layers, layers);
  upload(job.maps, std::span(maps));
  if (fits(job, stream)) job.count = static_cast<int>(layers.size());
}

void run(const MegakernelJob& job, Stream stream) {
  cuda::check(cudaMemsetAsync(job.handoffs, handoff::kBlank & 0xFF, job.handoff_bytes,
                              static_cast<cudaStream_t>(stream)),
              "cudaMemsetAsync");
  cuda::check(launch(job, stream), "kernel launch");
}

}  // namespace latens::sm90
