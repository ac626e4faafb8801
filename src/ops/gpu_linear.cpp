#include "ops/gpu_linear.h"

#include <algorithm>

#include "core/arena.h"
#include "cuda/portable/weights.h"
#include "cuda/sm90/linear.h"
#include "ops/target.h"
#include "core/knob.h"

namespace latens {
namespace {

constexpr int kMaxSplits = 16;
constexpr int64_t kMaxPartials = 8 << 20;  // floats, which should stay in L2

bool is_skinny(const Product& product) {
  const MatrixView& w = product.w;
  return product.x.rows <= knob("SKINNY", portable::kSkinnyTokens) && !is_quantized(product.x.encoding) &&
         passes_of(product) == 1 && w.row_bytes() % kChunkBytes == 0 &&
         codes_of(product.x).is_aligned(kChunkBytes) && codes_of(w).is_aligned(kChunkBytes) &&
         scales_of(w).is_aligned(step_scales(w.encoding) / 4);
}

// The workspace of a tiled product, whatever its kernel.
struct Layout {
  TiledProduct job;
  ByteRows codes;  // w's own if they are aligned, or else room for a copy
  ByteRows scales;
  std::size_t bytes;

  Layout(const Product& product, void* workspace) : job{product} {
    const MatrixView& w = product.w;
    Arena arena(workspace);
    const auto aligned = [&](const ByteRows& rows) {
      if (rows.is_aligned(kChunkBytes)) return rows;
      const auto stride = round_up<int64_t>(rows.bytes, kChunkBytes);
      return ByteRows{arena.take<std::byte>(w.rows * stride), stride, rows.bytes};
    };
    codes = aligned(codes_of(w));
    scales = aligned(scales_of(w));
    job.product.w.codes = codes.data;
    job.product.w.stride = codes.stride;
    job.product.w.block_scales = reinterpret_cast<uint8_t*>(scales.data);
    job.product.w.scale_stride = scales.stride;
    const int steps = passes_of(product) * round_up(ceil_div(w.columns, step_values(w.encoding)), 2);
    job.image = arena.take<uint32_t>(round_up<int64_t>(product.x.rows, kMaxTileTokens) * steps *
                                     (step_values(w.encoding) / 2));
    const int64_t split_size = std::clamp<int64_t>(int64_t{product.x.rows} * job.groups() * 4, 1, kMaxPartials);
    const int64_t partials = std::min(split_size * std::min(kMaxSplits, steps), kMaxPartials);
    job.partials = arena.take<float>(partials);
    job.most_splits = static_cast<int>(partials / split_size);
    bytes = arena.used();
  }
};

}  // namespace

std::size_t gpu_workspace_size(const Product& product) {
  return is_skinny(product) ? 0 : Layout(product, nullptr).bytes;
}

void run_on_gpu([[maybe_unused]] const Product& product, [[maybe_unused]] Backend backend,
                [[maybe_unused]] void* workspace, [[maybe_unused]] Stream stream) {
  if constexpr (kHasCuda) {
    if constexpr (kHasSm90) {
      if (backend == Backend::kSm90 && sm90::multiply_vector(product, stream)) return;
    }
    if (is_skinny(product)) return portable::multiply_skinny(product, stream);
    Layout layout(product, workspace);
    TiledKernel multiply = nullptr;
    if constexpr (kHasSm90) {
      if (backend == Backend::kSm90 && sm90::suits_fp8_cores(product))
        return sm90::multiply_fp8(product, stream);
      if (backend == Backend::kSm90) multiply = sm90::plan_tiles(layout.job);
    }
    if (multiply == nullptr) multiply = portable::plan_tiles(layout.job);

    const MatrixView& w = product.w;
    if (layout.codes.data != w.codes) portable::copy_rows(codes_of(w), layout.codes, w.rows, stream);
    if (layout.scales.data != scales_of(w).data)
      portable::copy_rows(scales_of(w), layout.scales, w.rows, stream);
    if (layout.job.image != nullptr) portable::stage_tokens(layout.job, stream);
    multiply(layout.job, stream);
  }
}

}  // namespace latens
