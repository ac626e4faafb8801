#ifdef LATENS_HAS_SM100

#include "ops/dispatch/first_use_check.h"

#include <latens/latens.h>

#include <array>
#include <cmath>
#include <iostream>
#include <map>
#include <mutex>
#include <numeric>
#include <random>

#include "cuda/device.h"
#include "cuda/out_of_memory.h"
#include "cuda/sm100/gemm/gemm.h"
#include "formats/widening.h"
#include "ops/cache/cache.h"

namespace latens {
namespace {

constexpr int kPages = 11;  // enough tiles of keys for every ring of stages to wrap
constexpr int kPageSize = 64;

using Sizes = std::initializer_list<int64_t>;

// One problem's tensors, on a stream of their own.
class FirstUseCheck {
 public:
  explicit FirstUseCheck(Device device) : device_(device) {}

  [[nodiscard]] Stream stream() const { return sandbox_.stream(); }

  // Full of NaN.
  Tensor empty(DType dtype, Sizes sizes) {
    return {sandbox_.allocate(count(sizes) * size_of(dtype)), dtype, device_, sizes};
  }

  Workspace workspace(std::size_t bytes) { return {sandbox_.allocate(bytes), bytes}; }

  template <class T>
  Tensor of(const std::vector<T>& values, DType dtype, Sizes sizes) {
    const Tensor tensor = empty(dtype, sizes);
    sandbox_.upload(tensor.data, values.data(), values.size() * sizeof(T));
    return tensor;
  }

  // Each run of 16 has a size of its own, so that a block scale in the wrong place shows.
  Tensor random(DType dtype, Sizes sizes) {
    std::vector<uint16_t> values(count(sizes));
    std::uniform_real_distribution<float> uniform(-1, 1);
    float size = 1;
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (i % kRun == 0) size = std::exp2(uniform(generator_));
      const float value = size * uniform(generator_);
      values[i] = dtype == DType::kFloat16 ? FP16::encode(value) : BF16::encode(value);
    }
    return of(values, dtype, sizes);
  }

  // Of the same kind as `like`, with one KV head and every slot filled.
  Cache cache(const CacheView& like) {
    constexpr int kSlots = kPages * kPageSize;
    const Format format = like.format();
    const DType type = storage_types(format).front();
    std::vector<int> numbers(kSlots);
    std::iota(numbers.begin(), numbers.end(), 0);
    const Tensor slots = of(numbers, DType::kInt32, {kSlots});
    if (like.is_latent()) {
      const int64_t record = mla_record_bytes(format) / size_of(type);
      const MLACache cache{empty(type, {kPages, kPageSize, record}), format};
      append(cache, random(DType::kBFloat16, {kSlots, like.a.dim}),
             random(DType::kBFloat16, {kSlots, like.b.dim}), slots, Method::kNearest, stream());
      return cache;
    }
    const FormatTraits traits = traits_of(format);
    const auto plane = [&](int dim) -> std::array<Tensor, 3> {
      if (dim == 0) return {};
      return {
          empty(type, {kPages, kPageSize, 1, code_bytes(format, dim) / size_of(type)}),
          traits.block > 0 ? empty(traits.scale_dtype, {kPages, kPageSize, 1, dim / traits.block}) : Tensor{},
          random(DType::kBFloat16, {kSlots, 1, dim})};
    };
    const auto [k, k_scales, keys] = plane(like.a.dim);
    const auto [v, v_scales, values] = plane(like.b.dim);
    const KVCache cache{k, v, format, k_scales, v_scales};
    append(cache, keys, values, slots, Method::kNearest, stream());
    return cache;
  }

  // Two requests, which take the pages in opposite orders and end within one.
  Batch batch() {
    std::vector<int> pages(2 * std::size_t{kPages});
    for (int i = 0; i < kPages; ++i) pages[i] = pages[2 * kPages - 1 - i] = i;
    const std::vector lengths{kPages * kPageSize - 3, 77};
    return {of(pages, DType::kInt32, {2, kPages}), of(lengths, DType::kInt32, {2})};
  }

  Matrix matrix(Encoding encoding, int rows, int columns) {
    if (!is_quantized(encoding)) return random(dtype_of(encoding), {rows, columns});
    const QuantizedTensor out{empty(DType::kUInt8, {rows, columns * bits_per_code(encoding) / 8}),
                              is_4_bit(encoding) ? empty(DType::kUInt8, {rows, columns / block_of(encoding)})
                                                 : empty(DType::kFloat32, {rows}),
                              encoding == Encoding::kNVFP4 ? empty(DType::kFloat32, {1}) : Tensor{},
                              static_cast<Quantization>(encoding)};
    quantize(random(DType::kBFloat16, {rows, columns}), out, {Method::kNearest}, stream());
    return out;
  }

