// A small MLA problem on the CPU. Each tensor is an allocation of its own exact size, for ASan to guard.
#pragma once

#include <gtest/gtest.h>
#include <latens/latens.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <list>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "core/common.h"

namespace latens::test {

template <class T>
std::span<T> elements(const Tensor& packed) {
  return {static_cast<T*>(packed.data), static_cast<std::size_t>(packed.shape[0] * packed.strides[0])};
}

class Fixture : public testing::Test {
 protected:
  static constexpr int kPages = 48;
  static constexpr int kPageSize = 16;
  static constexpr int kSlots = kPages * kPageSize;
  static constexpr int kRequests = 3;
  static constexpr int kHeads = 5;
  static constexpr int kLatent = 128;
  static constexpr int kRope = 32;
  static constexpr float kScale = 0.25F;

  Fixture() {
    use_format(Format::kFP32);
    std::ranges::generate(elements<int>(batch.page_table), [page = kPages]() mutable { return --page; });
  }

  // Every byte is 0xFF, which is NaN in each float type.
  Tensor blank(DType dtype, std::initializer_list<int64_t> shape) {
    const int64_t bytes = std::reduce(shape.begin(), shape.end(), int64_t{size_of(dtype)}, std::multiplies());
    return {memory_.emplace_back(bytes, 0xFF).data(), dtype, Device::cpu(), shape};
  }

  Tensor gaussian(std::initializer_list<int64_t> shape) {
    const Tensor tensor = blank(DType::kFloat32, shape);
    std::ranges::generate(elements<float>(tensor),
                          [&] { return std::normal_distribution<float>()(random_); });
    return tensor;
  }

  Tensor ints(const std::vector<int>& values) {
    const Tensor tensor = blank(DType::kInt32, {std::ssize(values)});
    std::ranges::copy(values, elements<int>(tensor).begin());
    return tensor;
  }

  Workspace workspace_of(std::size_t bytes) {
    return {blank(DType::kUInt8, {static_cast<int64_t>(bytes)}).data, bytes};
  }

  Plan initialized_plan(const PlanOptions& options = {}) {
    Plan plan(operands, batch, options);
    plan.initialize(workspace_of(plan.workspace_size()), batch);
    return plan;
  }

  // Fills a new cache, and keeps what it really holds in `latents` and `ropes`.
  void use_format(Format format) {
    DType dtype = DType::kUInt8;
    if (format == Format::kFP32) dtype = DType::kFloat32;
    if (format == Format::kBF16) dtype = DType::kBFloat16;
    if (format == Format::kFP16) dtype = DType::kFloat16;
    const int64_t width = mla_record_bytes(format, kLatent, kRope) / size_of(dtype);
    operands.cache = MLACache{blank(dtype, {kPages, kPageSize, width}), format, kLatent, kRope};
    std::vector<int> slots(kSlots);
    std::iota(slots.begin(), slots.end(), 0);
    append(operands.cache, gaussian({kSlots, kLatent}), gaussian({kSlots, kRope}), ints(slots));
    read(operands.cache, ints(slots), latents, ropes);
  }

  void use_tokens(int tokens) {
    operands.q = gaussian({tokens, kHeads, kLatent + kRope});
    operands.out = blank(DType::kFloat32, {tokens, kHeads, kLatent});
    operands.lse = blank(DType::kFloat32, {tokens, kHeads});
  }

  MLACache& cache() { return std::get<MLACache>(operands.cache); }

 private:
  std::list<std::vector<uint8_t>> memory_;
  std::mt19937 random_{1};

 protected:
  Tensor latents = blank(DType::kFloat32, {kSlots, kLatent});
  Tensor ropes = blank(DType::kFloat32, {kSlots, kRope});
  Operands operands{.q = gaussian({kRequests, kHeads, kLatent + kRope}),
                    .cache = {},
                    .scale = kScale,
                    .out = blank(DType::kFloat32, {kRequests, kHeads, kLatent}),
                    .lse = blank(DType::kFloat32, {kRequests, kHeads})};
  Batch batch{blank(DType::kInt32, {kRequests, kPages / kRequests}), ints({256, 0, 77})};
};

}  // namespace latens::test
