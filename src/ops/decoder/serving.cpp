// rms_norm, rope_append, sample and copy_pages.
#include <latens/serving.h>

#include <cmath>
#include <unordered_set>

#include "ops/cache/cache.h"
#include "ops/cache/transfer.h"
#include "ops/cache/transform.h"
#include "ops/decoder/rowwise.h"
#include "ops/limits.h"

namespace latens {
namespace {

constexpr std::array kIndexTypes{DType::kInt32, DType::kInt64};

Slots indices_of(const Checks& checks, const char* name, const Tensor& tensor, Axis count,
                 DTypes dtypes = kIndexTypes) {
  checks.input(name, tensor, dtypes, {count});
  return {static_cast<const std::byte*>(tensor.data), size_of(tensor.dtype), tensor.dtype};
}

const float* floats_of(const Checks& checks, const char* name, const Tensor& tensor, Axis count) {
  checks.input(name, tensor, kFloat32Only, {count});
  return static_cast<const float*>(tensor.data);
}

void check_eps(const Checks& checks, float eps) {
  checks.require(std::isfinite(eps) && eps >= 0, "eps must be finite and not negative, got ", eps);
}

void check_draws(const Checks& checks, const Target& target, const Draws& draws) {
  if (!target.checks_indices()) return;
  const auto bits = [&](Tensor tensor) {
    tensor.dtype = DType::kInt32;
    return target.on_host(tensor);
  };
  const HostIndices temperatures = bits(draws.temperature);
  const HostIndices top_ps = bits(draws.top_p);
  const HostIndices top_ks = target.on_host(draws.top_k);
  for (int64_t request = 0; request < draws.top_k.shape[0]; ++request) {
    const float temperature = float_of(static_cast<uint32_t>(temperatures.at(request)));
    const float top_p = float_of(static_cast<uint32_t>(top_ps.at(request)));
    checks.require(std::isfinite(temperature) && temperature >= 0, Name("temperature", request),
                   " must be finite and not negative, got ", temperature);
    checks.require(top_p > 0 && top_p <= 1, Name("top_p", request), " must be above 0 and at most 1, got ",
                   top_p);
    checks.require(top_ks.at(request) >= 0, Name("top_k", request), " must not be negative, got ",
                   top_ks.at(request));
  }
}

void check_copies(const Checks& checks, const Target& target, const Tensor& sources, const Tensor& targets,
                  int pages) {
  if (!target.checks_indices()) return;
  const HostIndices from = target.on_host(sources);
  const HostIndices to = target.on_host(targets);
  std::unordered_set<int64_t> written;
  for (int64_t i = 0; i < targets.shape[0]; ++i) {
    if (to.at(i) < 0) continue;
    checks.range({"sources", i}, from.at(i), 0, pages - 1);
    checks.range({"targets", i}, to.at(i), 0, pages - 1);
    checks.require(written.insert(to.at(i)).second, "targets must be distinct, got ", to.at(i), " twice");
  }
  for (int64_t i = 0; i < targets.shape[0]; ++i) {
    checks.require(to.at(i) < 0 || !written.contains(from.at(i)), Name("sources", i),
                   " must not be among the targets, got ", from.at(i));
  }
}

// Of a checked [pages, ...] tensor, or of none.
rowwise::CopyPages::Array array_of(const Tensor& tensor) {
  if (!tensor) return {};
  const auto size = [&](int axis) {
    return axis < tensor.rank - 1 ? static_cast<int>(tensor.shape[axis]) : 1;
  };
  return {{static_cast<std::byte*>(tensor.data), byte_stride(tensor, 0), byte_stride(tensor, 1),
           byte_stride(tensor, 2)},
          size(1),
          size(2),
          static_cast<int>(tensor.shape[tensor.rank - 1]) * size_of(tensor.dtype)};
}

}  // namespace

void rms_norm(const Tensor& x, const Tensor& gain, float eps, const Tensor& residual, const Tensor& out,
              Stream stream) {
  const Checks checks("rms_norm", "x", x.device);
  checks.input("x", x, kFloatTypes, {"T", "D"});
  const int64_t tokens = x.shape[0];
  const int64_t dim = x.shape[1];
  checks.range("T of x", tokens, 0, limits::kCount);
  checks.range("D of x", dim, 1, limits::kDim);
  checks.input("gain", gain, kFloatTypes, {dim});
  check_eps(checks, eps);
  if (residual) checks.output("residual", residual, kFloatTypes, {tokens, dim});
  checks.output("out", out, kFloatTypes, {tokens, dim});
  const Target target(checks, stream);
  if (tokens == 0) return;
  const rowwise::Normalize normalize{rows_of(residual ? residual : x), rows_of(gain),         rows_of(out),
                                     static_cast<int>(tokens),         static_cast<int>(dim), eps};
  residual ? run(target, rowwise::AddAndNormalize{rows_of(x), normalize}) : run(target, normalize);
}

void rope_append(const Cache& cache, const Tensor& q, const Tensor& a, const Tensor& b, const Tensor& slots,
                 const Rope& rope, Method method, Stream stream) {
  const Checks checks = checks_for("rope_append", cache);
  checks.require(!std::holds_alternative<EntryCache>(cache),
                 "cache must be an MLACache or a KVCache, got an EntryCache");
  const Target target(checks, stream);
  const transform::Append appending = checked_append(checks, target, cache, a, b, slots, method);
  const CacheView& view = appending.cache.view;
  const int64_t tokens = appending.transfer.tokens;
  const int dim = view.is_latent() ? view.b.dim : view.a.dim;
  checks.require(dim > 0 && dim % 2 == 0, "the keys that are rotated must have an even size, got ", dim);
  view.is_latent() ? checks.output("rope", b, kFloatTypes, {tokens, dim})
                   : checks.output("k", a, kFloatTypes, {tokens, view.heads, dim});
  checks.output("q", q, kFloatTypes, {tokens, "H", dim});
  checks.range("the number of all heads",
               std::max<int64_t>(tokens, 1) * (q.shape[1] + int64_t{2} * view.heads), 0, limits::kCount);
  const float* frequencies = floats_of(checks, "frequencies", rope.frequencies, "pairs");
  checks.range("pairs of frequencies", rope.frequencies.shape[0], 1, dim / 2);
  checks.require(std::isfinite(rope.amplitude), "amplitude must be finite, got ", rope.amplitude);
  check_eps(checks, rope.eps);
  const rowwise::RopeAppend kernel{
      .transfer = appending.transfer,
      .method = method,
      .appends = !appending.cache.transform,
      .q = rows_of(q),
      .query_heads = static_cast<int>(q.shape[1]),
      .positions = indices_of(checks, "positions", rope.positions, tokens),
      .frequencies = frequencies,
      .pairs = static_cast<int>(rope.frequencies.shape[0]),
      .amplitude = rope.amplitude,
      .interleaved = rope.interleaved,
      .query_gain = rope.q_gain ? floats_of(checks, "q_gain", rope.q_gain, dim) : nullptr,
      .key_gain = rope.k_gain ? floats_of(checks, "k_gain", rope.k_gain, dim) : nullptr,
      .epsilon = rope.eps};
  if (tokens == 0) return;
  run(target, kernel);
  if (!kernel.appends) target.run(appending);
}

void sample(const Tensor& logits, const Draws& draws, const Tensor& out, Stream stream) {
  const Checks checks("sample", "logits", logits.device);
  checks.input("logits", logits, kFloat32Only, {"B", "vocabulary"});
  const int64_t requests = logits.shape[0];
  checks.range("B of logits", requests, 0, limits::kCount);
  checks.range("the vocabulary", logits.shape[1], 1, limits::kVocabulary);
  checks.input("top_k", draws.top_k, kInt32Only, {requests});
  checks.output("out", out, kInt32Only, {requests});
  const rowwise::SampleRows kernel{
      .logits = rows_of(logits),
      .requests = static_cast<int>(requests),
      .vocabulary = static_cast<int>(logits.shape[1]),
      .seeds = indices_of(checks, "seeds", draws.seeds, requests, std::array{DType::kInt64}),
      .positions = indices_of(checks, "positions", draws.positions, requests),
      .temperature = floats_of(checks, "temperature", draws.temperature, requests),
      .top_k = static_cast<const int*>(draws.top_k.data),
      .top_p = floats_of(checks, "top_p", draws.top_p, requests),
      .out = static_cast<int*>(out.data)};
  const Target target(checks, stream);
  check_draws(checks, target, draws);
  if (requests > 0) run(target, kernel);
}

void copy_pages(const Cache& cache, const Tensor& sources, const Tensor& targets, Stream stream) {
  const Checks checks = checks_for("copy_pages", cache);
  const CacheView view = transformed_view_of(checks, cache, view_of(checks, cache)).view;
  rowwise::CopyPages kernel{};
  kernel.sources = indices_of(checks, "sources", sources, "n");
  kernel.targets = indices_of(checks, "targets", targets, sources.shape[0]);
  checks.range("n of sources", sources.shape[0], 0, limits::kCount / view.page_size);
  kernel.count = static_cast<int>(sources.shape[0]);
  kernel.num_pages = view.num_pages;
  std::array<Tensor, rowwise::CopyPages::kArrays> tensors;
  if (const auto* mla = std::get_if<MLACache>(&cache)) {
    tensors = {mla->data, mla->residuals};
  } else if (const auto* entries = std::get_if<EntryCache>(&cache)) {
    tensors = {entries->data};
  } else {
    const auto& heads = std::get<KVCache>(cache);
    Tensor k_scales = heads.k_block_scales;
    if (k_scales.rank == 3) k_scales.shape[k_scales.rank++] = 1;
    tensors = {heads.k, heads.v, k_scales, heads.v_block_scales, heads.residuals};
  }
  std::ranges::transform(tensors, kernel.arrays, array_of);
  const Target target(checks, stream);
  check_copies(checks, target, sources, targets, view.num_pages);
  if (kernel.count > 0) run(target, kernel);
}

}  // namespace latens