  // Calls run(backend, out) for both, and throws if their relative L2 distance is above `bound`.
  template <class Run>
  void compare(Sizes sizes, double bound, Run run) {
    const auto result = [&](Backend backend) {
      const Tensor out = empty(DType::kFloat32, sizes);
      run(backend, out);
      std::vector<float> values(count(sizes));
      const std::size_t bytes = values.size() * sizeof(float);
      cuda::copy_to_host(values.data(), out.data, 1, bytes, bytes, stream());
      return values;
    };
    const std::vector<float> expected = result(Backend::kPortable);
    const std::vector<float> got = result(Backend::kSm100);
    double size = 0;
    double error = 0;
    for (std::size_t i = 0; i < got.size(); ++i) {
      if (expected[i] == -kInfinity && got[i] == -kInfinity) continue;
      size = std::hypot(size, expected[i]);
      error = std::hypot(error, got[i] - expected[i]);
    }
    if (std::isfinite(error) && error <= bound * size) return;
    throw Error(Error::Kind::kDevice, "its result is " + std::to_string(error / size) + " from portable's");
  }

 private:
  static std::size_t count(Sizes sizes) {
    return std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies{});
  }

  Device device_;
  cuda::Sandbox sandbox_;
  std::minstd_rand generator_;
};

// `family` is whatever tells the operation's kernels apart.
template <class Run, class... Traits>
bool verdict(const char* operation, Device device, Stream stream, Run run, Traits... family) {
  static std::mutex mutex;
  static std::map<std::tuple<int, Traits...>, bool> verdicts;
  const std::scoped_lock lock(mutex);
  const std::tuple key{device.index, family...};
  if (const auto found = verdicts.find(key); found != verdicts.end()) return found->second;
  if (cuda::is_capturing(stream)) return false;
  try {
    FirstUseCheck check(device);
    run(check);
  } catch (const cuda::OutOfMemory&) {
    return false;  // which says nothing of the kernels
  } catch (const Error& error) {
    std::cerr << "latens: warning: an sm100 kernel for " << operation << " failed its first-use check on "
              << device << ", so auto takes portable in its place: " << error.what() << '\n';
    return verdicts[key] = false;
  }
  return verdicts[key] = true;
}

}  // namespace

bool passes_first_use_check(const Problem& problem, Device device, Stream stream) {
  const CacheView& like = problem.cache;
  const DType dtype = widened(problem.q.dtype);
  const auto run = [&](FirstUseCheck& check) {
    constexpr int kHeads = 16;
    const Cache cache = check.cache(like);
    const Batch batch = check.batch();
    for (const int tokens : {2, 16}) {  // for the lowest tile of rows, and for the tallest in a cluster
      const Tensor q = check.random(dtype, {tokens, kHeads, like.key_dim()});
      // Each backend rounds the probabilities to 16 bits, from running maxes of its own.
      check.compare({tokens, kHeads, like.value_dim()}, 0.01, [&](Backend backend, const Tensor& out) {
        const Operands operands{.q = q, .cache = cache, .scale = 8 / std::sqrt(like.key_dim()), .out = out};
        const PlanOptions options{.splits = {1}, .backend = backend};
        attention(operands, batch, options, check.workspace(workspace_size(operands, batch, options)),
                  check.stream());
      });
    }
  };
  return verdict("attention", device, stream, run, like.is_latent(), like.format(), like.a.dim, dtype);
}

bool passes_first_use_check(const Scoring& scoring, Device device, Stream stream) {
  const auto run = [&](FirstUseCheck& check) {
    constexpr int kTokens = 80;
    constexpr int kHeads = 4;
    BlockIndexer indexer{check.random(scoring.q.dtype, {kTokens, kHeads, scoring.cache.a.dim}),
                         std::get<KVCache>(check.cache(scoring.cache)), kPageSize};
    const Batch batch = check.batch();
    check.compare({kTokens, kHeads, kPages}, 1e-3, [&](Backend backend, const Tensor& out) {
      indexer.backend = backend;
      block_scores(indexer, batch, out, check.workspace(workspace_size(indexer, batch)), check.stream());
    });
  };
  return verdict("block scores", device, stream, run, scoring.cache.format(), scoring.q.dtype);
}

bool passes_first_use_check(const Gemm& gemm, Device device, Stream stream) {
  const bool native = sm100::suits_native(gemm);
  const auto run = [&](FirstUseCheck& check) {
    constexpr int kFeatures = 136;
    constexpr int kColumns = 2048;
    const int tokens = native ? 300 : 40;
    Linear operands{check.matrix(gemm.x.encoding, tokens, kColumns),
                    check.matrix(gemm.w.encoding, kFeatures, kColumns)};
    check.compare({tokens, kFeatures}, 2e-3, [&](Backend backend, const Tensor& out) {
      operands.out = out;
      operands.backend = backend;
      linear(operands, check.workspace(linear_workspace_size(operands)), check.stream());
    });
  };
  return verdict("linear", device, stream, run, native, gemm.x.encoding, gemm.w.encoding);
}

}  // namespace latens

#endif
