#include "model/decoder.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "core/arena.h"
#include "ops/attention/arguments.h"
#include "ops/cache/cache.h"
#include "ops/cache/transform.h"
#include "ops/limits.h"

namespace latens::model {
namespace {

const float* floats_of(const Tensor& tensor) { return static_cast<const float*>(tensor.data); }

}  // namespace

Decoder::Decoder(Network network, int chunk)
    : network_(std::move(network)),
      checks_("decoder", "the embedding", network_.embedding.device),
      dtype_(network_.embedding.dtype),
      chunk_(chunk) {
  check_shapes();
  // Plans and GEMMs are sized before there is a workspace. They read no tensor, but check its address.
  constexpr std::uintptr_t kNowhere = std::uintptr_t{1} << 62;
  void* logits = reinterpret_cast<void*>(kNowhere + lay_out(reinterpret_cast<void*>(kNowhere)));
  for_gemms_.bytes = linear_workspace_size(head_of(packed(logits, DType::kFloat32, {chunk_, vocabulary_})));
  for (std::size_t index = 0; index < caches_.size(); ++index) {
    for (const Linear& gemm : gemms_of(network_.layers[index], chunk_)) {
      for_gemms_.bytes = std::max(for_gemms_.bytes, linear_workspace_size(gemm));
    }
    const Reach reach = reach_of(index);
    if (for_one_.contains(reach)) continue;
    const PlanOptions options{.window = reach.window};
    for_one_.emplace(reach, Plan(attention_of(index, 1), batch(reach), options));
    for_many_.emplace(reach, Plan(attention_of(index, chunk_), batch(reach), options));
  }
}

// `linear` and the plans check the rest.
void Decoder::check_shapes() {
  checks_.input("embedding", network_.embedding, kFloatTypes, {"vocabulary", "width"});
  checks_.range("the vocabulary", network_.embedding.shape[0], 1, limits::kVocabulary);
  checks_.range("the width", network_.embedding.shape[1], 1, limits::kDim);
  checks_.range("chunk", chunk_, 1, 1 << 12);
  checks_.range("query_heads", network_.query_heads, 1, limits::kKvHeads);
  checks_.range("mlp_width", network_.mlp_width, 1, limits::kCount);
  checks_.option("method", network_.method);
  checks_.require(!network_.layers.empty(), "there must be a layer, got none");
  vocabulary_ = static_cast<int>(network_.embedding.shape[0]);
  width_ = static_cast<int>(network_.embedding.shape[1]);
  for (const Layer& layer : network_.layers) {
    const TransformedCache& cache =
        caches_.emplace_back(transformed_view_of(checks_, layer.cache, view_of(checks_, layer.cache)));
    checks_.require(!cache.residuals, "a cache must have no residuals, got some");
    checks_.require(!cache.transform || layer.window.value_or(kMaxPositions) > rowwise::kRecent,
                    "a layer with a transform must have a window above ", rowwise::kRecent);
  }
  const CacheView& first = caches_.front().view;
  head_dim_ = first.a.dim;
  all_heads_ = network_.query_heads + 2 * first.heads;
  pages_ = first.num_pages;
  checks_.range("the caches' slots", int64_t{pages_} * first.page_size, 1, limits::kCount);
  capacity_ = pages_ * first.page_size;
  checks_.require(head_dim_ % 2 == 0, "head_dim must be even, got ", head_dim_);
  for (const TransformedCache& transformed : caches_) {
    const CacheView& cache = transformed.view;
    checks_.require(cache.a.dim == head_dim_ && cache.b.dim == head_dim_ && cache.heads == first.heads &&
                        cache.num_pages == pages_ && cache.page_size == first.page_size,
                    "all keys and values must have the shape of the first layer's keys");
  }
  checks_.input("frequencies", network_.frequencies, kFloat32Only, {head_dim_ / 2});
  checks_.input("final_gain", network_.final_gain, kFloat32Only, {width_});
  for (const Layer& layer : network_.layers) {
    checks_.input("attention_gain", layer.attention_gain, kFloat32Only, {width_});
    checks_.input("mlp_gain", layer.mlp_gain, kFloat32Only, {width_});
    if (layer.query_gain) checks_.input("query_gain", layer.query_gain, kFloat32Only, {head_dim_});
    if (layer.key_gain) checks_.input("key_gain", layer.key_gain, kFloat32Only, {head_dim_});
  }
}

std::size_t Decoder::lay_out(void* base) {
  Arena arena(base);
  const auto rows = [&](int64_t width) { return arena.take<std::byte>(chunk_ * width * size_of(dtype_)); };
  cursor_ = arena.take<rowwise::Cursor>(1);
  sampling_ = arena.take<rowwise::Sampling>(1);
  turns_ = arena.take<rowwise::Turn>(int64_t{chunk_} * head_dim_ / 2);
  ids_ = arena.take<int>(capacity_ + 1);
  page_table_ = arena.take<int>(pages_);
  residual_ = arena.take<float>(int64_t{chunk_} * width_);
  logits_ = arena.take<float>(vocabulary_);
  normalized_ = rows(width_);
  qkv_ = shared_qkv_ = rows(int64_t{all_heads_} * head_dim_);
  attended_ = rows(int64_t{network_.query_heads} * head_dim_);
  gated_ = rows(network_.mlp_width);
  if (std::ranges::any_of(caches_, [](const TransformedCache& cache) { return bool{cache.transform}; })) {
    exact_ = arena.take<std::byte>(std::ssize(caches_) * exact_of(0).a.codes.page_stride);
    lses_ = arena.take<float>(int64_t{chunk_} * network_.query_heads);
  }
  megakernel_.lay_out(arena, {static_cast<int>(caches_.size()), width_, network_.mlp_width,
                              network_.query_heads, all_heads_, head_dim_});
  for_gemms_.data = arena.take<std::byte>(static_cast<int64_t>(for_gemms_.bytes));
  for (Plans* plans : {&for_one_, &for_many_}) {
    for (auto& [reach, planned] : *plans) {
      const std::size_t bytes = planned.plan.workspace_size();
      planned.workspace = {arena.take<std::byte>(static_cast<int64_t>(bytes)), bytes};
    }
  }
  return arena.used();
}

std::vector<std::string> Decoder::kernels() const {
  if (megakernel_.takes(0)) return {"sm90_megakernel"};
  return for_one_.begin()->second.plan.kernels();
}

void Decoder::initialize(Workspace workspace, Stream stream) {
  checks_.require(!loop_, "initialize must come once");
  check_workspace(checks_, workspace, workspace_size());
  lay_out(workspace.data);
  const Target target(checks_, stream);
  std::vector<int> pages(pages_);
  std::iota(pages.begin(), pages.end(), 0);
  target.upload(pages, page_table_);
  target.upload(std::array<int, sizeof(rowwise::Cursor) / sizeof(int)>{}, &cursor_->done);
  for (Plans* plans : {&for_one_, &for_many_}) {
    for (auto& [reach, planned] : *plans) planned.plan.initialize(planned.workspace, batch(reach), stream);
  }
  for (std::size_t index = 0; index < caches_.size(); ++index) {
    const Layer& layer = network_.layers[index];
    megakernel_.add(gemms_of(layer, 1), layer.attention_gain, layer.mlp_gain, rotation_of(index, 1),
                    layer.window);
  }
  megakernel_.initialize(target);
  loop_.emplace(target);
}

Tensor Decoder::packed(void* data, DType dtype, std::initializer_list<int64_t> shape) const {
  return {data, dtype, device(), shape};
}

Decoder::Reach Decoder::reach_of(std::size_t layer) const {
  Reach reach{network_.layers[layer].window, bool{caches_[layer].transform}};
  if (reach.lags && reach.window) *reach.window -= rowwise::kRecent;
  return reach;
}

Batch Decoder::batch(Reach reach) const {
  return {packed(page_table_, DType::kInt32, {1, pages_}),
          packed(reach.lags ? &cursor_->lagged_length : &cursor_->length, DType::kInt32, {1}),
          packed(cursor_->query_starts, DType::kInt32, {2})};
}

// Queries come to attention already transformed, so it is given a plain cache.
Operands Decoder::attention_of(std::size_t layer, int tokens) const {
  const int64_t heads = network_.query_heads;
  KVCache plain = network_.layers[layer].cache;
  plain.transform = {};
  return {.q = {qkv_, dtype_, device(), {tokens, heads, head_dim_}, {all_heads_ * head_dim_, head_dim_, 1}},
          .cache = plain,
          .scale = 1 / std::sqrt(static_cast<float>(head_dim_)),
          .out = packed(attended_, dtype_, {tokens, heads, head_dim_}),
          .lse = caches_[layer].transform ? packed(lses_, DType::kFloat32, {tokens, heads}) : Tensor{}};
}

// In the order in which they run.
std::array<Linear, 4> Decoder::gemms_of(const Layer& layer, int tokens) const {
  const Tensor residual = packed(residual_, DType::kFloat32, {tokens, width_});
  const Tensor normalized = packed(normalized_, dtype_, {tokens, width_});
  const Tensor qkv = packed(qkv_, dtype_, {tokens, all_heads_ * head_dim_});
  const Tensor attended = packed(attended_, dtype_, {tokens, network_.query_heads * head_dim_});
  const Tensor gated = packed(gated_, dtype_, {tokens, network_.mlp_width});
  return {Linear{normalized, layer.qkv.weight, qkv, layer.qkv.bias},
          Linear{attended, layer.output.weight, residual, layer.output.bias, Activation::kNone, residual},
          Linear{normalized, layer.gate_up.weight, gated, layer.gate_up.bias, Activation::kSwiGLU},
          Linear{gated, layer.down.weight, residual, layer.down.bias, Activation::kNone, residual}};
}

// A slot has the keys' heads and then the values', as a row of `qkv_` does.
CacheView Decoder::exact_of(std::size_t layer) const {
  const int heads = caches_[layer].view.heads;
  const int64_t head_bytes = int64_t{head_dim_} * size_of(dtype_);
  const int64_t slot_bytes = 2 * head_bytes * heads;
  Plane keys{.format = format_of(dtype_), .dim = head_dim_, .codes = {}, .scales = {}, .global = {}};
  keys.codes = {exact_, rowwise::kLag * slot_bytes, slot_bytes, head_bytes};
  Plane values = keys;
  if (exact_ != nullptr) {
    keys.codes.data += layer * keys.codes.page_stride;
    values.codes.data = keys.codes.at(0, 0, heads);
  }
  return {ValueChannels::kSeparate, 1, rowwise::kLag, heads, keys, values};
}

rowwise::Rotate Decoder::rotation_of(std::size_t layer, int tokens) const {
  return {cursor_,
          rows_of(packed(qkv_, dtype_, {tokens, all_heads_, head_dim_})),
          tokens,
          network_.query_heads,
          floats_of(network_.layers[layer].query_gain),
          floats_of(network_.layers[layer].key_gain),
          network_.epsilon,
          turns_,
          caches_[layer].view,
          network_.method,
          caches_[layer].transform,
          caches_[layer].transform ? exact_of(layer) : CacheView{}};
}

Linear Decoder::head_of(const Tensor& logits) const {
  return {packed(normalized_, dtype_, {logits.shape[0], width_}), network_.head, logits};
}

// From the residual's rows that begin at `first`, to the first rows of `normalized_`.
void Decoder::normalize(const Target& target, const Tensor& gain, int first, int tokens) const {
  const Rows in = rows_of(packed(residual_ + int64_t{first} * width_, DType::kFloat32, {tokens, width_}));
  const Rows out = rows_of(packed(normalized_, dtype_, {tokens, width_}));
  run(target, rowwise::Normalize{in, rows_of(gain), out, tokens, width_, network_.epsilon,
                                 /*gain_is_constant=*/true});
}

void Decoder::attend(const Target& target, const Plans& plans, std::size_t layer, int tokens) const {
  const rowwise::Rotate step = rotation_of(layer, tokens);
  const Operands operands = attention_of(layer, tokens);
  run(target, step);
  plans.at(reach_of(layer)).plan.run(operands, target.stream());
  if (!step.transform) return;
  run(target, rowwise::AttendExact{step, rows_of(operands.out), lses_, operands.scale.value_or(1),
                                   network_.layers[layer].window.value_or(kMaxPositions)});
  if (tokens > 1) run(target, rowwise::KeepExact{step});
}

void Decoder::run_layers(const Target& target, int position, int tokens, const Tensor& heads) {
  Stream stream = target.stream();
  run(target, rowwise::Embed{cursor_, ids_, tokens, rows_of(network_.embedding), vocabulary_,
                             rows_of(packed(residual_, DType::kFloat32, {tokens, width_})), width_,
                             floats_of(network_.frequencies), head_dim_ / 2, network_.amplitude, turns_});
  if (tokens == 1 && megakernel_.takes(position)) return megakernel_.run(stream);
  Plans& plans = tokens == 1 ? for_one_ : for_many_;
  for (auto& [reach, planned] : plans) planned.plan.update(batch(reach), stream);
  for (std::size_t index = 0; index < caches_.size(); ++index) {
    qkv_ = heads ? rows_of(heads).at(static_cast<int64_t>(index), 0) : shared_qkv_;
    const Layer& layer = network_.layers[index];
    const auto [qkv, output, gate_up, down] = gemms_of(layer, tokens);
    normalize(target, layer.attention_gain, 0, tokens);
    linear(qkv, for_gemms_, stream);
    attend(target, plans, index, tokens);
    linear(output, for_gemms_, stream);
    normalize(target, layer.mlp_gain, 0, tokens);
    linear(gate_up, for_gemms_, stream);
    linear(down, for_gemms_, stream);
  }
}

void Decoder::sample_after(const Target& target, int row) {
  normalize(target, network_.final_gain, row, 1);
  linear(head_of(packed(logits_, DType::kFloat32, {1, vocabulary_})), for_gemms_, target.stream());
  run(target, rowwise::Sample{cursor_, ids_, logits_, vocabulary_, sampling_, loop().replies()});
}

TokenLoop& Decoder::loop() {
  if (!loop_)
    checks_.fail(Error::Kind::kValue, "there must be a workspace, but initialize has not been called");
  return *loop_;
}

void Decoder::upload(const Target& target, std::span<const int> ids) const {
  checks_.require(loop_ && end_ == 0, "feed must come after initialize and before start");
  checks_.range("the number of tokens", std::ssize(ids), 0, capacity_ - fed_);
  for (const int& id : ids) checks_.range({"ids", &id - ids.data()}, id, 0, vocabulary_ - 1);
  target.upload(ids, ids_ + fed_);
}

void Decoder::observe(std::span<const int> ids, const Tensor& heads, Stream stream) {
  checks_.range("the number of tokens", std::ssize(ids), 2, chunk_);
  const int tokens = static_cast<int>(ids.size());
  checks_.output("heads", heads, std::array{dtype_}, {caches_.size(), tokens, all_heads_, head_dim_});
  checks_.require(byte_stride(heads, 1) == int64_t{all_heads_} * head_dim_ * size_of(dtype_),
                  "heads must be contiguous");
  const Target target(checks_, stream);
  upload(target, ids);
  target.upload(std::array{fed_}, &cursor_->done);
  run_layers(target, fed_, tokens, heads);
  fed_ += tokens;
  last_row_ = tokens - 1;
}

void Decoder::feed(std::span<const int> ids, const Tensor& logits, Stream stream) {
  if (logits) checks_.output("logits", logits, kFloat32Only, {ids.size(), vocabulary_});
  const Target target(checks_, stream);
  upload(target, ids);
  const int count = static_cast<int>(ids.size());
  for (int first = 0; first < count; first += chunk_) {
    const int tokens = std::min(chunk_, count - first);
    target.upload(std::array{fed_}, &cursor_->done);
    run_layers(target, fed_, tokens);
    fed_ += tokens;
    last_row_ = tokens - 1;
    if (!logits) continue;
    Tensor part = logits;
    part.data = rows_of(logits).at(first, 0);
    part.shape[0] = tokens;
    normalize(target, network_.final_gain, 0, tokens);
    linear(head_of(part), for_gemms_, stream);
  }
}

void Decoder::start(const rowwise::Sampling& sampling, int count, Stream stream) {
  checks_.require(fed_ > 0 && end_ == 0, "start must come once, after feed");
  checks_.range("count", count, 1, capacity_ + 1 - fed_);  // the last token is never fed
  const Target target(checks_, stream);
  target.upload(std::bit_cast<std::array<int, sizeof(sampling) / sizeof(int)>>(sampling),
                reinterpret_cast<int*>(sampling_));
  sample_after(target, last_row_);
  loop().expect(fed_, stream);
  given_ = fed_;
  queued_ = fed_ + 1;
  end_ = fed_ + count;
}

int Decoder::next(Stream stream) {
  checks_.require(given_ < end_, "next must follow start, at most count times");
  const Target target(checks_, stream);
  const auto step = [&](Stream on) {
    const Target recorded(checks_, on);
    run_layers(recorded, queued_ - 1, 1);
    sample_after(recorded, 0);
  };
  // A GPU works on the token after this one while the host deals with this one.
  for (; queued_ < end_ && queued_ <= given_ + loop().lead(); ++queued_) {
    loop().repeat(step, megakernel_.takes(queued_ - 1) != megakernel_.takes(queued_ - 2), stream);
    loop().expect(queued_, stream);
  }
  const int token = loop().reply(given_++);
  checks_.require(token != rowwise::kNoToken, "the logits must be finite, got NaN or infinity at position ",
                  given_ - 1, dtype_ == DType::kFloat16 ? "; bf16 has a wider range than fp16" : "");
  return token;
}

}  // namespace latens::model
