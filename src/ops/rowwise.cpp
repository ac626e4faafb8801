#include "ops/rowwise.h"

#include "cpu/rowwise.h"
#include "cuda/loop.h"
#include "cuda/portable/rowwise.h"
#include "ops/linear.h"

namespace latens {

void run(const Target& target, const rowwise::Kernel& kernel) {
  if (target.on_cpu()) {
    cpu::chosen_table<cpu::RowwiseBuild>().run(kernel);
  } else if constexpr (kHasCuda) {
    portable::run(kernel, target.stream());
  }
}

void FusedLayers::lay_out(Arena& arena, int layers, int query_heads, int head_dim) {
  job_.layers = arena.take<sm90::Layer>(layers);
  job_.maps = arena.take<std::byte>(int64_t{layers} * sm90::kMapBytes);
  job_.parts = arena.take<float>(int64_t{sm90::kMostHeadSplits} * query_heads * head_dim);
  job_.totals = arena.take<float>(int64_t{sm90::kMostHeadSplits} * query_heads * 2);
}

void FusedLayers::add(const std::array<Linear, 4>& products, const Tensor& attention_gain, const Tensor& mlp_gain,
                      const rowwise::Rotate& rotate, std::optional<int> window) {
  layers_.push_back({{product_of(products[0]), product_of(products[1]), product_of(products[2]), product_of(products[3])},
                     {static_cast<const float*>(attention_gain.data), static_cast<const float*>(mlp_gain.data)},
                     rotate,
                     window.value_or(kMostKeys)});
}

void FusedLayers::initialize([[maybe_unused]] const Target& target, rowwise::Cursor* cursor) {
  job_.cursor = cursor;
  job_.stream = reinterpret_cast<const float*>(layers_[0].products[1].out.codes);
  if constexpr (kHasSm90) {
    if (target.best_backend() == Backend::kSm90) sm90::prepare(job_, layers_, target.stream());
  }
}

void FusedLayers::run([[maybe_unused]] Stream stream) const {
  if constexpr (kHasSm90) sm90::run(job_, stream);
}

Loop::Loop([[maybe_unused]] const Target& target) {
  if constexpr (kHasCuda) {
    if (!target.on_cpu()) gpu_ = std::make_shared<cuda::Loop>();
  }
}

int* Loop::replies() { return gpu_ ? gpu_->replies() : replies_.data(); }

void Loop::repeat(const std::function<void(Stream)>& step, [[maybe_unused]] bool changed, Stream stream) {
  if (!gpu_) {
    step(stream);
  } else if constexpr (kHasCuda) {
    gpu_->repeat(step, changed, stream);
  }
}

void Loop::expect([[maybe_unused]] int step, [[maybe_unused]] Stream stream) {
  if constexpr (kHasCuda) {
    if (gpu_) gpu_->mark(step % 2, stream);
  }
}

int Loop::reply(int step) {
  if constexpr (kHasCuda) {
    if (gpu_) gpu_->wait(step % 2);
  }
  return replies()[step % 2];
}

}  // namespace latens
