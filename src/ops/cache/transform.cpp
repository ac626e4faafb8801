#include "ops/cache/transform.h"

#include <cmath>

#include "formats/mla_record.h"

namespace latens {
namespace {

// A key wins a softmax when the query lies some 2.6 deviations along it. Fitted keys' channels are about 4.
constexpr float kTilt = 2.6F / 4;

const float* array_of(const Checks& checks, const char* name, const Tensor& tensor, const CacheView& view) {
  checks.input(name, tensor, kFloat32Only, {view.heads, view.key_dim()});
  checks.require(byte_stride(tensor, 0) == view.key_dim() * int64_t{sizeof(float)}, name,
                 " must be contiguous, got a stride of ", tensor.strides[0]);
  checks.require(reinterpret_cast<uintptr_t>(tensor.data) % alignof(Run) == 0, name, " must be aligned to ",
                 alignof(Run), " bytes, got address ", tensor.data);
  return static_cast<const float*>(tensor.data);
}

// An MLA page's is a record. A per-head page's has all heads' K codes, V codes, K scales and then V scales.
Residuals residuals_of(const Checks& checks, const Tensor& bytes, CacheView view) {
  const auto scale_bytes = [](const Plane& plane) { return plane.block > 0 ? plane.dim / plane.block : 0; };
  const int head_bytes = code_bytes(view.a) + code_bytes(view.b) + scale_bytes(view.a) + scale_bytes(view.b);
  const int64_t page_bytes = view.is_latent() ? mla_record(view.format(), view.a.dim, view.b.dim).size
                                              : int64_t{view.heads} * head_bytes;
  checks.input("residuals", bytes, std::array{DType::kUInt8}, {view.num_pages, page_bytes});
  Paged rest{static_cast<std::byte*>(bytes.data), byte_stride(bytes, 0)};
  if (view.is_latent()) {
    set_mla_planes(view, view.format(), view.a.dim, view.b.dim, rest, view.a.global);
    return {view.a, view.b};
  }
  const auto take = [&](int each) {
    const Paged part{rest.data, rest.page_stride, 0, each};
    rest.data += int64_t{view.heads} * each;
    return part;
  };
  for (Plane* plane : {&view.a, &view.b}) plane->codes = take(code_bytes(*plane));
  for (Plane* plane : {&view.a, &view.b}) plane->scales = take(scale_bytes(*plane));
  view.b.order = ScaleOrder::kPlain;
  return {view.a, view.b};
}

}  // namespace

TransformedCache transformed_view_of(const Checks& checks, const Cache& cache, const CacheView& view) {
  TransformedCache result{view, {}, {}};
  if (std::holds_alternative<EntryCache>(cache)) return result;
  const auto fields = [](const auto& kind) { return std::pair{&kind.transform, &kind.residuals}; };
  const auto* mla = std::get_if<MLACache>(&cache);
  const auto [given, residuals] = mla != nullptr ? fields(*mla) : fields(std::get<KVCache>(cache));
  if (!given->scales) {
    checks.require(!given->mean && !given->query && !*residuals,
                   "transform.mean, transform.query and residuals need transform.scales, got none");
    return result;
  }
  checks.require(traits_of(view.format()).has_global_scale, "transform needs format fp8 or nvfp4, got ",
                 view.format());
  checks.require(view.a.dim % kRun == 0 && view.b.dim % kRun == 0,
                 "transform needs dimensions in multiples of ", kRun, ", got ", view.a.dim, " and ",
                 view.b.dim);
  result.transform = {array_of(checks, "transform.scales", given->scales, view),
                      given->mean ? array_of(checks, "transform.mean", given->mean, view) : nullptr,
                      given->query ? array_of(checks, "transform.query", given->query, view) : nullptr,
                      view.key_dim(), kTilt / std::sqrt(static_cast<float>(view.key_dim()))};
  if (*residuals) result.residuals = residuals_of(checks, *residuals, view);
  return result;
}

}  // namespace latens
