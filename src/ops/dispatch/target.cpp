#include "ops/dispatch/target.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <string_view>

#include "cpu/cpu.h"
#include "cpu/transform.h"
#include "cuda/portable/cache/transform.h"
#include "cuda/portable/portable.h"
#include "ops/dispatch/first_use_check.h"
#include "ops/dispatch/kernel_log.h"
#include "problems/attention/depths.h"

namespace latens {

HostIndices::HostIndices(const Tensor& tensor, [[maybe_unused]] Stream stream)
    : data_(static_cast<const std::byte*>(tensor.data)),
      dtype_(tensor.dtype),
      row_stride_(tensor.rank == 2 ? byte_stride(tensor, 0) : 0) {
  if constexpr (kHasCuda) {
    const int64_t rows = tensor.rank == 2 ? tensor.shape[0] : 1;
    const int64_t row_bytes = tensor.shape[tensor.rank - 1] * size_of(dtype_);
    if (tensor.device.type == Device::Type::kCpu || rows * row_bytes == 0) return;
    copy_.resize(rows * row_bytes);
    cuda::copy_to_host(copy_.data(), data_, rows, row_bytes, row_stride_, stream);
    data_ = copy_.data();
    row_stride_ = row_bytes;
  }
}

int64_t HostIndices::at(int64_t column, int64_t row) const {
  return Slots{data_ + row * row_stride_, size_of(dtype_), dtype_}.at(column);
}

Target::Target(const Checks& checks, Stream stream)
    : checks_(checks), stream_(stream), on_cpu_(checks.device().type == Device::Type::kCpu) {
  const Device device = checks.device();
  if (on_cpu_) {
    checks.require(stream == nullptr, "stream must be null on the CPU, got ", stream);
    return;
  }
  checks.require(kHasCuda, "device must be cpu, as this build of Latens has no CUDA, got ", device);
  if constexpr (kHasCuda) {
    static const int count = cuda::device_count();
    if (const std::string mismatch = count == 0 ? cuda::driver_mismatch() : ""; !mismatch.empty())
      checks.fail(Error::Kind::kValue, mismatch);
    checks.require(device.index >= 0 && device.index < count, "device must be one of the ", count,
                   " GPUs that the driver offers this build of Latens, got ", device);
    const int capability = cuda::compute_capability(device.index);
    const std::optional<Backend> best = preferred_backend(capability);
    if (!best) {
      checks.fail(Error::Kind::kValue,
                  "device must have an architecture that this build of Latens holds, got ", device,
                  ", which is sm_", capability);
    }
    best_ = *best;
    previous_ = cuda::enter_device(device.index);
  }
}

Target::~Target() {
  if constexpr (kHasCuda) cuda::leave_device(previous_);
}

int Target::sm_count() const {
  if constexpr (kHasCuda) {
    if (!on_cpu_) return cuda::sm_count();
  }
  return 0;
}

bool Target::checks_indices() const {
  if constexpr (kHasCuda) {
    if (!on_cpu_) {
      const char* setting = std::getenv("LATENS_CHECK");
      return setting != nullptr && std::string_view(setting) == "1" && !cuda::is_capturing(stream_);
    }
  }
  return true;
}

void Target::check_scale(const char* name, const GlobalScale& scale, int heads) const {
  if (scale.tensor == nullptr || !checks_indices()) return;
  const int count = scale.head_stride == 0 ? 1 : heads;
  const HostIndices bits =
      on_host({const_cast<float*>(scale.tensor), DType::kInt32, checks_.device(), {count}});
  for (int head = 0; head < count; ++head) {
    const float value = float_of(static_cast<uint32_t>(bits.at(head)));
    checks_.require(std::isnormal(value) && value > 0, Name(name, count > 1 ? head : -1),
                    " must be positive and finite, got ", value);
  }
}

void Target::check_scales(const CacheView& cache) const {
  check_scale(cache.is_latent() ? "scale" : "k_scale", cache.a.global, cache.heads);
  if (!cache.is_latent()) check_scale("v_scale", cache.b.global, cache.heads);
}

void Target::check_transform(const Transform& transform, int heads) const {
  if (!transform || !checks_indices()) return;
  const int64_t count = int64_t{heads} * transform.key_dim;
  const auto check = [&](const float* array, const char* expected, auto is_valid) {
    const HostIndices bits = on_host({const_cast<float*>(array), DType::kInt32, checks_.device(), {count}});
    for (int64_t i = 0; i < count; ++i) {
      const float value = float_of(static_cast<uint32_t>(bits.at(i)));
      checks_.require(is_valid(value), expected, ", got ", value, " in channel ", i % transform.key_dim,
                      " of head ", i / transform.key_dim);
    }
  };
  check(transform.scales, "transform.scales must be positive and finite",
        [](float value) { return std::isnormal(value) && value > 0; });
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (transform.mean != nullptr) check(transform.mean, "transform.mean must be finite", is_finite);
  if (transform.query != nullptr) check(transform.query, "transform.query must be finite", is_finite);
}

bool Target::runs(Backend backend) const {
  return backend == best_ || (!on_cpu_ && backend == Backend::kPortable);
}

const char* Target::other_backends() const {
  return on_cpu_ || best_ == Backend::kPortable ? "auto" : "auto, portable";
}

std::optional<Backend> Target::forced() const {
  const char* setting = on_cpu_ ? nullptr : std::getenv("LATENS_BACKEND");
  if (setting == nullptr || *setting == 0 || std::string_view(setting) == "auto") return std::nullopt;
  const auto& names = kNames<Backend>;
  const auto backend = static_cast<Backend>(std::ranges::find(names, setting) - names.begin());
  checks_.require(runs(backend), "LATENS_BACKEND must be ", other_backends(), " or ", best_, " on ",
                  checks_.device(), ", got ", setting);
  return backend;
}

Backend Target::resolve(Backend requested) const {
  checks_.option("backend", requested);
  if (requested == Backend::kAuto) return best_backend();
  checks_.require(runs(requested), "backend must be ", other_backends(), " or ", best_, " on ",
                  checks_.device(), ", got ", requested);
  return requested;
}

template <class Work>
Backend Target::resolve_any(Backend requested, const Work& work) const {
  const Backend backend = resolve(requested);
  if (requested != Backend::kAuto) return backend;
  if (refusal_of(backend, work) != nullptr) return Backend::kPortable;
  if constexpr (kHasSm100) {
    if (backend == Backend::kSm100 && !forced() && !passes_first_use_check(work, checks_.device(), stream_))
      return Backend::kPortable;
  }
  return backend;
}

Backend Target::resolve(Backend requested, const Problem& problem) const {
  return resolve_any(requested, problem);
}
Backend Target::resolve(Backend requested, const Gemm& gemm) const { return resolve_any(requested, gemm); }
Backend Target::resolve(Backend requested, const Scoring& scoring) const {
  return resolve_any(requested, scoring);
}

void Target::require_support(Backend backend, const AttentionKernel* kernel, const Problem& problem) const {
  const CacheView& cache = problem.cache;
  const char* refusal = refusal_of(backend, problem);
  checks_.require(refusal == nullptr, "backend ", backend, " cannot take a cache of format ", cache.format(),
                  " with dimensions ", cache.a.dim, " and ", cache.b.dim, ": ", refusal);
  checks_.require(
      kernel != nullptr && kernel->supports(problem), "backend ", backend, " has no kernel for ",
      problem.q.dtype, " q on a cache of format ", cache.format(), " with keys of ", cache.key_dim(),
      " and values of ", cache.value_dim(),
      on_cpu_ ? "; it takes dimensions up to 4096"
              : "; a GPU takes dimensions up to 576, in multiples of 16, or of 8 in a 16-bit KVCache");
}

const AttentionKernel& Target::choose(Backend backend, const Problem& problem, int rows) const {
  const AttentionKernel* chosen = choose_kernel(attention_kernels_of(backend), rows, problem);
  require_support(backend, chosen, problem);
  return *chosen;
}

void Target::upload(std::span<const int> values, int* to) const {
  if (on_cpu_) {
    std::ranges::copy(values, to);
  } else if constexpr (kHasCuda) {
    portable::upload(values, to, stream_);
  }
}

void Target::plan(const Step& step, const PlannerScratch& scratch, const WorkList& work,
                  const Sharing& sharing, const portable::TableCopy& copy) const {
  if (on_cpu_) {
    for (int row = 0; copy.to != nullptr && row < step.requests; ++row) {
      std::copy_n(copy.from.data + row * copy.from.stride, copy.columns, copy.to + row * copy.to_stride);
    }
    for (int row = 0; copy.to != nullptr && row <= copy.capacity; ++row) copy.copy_lengths(step, row);
    if (!copy.finds_work_list<OneThread>(step, sharing)) Planner<OneThread>(step, scratch, work).run(sharing);
  } else if constexpr (kHasCuda) {
    portable::plan(step, scratch, work, sharing, copy, stream_);
  }
}

void Target::measure_depths(const Problem& problem, const WorkList& work, const Request* requests) const {
  if (on_cpu_) {
    for (const Item& item : std::span(work.items, work.shares[work.tiling.teams])) {
      latens::measure_depths(problem, requests, item, 0, 1);
    }
  } else if constexpr (kHasCuda) {
    portable::measure_depths(problem, work, requests, stream_);
  }
}

void Target::widen(const Widening& widening) const {
  if (on_cpu_) {
    for (int64_t job = 0; job < widening.jobs(); ++job) widening(job);
  } else if constexpr (kHasCuda) {
    portable::widen(widening, stream_);
  }
}

void Target::attend(const Pass& requests, const Pass* groups) const {
  const Problem& problem = requests.problem;
  const CacheView& cache = problem.cache;
  log_kernel(requests.kernel.name, checks_.operation(), " of ", problem.tokens, " tokens and ",
             problem.group * cache.heads, " heads on ", cache.format(), " keys of ", cache.key_dim());
  // Groups go first. Between the others, even an idle kernel would hold up the merge.
  if (groups != nullptr) groups->kernel.run(groups->problem, groups->work, stream_);
  requests.kernel.run(requests.problem, requests.work, stream_);  // which on the CPU also merges
  if constexpr (kHasCuda) {
    if (!on_cpu_ && requests.work.max_slices > 0)
      portable::merge_splits(requests.problem, requests.work, stream_);
  }
}

void Target::append(const Transfer& transfer, Method method) const {
  if (on_cpu_) {
    cpu::append(transfer, method);
  } else if constexpr (kHasCuda) {
    portable::append(transfer, method, stream_);
  }
}

void Target::read(const Transfer& transfer) const {
  if (on_cpu_) {
    cpu::read(transfer);
  } else if constexpr (kHasCuda) {
    portable::read(transfer, stream_);
  }
}

void Target::merge(const Merge& merge) const {
  if (on_cpu_) {
    cpu::merge(merge);
  } else if constexpr (kHasCuda) {
    portable::merge(merge, stream_);
  }
}

void Target::run(const transform::Kernel& kernel) const {
  if (on_cpu_) {
    cpu::chosen_table<cpu::TransformBuild>().run(kernel);
  } else if constexpr (kHasCuda) {
    portable::run(kernel, stream_);
  }
}

}  // namespace latens
