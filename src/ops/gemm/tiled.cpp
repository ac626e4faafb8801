#include "ops/gemm/tiled.h"

#include <algorithm>

#include "core/arena.h"
#include "cuda/portable/gemm/gemm.h"
#include "ops/dispatch/backends.h"

namespace latens {
namespace {

constexpr int kMaxSplits = 16;
constexpr int64_t kMaxPartials = 8 << 20;  // floats, which should stay in L2

// The workspace of a tiled GEMM, whatever its kernel.
struct Layout {
  TiledGemm job;
  ByteRows codes;  // w's own if they are aligned, or else room for a copy
  ByteRows scales;
  int64_t partials;
  std::size_t bytes;

  Layout(const Gemm& gemm, void* workspace) : job{gemm} {
    const MatrixView& w = gemm.w;
    Arena arena(workspace);
    const auto aligned = [&](const ByteRows& rows, int alignment) {
      if (rows.is_aligned(alignment) && rows.stride >= rows.bytes) return rows;
      const auto stride = round_up<int64_t>(rows.bytes, kChunkBytes);
      return ByteRows{arena.take<std::byte>(w.rows * stride), stride, rows.bytes};
    };
    codes = aligned(codes_of(w), kChunkBytes);
    scales = aligned(scales_of(w), step_scales(w.encoding));
    job.gemm.w.codes = codes.data;
    job.gemm.w.stride = codes.stride;
    job.gemm.w.block_scales = reinterpret_cast<uint8_t*>(scales.data);
    job.gemm.w.scale_stride = scales.stride;
    job.steps = ceil_div(w.columns, step_values(w.encoding));
    job.image = arena.take<uint32_t>(round_up<int64_t>(gemm.x.rows, kMaxTileTokens) * passes_of(gemm) *
                                     round_up(job.steps, 2) * (step_values(w.encoding) / 2));
    partials = std::min<int64_t>(std::min(split_size(), kMaxPartials) * std::min(kMaxSplits, job.all_steps()),
                                 kMaxPartials);
    job.partials = arena.take<float>(partials);
    bytes = arena.used();
  }

  [[nodiscard]] int64_t split_size() const { return int64_t{job.gemm.x.rows} * job.groups() * 4; }

  // The count that ends soonest, where blocks run in waves and time is counted in steps.
  [[nodiscard]] int best_splits(int resident_blocks) const {
    constexpr int kBlockCost = 3;  // to fill the ring and write the sums
    constexpr int kSumCost = 3;
    const auto cost = [&](int splits) {
      const auto waves =
          ceil_div<int64_t>(int64_t{job.token_tiles} * job.feature_tiles * splits, resident_blocks);
      return waves * (ceil_div(job.all_steps(), splits) + kBlockCost) + (splits > 1 ? kSumCost : 0);
    };
    int best = 1;
    for (int splits = 2; splits <= kMaxSplits && splits * split_size() <= partials; ++splits) {
      if (cost(splits) < cost(best)) best = splits;
    }
    return best;
  }
};

}  // namespace

std::size_t tiled_workspace_size(const Gemm& gemm) { return Layout(gemm, nullptr).bytes; }

void multiply_tiled([[maybe_unused]] const TiledKernel& kernel, [[maybe_unused]] const Gemm& gemm,
                    [[maybe_unused]] void* workspace, [[maybe_unused]] Stream stream) {
  if constexpr (kHasCuda) {
    Layout layout(gemm, workspace);
    TiledGemm& job = layout.job;
    job.factor = kernel.factor;
    job.tile_tokens = kernel.tokens;
    job.tile_features = kernel.features;
    job.token_tiles = ceil_div(gemm.x.rows, kernel.tokens);
    job.feature_tiles = gemm.tiles(kernel.features / 2);
    if (kernel.pairs_steps) job.steps = round_up(job.steps, 2);
    job.splits = kernel.own_splits > 0 ? kernel.own_splits : layout.best_splits(kernel.resident_blocks);
    const int resident = std::min(job.token_tiles * job.feature_tiles * job.splits, kernel.resident_blocks);
    job.early_steps = kEarlyBytes / (resident * kernel.features * kStepBytes);

    const MatrixView& w = gemm.w;
    if (layout.codes.data != w.codes) portable::copy_rows(codes_of(w), layout.codes, w.rows, stream);
    if (layout.scales.data != scales_of(w).data)
      portable::copy_rows(scales_of(w), layout.scales, w.rows, stream);
    portable::stage_tokens(job, stream);
    kernel.run(job, stream);
    if (job.splits > 1 && kernel.own_splits == 0) portable::sum_splits(job, stream);
  }
}

}  // namespace latens
