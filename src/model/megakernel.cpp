#include "model/megakernel.h"

#include "ops/gemm/linear.h"

namespace latens::model {

void Megakernel::lay_out(Arena& arena, const Sizes& sizes) {
  job_.layers = arena.take<sm90::Layer>(sizes.layers);
  job_.maps = arena.take<std::byte>(int64_t{sizes.layers + 1} * sm90::kMapBytes);
  const std::size_t before = arena.used();
  const auto row = [&](int64_t count, int element_bytes) {
    return arena.take<std::byte>(count * element_bytes);
  };
  const int64_t parts = int64_t{sm90::kMostHeadSplits} * sizes.query_heads;
  handoffs_.resize(sizes.layers);
  for (Handoffs& own : handoffs_) {
    own = {row(int64_t{sizes.all_heads} * sizes.head_dim, 2),
           row(parts * sizes.head_dim, 2),
           arena.take<float>(parts),
           row(sizes.width, 4),
           row(sizes.mlp_width, 2),
           row(sizes.width, 4)};
  }
  job_.handoffs = handoffs_.front().qkv;
  job_.handoff_bytes = arena.used() - before;
}

void Megakernel::add(const std::array<Linear, 4>& gemms, const Tensor& attention_gain, const Tensor& mlp_gain,
                     const rowwise::Rotate& rotate, std::optional<int> window) {
  const std::size_t index = layers_.size();
  const Handoffs& own = handoffs_.at(index);
  sm90::Layer layer{
      {gemm_of(gemms[0]), gemm_of(gemms[1]), gemm_of(gemms[2]), gemm_of(gemms[3])},
      own.lses,
      {static_cast<const float*>(attention_gain.data), static_cast<const float*>(mlp_gain.data)},
      rotate,
      window.value_or(kMostKeys)};
  auto& [qkv, output, gate_up, down] = layer.gemms;
  if (index > 0) output.residual.codes = handoffs_[index - 1].result;
  if (index + 1 < handoffs_.size()) down.out.codes = own.result;
  qkv.x = output.residual;
  qkv.out.codes = layer.rotate.heads.data = own.qkv;
  output.x.codes = own.attended;
  output.out.codes = own.middle;
  gate_up.x = down.residual = output.out;
  gate_up.out.codes = down.x.codes = own.gated;
  layers_.push_back(layer);
}

void Megakernel::initialize([[maybe_unused]] const Target& target) {
  if constexpr (kHasSm90) {
    if (target.best_backend() == Backend::kSm90) sm90::prepare(job_, layers_, target.stream());
  }
}

void Megakernel::run([[maybe_unused]] Stream stream) const {
  if constexpr (kHasSm90) sm90::run(job_, stream);
}

}  // namespace latens::model
