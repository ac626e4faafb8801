#include <algorithm>
#include <numeric>
#include <vector>

#include "core/names.h"
#include "cuda/sm90/attention/attention.h"
#include "cuda/sm90/attention/table.h"

namespace latens::sm90 {
namespace {

const char* why_not_laid_out(const CacheView& cache) {
  if (cache.num_pages == 0) return "the cache has no pages";
  if (!is_copyable(cache, cache.a.codes, 16) || !is_copyable(cache, cache.b.codes, 16)) {
    return "the cache's address and strides must be positive multiples of 16 bytes";
  }
  if (cache.mla || cache.format() != Format::kNVFP4) return nullptr;
  if (cache.b.order != ScaleOrder::kPlain) return "it does not read interleaved V scales";
  if (!is_copyable(cache, cache.a.scales, std::gcd(cache.a.dim / 16, 16)) ||
      !is_copyable(cache, cache.b.scales, cache.b.dim / 16)) {
    return "each head's block scales must be aligned to their size";
  }
  return nullptr;
}

}  // namespace

bool is_copyable(const CacheView& cache, const Paged& rows, int bytes) {
  const auto fits = [&](int count, int64_t stride) {
    return count == 1 || (stride % bytes == 0 && stride > 0 && stride < int64_t{1} << 40);
  };
  return reinterpret_cast<uintptr_t>(rows.data) % bytes == 0 && fits(cache.num_pages, rows.page_stride) &&
         fits(cache.page_size, rows.token_stride) && fits(cache.heads, rows.head_stride);
}

bool takes(const Problem& problem, Format format, int dim) {
  const CacheView& cache = problem.cache;
  return cache.format() == format && cache.mla == (dim == kLatent) && cache.a.dim == dim &&
         cache.b.dim == (cache.mla ? kRope : value_dim_for(dim)) && why_not_laid_out(cache) == nullptr;
}

std::string kernel_name(const char* family, Format format, int dim, int rows) {
  return std::string("sm90_") + family + (dim == kLatent ? "_" : "_d" + std::to_string(dim) + "_") +
         std::string(kNames<Format>[static_cast<size_t>(format)]) + "_rows" + std::to_string(rows);
}

std::span<const AttentionKernel> attention_kernels() {
  static const std::vector<AttentionKernel> kernels = [] {
    std::vector<AttentionKernel> all;
    for (const auto part :
         {decode_mla_kernels, mla_kernels, per_head_16_bit_kernels, per_head_quantized_kernels,
          prefill_16_bit_kernels, prefill_fp8_query_kernels, prefill_quantized_kernels}) {
      std::ranges::copy(part(), std::back_inserter(all));
    }
    return all;
  }();
  return kernels;
}

const char* why_not(const Problem& problem) {
  const CacheView& cache = problem.cache;
  if (cache.mla && (cache.a.dim != kLatent || cache.b.dim != kRope))
    return "MLA needs latent_dim 512 and rope_dim 64";
  if (!cache.mla &&
      (cache.a.dim % 64 != 0 || cache.a.dim > 256 || cache.b.dim != value_dim_for(cache.a.dim))) {
    return "keys and values need the same dimension, of 64, 128 or 256, or 192 and 128";
  }
  if (const char* reason = why_not_laid_out(cache)) return reason;
  const auto supports = [&](const AttentionKernel& kernel) { return kernel.supports(problem); };
  return std::ranges::any_of(attention_kernels(), supports) ? nullptr
                                                            : "it has no kernel for the cache's format";
}

}  // namespace latens::sm90
