// The device and stream of one call.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/checks.h"
#include "cuda/device.h"
#include "cuda/portable/attention/schedule.h"
#include "formats/transfer.h"
#include "ops/dispatch/backends.h"
#include "problems/attention/merge.h"
#include "problems/transform/kernels.h"

namespace latens {

// A rank-1 or rank-2 integer tensor that the host can read.
class HostIndices {
 public:
  HostIndices(const Tensor& tensor, Stream stream);
  [[nodiscard]] int64_t at(int64_t column, int64_t row = 0) const;

 private:
  std::vector<std::byte> copy_;
  const std::byte* data_;
  DType dtype_;
  int64_t row_stride_;
};

// A kernel, and the work list that it is to run.
struct Pass {
  const AttentionKernel& kernel;
  const Problem& problem;
  const WorkList& work;
};

// Keeps the device current while it lives.
class Target {
 public:
  Target(const Checks& checks, Stream stream);
  Target(const Target&) = delete;
  Target& operator=(const Target&) = delete;
  ~Target();

  [[nodiscard]] bool on_cpu() const { return on_cpu_; }
  [[nodiscard]] Stream stream() const { return stream_; }
  [[nodiscard]] int sm_count() const;  // 0 on the CPU
  // The one that LATENS_BACKEND names, or else the fastest that the device has.
  [[nodiscard]] Backend best_backend() const { return forced().value_or(best_); }

  // Whether lengths and indices are to be checked, which on a GPU means waiting for them.
  [[nodiscard]] bool checks_indices() const;
  [[nodiscard]] HostIndices on_host(const Tensor& tensor) const { return {tensor, stream_}; }
  // These check the values of scales that came as tensors, where `checks_indices`.
  void check_scale(const char* name, const GlobalScale& scale, int heads) const;
  void check_scales(const CacheView& cache) const;
  void check_transform(const Transform& transform, int heads) const;

  // The backend that is to run a call. They throw where the one requested cannot run on this device.
  [[nodiscard]] Backend resolve(Backend requested) const;  // before it is asked whether it takes the call
  [[nodiscard]] Backend resolve(Backend requested, const Problem& problem) const;
  [[nodiscard]] Backend resolve(Backend requested, const Gemm& gemm) const;
  [[nodiscard]] Backend resolve(Backend requested, const Scoring& scoring) const;

  // These throw where the backend cannot take the problem.
  [[nodiscard]] const AttentionKernel& choose(Backend backend, const Problem& problem, int rows) const;
  void require_support(Backend backend, const AttentionKernel* kernel, const Problem& problem) const;

  void upload(std::span<const int> values, int* to) const;
  void plan(const Step& step, const PlannerScratch& scratch, const WorkList& work, const Sharing& sharing,
            const portable::TableCopy& copy) const;
  void widen(const Widening& widening) const;
  void measure_depths(const Problem& problem, const WorkList& work, const Request* requests) const;
  // `groups` may be null.
  void attend(const Pass& requests, const Pass* groups) const;
  void append(const Transfer& transfer, Method method) const;
  void read(const Transfer& transfer) const;
  void merge(const Merge& merge) const;
  void run(const transform::Kernel& kernel) const;

 private:
  [[nodiscard]] bool runs(Backend backend) const;
  [[nodiscard]] const char* other_backends() const;
  [[nodiscard]] std::optional<Backend> forced() const;
  template <class Work>
  [[nodiscard]] Backend resolve_any(Backend requested, const Work& work) const;

  const Checks& checks_;
  Stream stream_;
  bool on_cpu_;
  Backend best_ = Backend::kCpu;
  cuda::PreviousContext previous_;
};

}  // namespace latens
