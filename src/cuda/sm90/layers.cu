// A token's way through the layers, in one launch. Separate kernels leave memory idle while each ends and the
// next starts. Here the weights of all products are one stream, and the rings fill while blocks wait for each
// other.
#include <algorithm>
#include <functional>
#include <vector>

#include "cuda/sm90/vector.cuh"
#include "cuda/sm90/layers_attention.cuh"

namespace latens::sm90 {
namespace {

constexpr int kPhases = 5;  // of a layer: QKV, attention, and the other three products
constexpr int kTeams = 2;
constexpr int kWarps = kTeams * vector::kTeamWarps;
constexpr int kThreads = 32 * (kWarps + 2);  // one more fetches, and one keeps the barriers

template <Encoding kEncoding>
using Multiplier = vector::Multiplier<kEncoding, kWarps>;
template <Encoding kEncoding>
using Attention = HeadAttention<Multiplier<kEncoding>>;
constexpr int kMaxDim = Attention<Encoding::kBF16>::kMaxDim;

struct Shared {
  Layer layers[2];  // this one and the next
  rowwise::Turn turns[kMaxDim / 2];
  float squares[kWarps];
  vector::Control control;
};

struct Knobs { int window, policy, least, prefetch, fence; unsigned long long* trace; };

// The computing warps call it as a phase ends, and again before the next reads anything.
__device__ __forceinline__ void meet_keeper() { ptx::warps_sync(2, kWarps + 1); }

// Holds each phase until all blocks have ended the one before. The launch is cooperative, so all are running.
__device__ __forceinline__ void keep_barriers(const Layers& job) {
#pragma unroll 1
  for (unsigned step = 1; step < kPhases * job.count; ++step) {
    meet_keeper();
    if (ptx::elect_one()) {
      ptx::count_releasing(&job.cursor->arrivals);
      while (ptx::load_acquiring(&job.cursor->arrivals) < step * gridDim.x) {
      }
    }
    __syncwarp();
    meet_keeper();
  }
}

template <Encoding kEncoding>
__device__ __forceinline__ void compute(const Layers& job, Shared& shared, const vector::Ring& ring, int warp, const Knobs& k) {
  using Team = Multiplier<kEncoding>;
  Team team(ring, warp);
  const int thread = static_cast<int>(threadIdx.x);
  const auto copy_layer = [&](int index) {
    if (index < job.count && 16 * thread < static_cast<int>(sizeof(Layer)))
      ptx::copy_async_or_zero<16>(ptx::shared_address(&shared.layers[index % 2]) + 16 * thread, reinterpret_cast<const uint4*>(job.layers + index) + thread, true);
  };
  const int position = job.cursor->done;
  copy_layer(0);
  if (const rowwise::Rotate& rotate = job.layers->rotate; thread < rotate.cache.a.dim / 2) shared.turns[thread] = rotate.turns[thread];
  ptx::wait_for_async_copies();
  Team::sync();

  // As one loop, the phases share their code.
#pragma unroll 1
  for (int step = 0; step < kPhases * job.count; ++step) {
    if (step > 0) meet_keeper();
    unsigned long long* trace = k.trace && step >= 50 && step < 60 ? k.trace + (step - 50) * 1280 : nullptr;
    stamp(trace, 0);
    const int phase = step % kPhases;
    const Layer& layer = shared.layers[step / kPhases % 2];
    const Product& product = layer.products[max(phase - 1, 0)];
    const Attention<kEncoding> attention(job, layer, position, k.least);
    const bool normalizes = phase == 0 || phase == 3;
    const float* gain = layer.gains[phase / 3];
    if (phase == 0) copy_layer(step / kPhases + 1);
    if (phase == k.prefetch) attention.prefetch();
    if (normalizes && 32 * thread < product.w.columns) ptx::prefetch_to_l2(gain + 32 * thread);
    stamp(trace, 1);
    if (step > 0) meet_keeper();
    stamp(trace, 2);

    if (phase == 1) {
      attention.run(*reinterpret_cast<typename Attention<kEncoding>::Scratch*>(ring.scratch()), shared.turns, trace);
    } else {
      if (normalizes) {
        // RMSNorm's division is left to the sums.
        float squares = 0;
        team.take(product.w.columns, [&](int octet, float (&values)[8]) {
          const auto in = reinterpret_cast<const Pack<float, 8>*>(job.stream)[octet];
          const auto gains = reinterpret_cast<const Pack<float, 8>*>(gain)[octet];
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            squares = fmaf(in.at[i], in.at[i], squares);
            values[i] = in.at[i] * gains.at[i];
          }
        });
        shared.squares[warp] = Warp::reduce(squares, std::plus{});
      } else if (phase == 2) {
        team.take(product.w.columns, [&](int octet, float (&values)[8]) { attention.merge(octet, values); });
      } else {
        team.take(product.x);  // which also waits for the next layer's copy
      }
      team.multiply(product, [&] {
        if (!normalizes) return 1.0F;
        float squares = 0;
#pragma unroll
        for (const float of_warp : shared.squares) squares += of_warp;
        return rsqrtf(__fdividef(squares, static_cast<float>(product.w.columns)) + layer.rotate.epsilon);
      }, trace);
    }
  }
}

template <Encoding kEncoding>
__global__ void __launch_bounds__(kThreads, 1) layers_kernel(const __grid_constant__ Layers job, const __grid_constant__ Knobs k) {
  Shared& shared = tile::shared_memory<Shared>();
  const vector::Ring ring{&shared.control, job.stages};
  ring.initialize();
  const int warp = ptx::warp_index();
  if (warp < kWarps) return compute<kEncoding>(job, shared, ring, warp, k);
  if (warp == kWarps) return keep_barriers(job);
  if (!ptx::elect_one()) return;
  vector::Fetcher<kEncoding> fetcher(ring, k.window, k.policy);
  const auto* maps = reinterpret_cast<const vector::Maps*>(job.maps);
  // Each product is looked up one turn ahead.
  const auto look_up = [&](int index) {
    for (const CUtensorMap* map : {&maps[index].codes, &maps[index].scales}) {
      if (k.fence) ptx::acquire_tensor_map(map);
      if (is_4_bit(kEncoding) || map == &maps[index].codes) ptx::prefetch_tensor_map(map);
    }
    return job.layers[index / 4].products[index % 4];
  };
  Product next = look_up(0);
#pragma unroll 1
  for (int index = 0; index < 4 * job.count; ++index) {
    const Product product = next;
    next = look_up(min(index + 1, 4 * job.count - 1));
    fetcher.fetch(product, maps[index]);
  }
}

int blocks() { return cuda::current_device_attribute(cudaDevAttrMultiProcessorCount); }

bool is_aligned(const void* address, int64_t strides = 0) { return (reinterpret_cast<uintptr_t>(address) | strides) % 16 == 0; }

// Position p is slot p, so one stride must lead from each to the next.
bool is_one_page(const CacheView& cache, const Paged& rows) {
  return cache.num_pages == 1 || rows.page_stride == cache.page_size * rows.token_stride;
}

bool suits(const Layer& layer, Encoding encoding) {
  const CacheView& cache = layer.rotate.cache;
  const auto readable = [&](const Plane& plane) {
    return plane.format != Format::kFP8Block && plane.order == ScaleOrder::kPlain && plane.dim <= kMaxDim &&
           is_one_page(cache, plane.codes) && is_one_page(cache, plane.scales) &&
           is_aligned(plane.codes.data, plane.codes.token_stride | plane.codes.head_stride);
  };
  const auto streams = [&](const Product& product) { return product.w.encoding == encoding && vector::suits(product); };
  return readable(cache.a) && readable(cache.b) && layer.rotate.query_heads <= blocks() && is_aligned(layer.gains[0]) &&
         is_aligned(layer.gains[1]) && std::ranges::all_of(layer.products, streams);
}

}  // namespace

