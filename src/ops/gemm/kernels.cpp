#include "ops/gemm/kernels.h"

#include "cpu/weights.h"
#include "cuda/portable/gemm/gemm.h"
#include "cuda/sm100/gemm/gemm.h"
#include "cuda/sm90/gemm/gemm.h"
#include "ops/dispatch/backends.h"
#include "ops/gemm/tiled.h"

namespace latens {
namespace {

bool is_skinny(const Gemm& gemm) {
  const MatrixView& w = gemm.w;
  return gemm.x.rows <= portable::kSkinnyTokens && !is_quantized(gemm.x.encoding) && passes_of(gemm) == 1 &&
         w.row_bytes() % kChunkBytes == 0 && codes_of(gemm.x).is_aligned(kChunkBytes) &&
         codes_of(w).is_aligned(kChunkBytes) && scales_of(w).is_aligned(step_scales(w.encoding) / 4);
}

// Whether Hopper's tiled kernel, which starts later, overtakes the skinny one.
bool favours_tiles(const Gemm& gemm) {
  const MatrixView& w = gemm.w;
  return is_quantized(w.encoding) && gemm.x.rows > 2 && w.rows * w.row_bytes() >= 16 << 20;
}

bool always(const Gemm& /*gemm*/, int /*sms*/) { return true; }

template <void (*kMultiply)(const Gemm&, Stream)>
void direct(const Gemm& gemm, void* /*workspace*/, Stream stream) {
  kMultiply(gemm, stream);
}

template <TiledKernel (*kKernelFor)(const Gemm&)>
void tiled(const Gemm& gemm, void* workspace, Stream stream) {
  multiply_tiled(kKernelFor(gemm), gemm, workspace, stream);
}

// A template, so that a build without a backend does not refer to its kernels.
template <Backend kBackend>
std::span<const GemmKernel> gpu_table() {
  constexpr GemmKernel kSkinny{"portable_skinny", portable::kSkinnyTokens,
                               [](const Gemm& gemm, int) {
                                 return is_skinny(gemm) &&
                                        (kBackend != Backend::kSm90 || !favours_tiles(gemm));
                               },
                               direct<portable::multiply_skinny>};
  if constexpr (kBackend == Backend::kSm90) {
    static constexpr GemmKernel kTable[] = {
        {"sm90_gemv", 1, sm90::suits_gemv, direct<sm90::multiply_gemv>},
        kSkinny,
        {"sm90_gemm_fp8", kAnyRows, sm90::suits_fp8_cores, direct<sm90::multiply_fp8>},
        {"sm90_gemm", kAnyRows, always, tiled<sm90::tiled_kernel>},
    };
    return kTable;
  } else if constexpr (kBackend == Backend::kSm100) {
    static constexpr GemmKernel kTable[] = {
        kSkinny,
        {"sm100_gemm_native", kAnyRows, [](const Gemm& gemm, int) { return sm100::suits_native(gemm); },
         direct<sm100::multiply_native>},
        {"sm100_gemm", kAnyRows, always, tiled<sm100::tiled_kernel>},
    };
    return kTable;
  } else {
    static constexpr GemmKernel kTable[] = {
        kSkinny, {"portable_gemm", kAnyRows, always, tiled<portable::tiled_kernel>}};
    return kTable;
  }
}

}  // namespace

std::span<const GemmKernel> gemm_kernels_of([[maybe_unused]] Backend backend) {
  if constexpr (kHasSm90) {
    if (backend == Backend::kSm90) return gpu_table<Backend::kSm90>();
  }
  if constexpr (kHasSm100) {
    if (backend == Backend::kSm100) return gpu_table<Backend::kSm100>();
  }
  if constexpr (kHasCuda) {
    if (backend == Backend::kPortable) return gpu_table<Backend::kPortable>();
  }
  static constexpr GemmKernel kCpu{
      "cpu_gemm", kAnyRows, always,
      [](const Gemm& gemm, void* workspace, Stream) { cpu::linear(gemm, workspace); }};
  return {&kCpu, 1};
}

std::size_t gpu_workspace_size(const Gemm& gemm) {
  return is_skinny(gemm) && !favours_tiles(gemm) ? 0 : tiled_workspace_size(gemm);
}

}  // namespace latens
