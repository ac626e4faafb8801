// A Llama-style decoder for one sequence. It owns no device memory: the caller lends weights, caches and a
// workspace.
#pragma once

#include <latens/weights.h>

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "model/megakernel.h"
#include "model/token_loop.h"
#include "ops/decoder/rowwise.h"

namespace latens::model {

// The bias may be left out.
struct Projection {
  Matrix weight;
  Tensor bias{};
};

// Gains are float32.
struct Layer {
  Tensor attention_gain;
  Projection qkv;
  Tensor query_gain{};  // [head_dim], where heads have their own norm
  Tensor key_gain{};
  Projection output;
  Tensor mlp_gain;
  Projection gate_up;
  Projection down;
  KVCache cache;  // with a transform, it has no residuals: the decoder keeps exact tokens instead
  std::optional<int> window{};
};

struct Network {
  Tensor embedding;  // [vocabulary, width], of the type that activations have
  std::vector<Layer> layers;
  Tensor final_gain;
  Matrix head;
  Tensor frequencies;   // float32 [head_dim / 2]: RoPE's radians for each position
  float amplitude = 1;  // of its cosines and sines
  float epsilon = 0;
  int query_heads = 0;
  int mlp_width = 0;
  Method method = Method::kSearch;  // of writing to the caches
};

class Decoder {
 public:
  // One step takes at most `chunk` tokens, and the sequence as many as the caches hold.
  Decoder(Network network, int chunk);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  [[nodiscard]] Device device() const { return checks_.device(); }
  [[nodiscard]] std::size_t workspace_size() { return lay_out(nullptr); }
  [[nodiscard]] std::vector<std::string> kernels() const;
  // The workspace must outlive the decoder.
  void initialize(Workspace workspace, Stream stream);

  // Adds tokens to the sequence. `logits`, if given, is float32 [tokens, vocabulary].
  void feed(std::span<const int> ids, const Tensor& logits, Stream stream);
  // `feed`, for one step of at least two tokens. It leaves each layer's queries, keys and values in `heads`,
  // contiguous [layers, tokens, query heads + 2 * KV heads, head_dim].
  void observe(std::span<const int> ids, const Tensor& heads, Stream stream);
  // Ends the feeding. `next` will then give up to `count` tokens, each of which joins the sequence.
  void start(const rowwise::Sampling& sampling, int count, Stream stream);
  int next(Stream stream);

 private:
  // One for each window and lag that layers have. Lengths are the device's, so a plan serves every step.
  struct Planned {
    Plan plan;
    Workspace workspace{};
  };
  struct Reach {
    std::optional<int> window;
    bool lags;
    auto operator<=>(const Reach&) const = default;
  };
  using Plans = std::map<Reach, Planned>;

  void check_shapes();
  std::size_t lay_out(void* base);
  [[nodiscard]] Tensor packed(void* data, DType dtype, std::initializer_list<int64_t> shape) const;
  [[nodiscard]] Reach reach_of(std::size_t layer) const;
  [[nodiscard]] Batch batch(Reach reach) const;
  [[nodiscard]] Operands attention_of(std::size_t layer, int tokens) const;
  [[nodiscard]] std::array<Linear, 4> gemms_of(const Layer& layer, int tokens) const;
  [[nodiscard]] CacheView exact_of(std::size_t layer) const;
  [[nodiscard]] rowwise::Rotate rotation_of(std::size_t layer, int tokens) const;
  [[nodiscard]] Linear head_of(const Tensor& logits) const;

  [[nodiscard]] TokenLoop& loop();

  void normalize(const Target& target, const Tensor& gain, int first, int tokens) const;
  void upload(const Target& target, std::span<const int> ids) const;
  void attend(const Target& target, const Plans& plans, std::size_t layer, int tokens) const;
  void run_layers(const Target& target, int position, int tokens, const Tensor& heads = {});
  void sample_after(const Target& target, int row);

  Network network_;
  Checks checks_;
  DType dtype_;
  int chunk_;
  int vocabulary_ = 0;
  int width_ = 0;
  int head_dim_ = 0;
  int all_heads_ = 0;
  int pages_ = 0;
  int capacity_ = 0;
  std::vector<TransformedCache> caches_;
  Plans for_one_;
  Plans for_many_;
  Megakernel megakernel_;

  // In the workspace. `residual_` is the residual stream, in float32.
  rowwise::Cursor* cursor_ = nullptr;
  rowwise::Sampling* sampling_ = nullptr;
  rowwise::Turn* turns_ = nullptr;
  int* ids_ = nullptr;
  int* page_table_ = nullptr;
  float* residual_ = nullptr;
  float* logits_ = nullptr;
  std::byte* normalized_ = nullptr;
  std::byte* shared_qkv_ = nullptr;
  std::byte* qkv_ = nullptr;  // the present layer's, which is that unless it is observed
  std::byte* attended_ = nullptr;
  std::byte* gated_ = nullptr;
  std::byte* exact_ = nullptr;
  float* lses_ = nullptr;
  Workspace for_gemms_;

  // Positions in the sequence.
  int fed_ = 0;
  int queued_ = 0;  // the first whose token the device has not been asked for
  int given_ = 0;
  int end_ = 0;
  int last_row_ = 0;  // of `residual_`, after feeding
  std::optional<TokenLoop> loop_;
};

}  // namespace latens::model