void prepare(Layers& job, std::span<const Layer> layers, Stream stream) {
  static_assert(kMapBytes == 4 * sizeof(vector::Maps));
  std::vector<vector::Maps> maps;
  job.encoding = layers[0].products[0].w.encoding;
  int64_t scratch = sizeof(Attention<Encoding::kBF16>::Scratch);
  for (const Layer& layer : layers) {
    if (!suits(layer, job.encoding)) return;
    for (const Product& product : layer.products) {
      scratch = std::max(scratch, vector::scratch_bytes(product, blocks(), kWarps));
      maps.emplace_back(product.w);
    }
  }
  const int64_t room = (tile::kSharedBytes - int64_t{sizeof(Shared)} - scratch) / int64_t{sizeof(vector::Stage)};
  job.stages = static_cast<int>(std::min<int64_t>(room, knob("LSTAGES", vector::kMaxStages))) / kTeams * kTeams;
  if (job.stages < 2 * kTeams || reinterpret_cast<uintptr_t>(job.maps) % alignof(vector::Maps) != 0 || !knob("FUSED", 1)) return;
  // From pageable memory, a copy has read its source when it returns.
  const auto upload = [&](void* to, auto from) {
    cuda::check(cudaMemcpyAsync(to, from.data(), from.size_bytes(), cudaMemcpyHostToDevice, static_cast<cudaStream_t>(stream)), "cudaMemcpyAsync");
  };
  upload(job.layers, layers);
  upload(job.maps, std::span(maps));
  job.count = static_cast<int>(layers.size());
}

void run(const Layers& job, Stream stream) {
  vector::with_encoding(job.encoding, [&]<Encoding kEncoding>() {
    cuda::prepare(layers_kernel<kEncoding>, kThreads, tile::kSharedBytes);
    Knobs k{std::min(job.stages, knob("LWINDOW", 3)), knob("LPOLICY", 1), knob("LEAST", 64), knob("LPREFETCH", 1), knob("FENCE", 1), next_trace()};
    const void* arguments[] = {&job, &k};
    cuda::check(cudaLaunchCooperativeKernel(layers_kernel<kEncoding>, blocks(), kThreads, const_cast<void**>(arguments), tile::kSharedBytes, static_cast<cudaStream_t>(stream)), "kernel launch");
  });
}

}  // namespace latens::sm90
