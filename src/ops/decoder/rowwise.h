// The decoder's private operations. Their caller has checked the arguments.
#pragma once

#include <latens/weights.h>

#include <functional>
#include <memory>
#include <vector>

#include "core/arena.h"
#include "cuda/sm90/decoder/megakernel.h"
#include "ops/dispatch/target.h"
#include "problems/decoder/rowwise.h"

namespace latens {

namespace cuda {
class Loop;
}

void run(const Target& target, const rowwise::Kernel& kernel);

// All the layers for one token as one kernel, where the device has one that takes them.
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

// A step that runs again and again, and hands the host an int each time. On a GPU it is one graph launch.
class Loop {
 public:
  explicit Loop(const Target& target);

  // Even and odd steps have a reply each, so the device can be one step ahead of the host.
  [[nodiscard]] int* replies();
  [[nodiscard]] int lead() const { return gpu_ ? 1 : 0; }

  // `step` must queue the same work as last time unless it has `changed`, on the stream that it is given.
  void repeat(const std::function<void(Stream)>& step, bool changed, Stream stream);
  // Says that the work which writes `step`'s reply is queued.
  void expect(int step, Stream stream);
  [[nodiscard]] int reply(int step);

 private:
  std::shared_ptr<cuda::Loop> gpu_;  // unlike a unique_ptr, it needs no destructor in a build without CUDA
  std::array<int, 2> replies_{};
};

}  // namespace latens
