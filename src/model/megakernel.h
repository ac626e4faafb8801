// All the layers for one token as one kernel, where the device has one that takes them.
#pragma once

#include <latens/weights.h>

#include <vector>

#include "core/arena.h"
#include "cuda/sm90/decoder/megakernel.h"
#include "ops/dispatch/target.h"

namespace latens::model {

class Megakernel {
 public:
  // Past this, the public attention's speed makes up for the launches around it.
  static constexpr int kMostKeys = 8192;

  struct Sizes {
    int layers;
    int width;
    int mlp_width;
    int query_heads;
    int all_heads;
    int head_dim;
  };

  void lay_out(Arena& arena, const Sizes& sizes);
  // The GEMMs are in the order in which they run. The second and the last add to the residual stream.
  void add(const std::array<Linear, 4>& gemms, const Tensor& attention_gain, const Tensor& mlp_gain,
           const rowwise::Rotate& rotate, std::optional<int> window);
  // Follows the last `add`.
  void initialize(const Target& target);

  [[nodiscard]] bool takes(int position) const { return job_.count > 0 && position < kMostKeys; }
  // It must follow rowwise::Embed.
  void run(Stream stream) const;

 private:
  // Where a layer's activations go, in place of the buffers that all layers share.
  struct Handoffs {
    std::byte* qkv;
    std::byte* attended;
    float* lses;
    std::byte* middle;  // the residual stream, after attention
    std::byte* gated;
    std::byte* result;
  };

  std::vector<Handoffs> handoffs_;
  std::vector<sm90::Layer> layers_;
  sm90::MegakernelJob job_;
};

}  // namespace latens::model
