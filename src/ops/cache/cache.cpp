#include "ops/cache/cache.h"

#include <cmath>

#include "formats/entry_record.h"
#include "formats/mla_record.h"
#include "ops/limits.h"

namespace latens {
namespace {

// Elements of one byte may come as either type.
DTypes types_for(DType dtype) {
  static constexpr std::array kBytes{DType::kUInt8, DType::kE4M3};
  return size_of(dtype) == 1 ? DTypes(kBytes) : DTypes(std::ranges::find(kFloatTypes, dtype), 1);
}

int64_t record_bytes(const Checks& checks, Format format, int latent_dim, int rope_dim) {
  checks.option("format", format);
  checks.require(!traits_of(format).index_only, "format must be one with an MLA record, got ", format,
                 ", which is for a KVCache of keys alone");
  checks.range("latent_dim", latent_dim, 1, limits::kDim);
  checks.range("rope_dim", rope_dim, 0, limits::kDim);
  checks.require(latent_dim % mla_latent_multiple(format) == 0, "latent_dim must be a multiple of ",
                 mla_latent_multiple(format), " in ", format, ", got ", latent_dim);
  return mla_record(format, latent_dim, rope_dim).size;
}

// Of a checked [pages, page_size, ...] tensor.
Paged paged_of(const Tensor& tensor, bool has_heads) {
  return {static_cast<std::byte*>(tensor.data), byte_stride(tensor, 0), byte_stride(tensor, 1),
          has_heads ? byte_stride(tensor, 2) : 0};
}

// The sizes of a cache whose checked first tensor is `codes`.
CacheView sizes_of(const Checks& checks, const Tensor& codes, Format format, ValueChannels values) {
  checks.require(format != Format::kFP32 || codes.device.type == Device::Type::kCpu,
                 "format fp32 needs a cache on the CPU, got one on ", codes.device);
  const int64_t heads = values == ValueChannels::kSeparate ? codes.shape[2] : 1;
  checks.range("num_pages", codes.shape[0], 1, limits::kCount);
  checks.range("page_size", codes.shape[1], 1, limits::kCount);
  checks.range("kv_heads", heads, 1, limits::kKvHeads);
  return {
      values, static_cast<int>(codes.shape[0]), static_cast<int>(codes.shape[1]), static_cast<int>(heads), {},
      {}};
}

// Block scales in float32 lie inside byte tensors, whose own alignment says nothing of theirs.
void require_aligned(const Checks& checks, const char* name, const Paged& paged, int bytes) {
  const auto address = reinterpret_cast<std::intptr_t>(paged.data);
  checks.require((address | paged.page_stride | paged.token_stride) % bytes == 0, name,
                 " must be aligned to ", bytes, " bytes, got address ", paged.data, " and byte strides [",
                 paged.page_stride, ", ", paged.token_stride, "]");
}

CacheView checked_view(const Checks& checks, const MLACache& cache) {
  const Format format = cache.format;
  const int64_t bytes = record_bytes(checks, format, cache.latent_dim, cache.rope_dim);
  const DTypes dtypes = storage_types(format);
  checks.input("data", cache.data, dtypes, {"pages", "page_size", bytes / size_of(dtypes.front())});

  CacheView view = sizes_of(checks, cache.data, format, ValueChannels::kLatent);
  const Paged records = paged_of(cache.data, false);
  require_aligned(checks, "data", records, size_of(traits_of(format).scale_dtype));
  set_mla_planes(view, format, cache.latent_dim, cache.rope_dim, records,
                 global_scale(checks, "scale", cache.scale, format, 1));
  return view;
}

CacheView checked_view(const Checks& checks, const EntryCache& cache) {
  const Tensor& data = cache.data;
  checks.input("data", data, types_for(DType::kUInt8), {"pages", "page_size", "record"});
  const auto* record = std::ranges::find(kEntryRecords, data.shape[2], &EntryRecord::bytes);
  checks.require(record != std::end(kEntryRecords), "a record must have 584, 528 or 288 bytes, got ",
                 data.shape[2]);
  checks.require(cache.scales_after || !record->has_two_layouts,
                 "scales_after must be entry or page for records of ", record->bytes,
                 " bytes, which exist in both layouts, got none");
  const ScalesAfter scales_after = cache.scales_after.value_or(ScalesAfter::kPage);
  checks.option("scales_after", scales_after);
  checks.require(scales_after == ScalesAfter::kPage || record->has_two_layouts,
                 "scales_after must be page for records of ", record->bytes, " bytes, got ", scales_after);
  CacheView view = sizes_of(checks, data, record->format, ValueChannels::kWholeKey);
  const Paged records = paged_of(data, false);
  checks.require(
      scales_after == ScalesAfter::kEntry || view.page_size == 1 || records.token_stride == record->bytes,
      "data must have contiguous pages where scales follow the page, got a stride of ", records.token_stride,
      " for records of ", record->bytes);
  if (record->bf16_dim > 0) require_aligned(checks, "data", records, size_of(DType::kBFloat16));
  set_entry_planes(view, *record, scales_after, records);
  return view;
}

// K's or V's arguments, and their names.
struct Side {
  const char* dim_name;
  const char* scales_name;
  const char* scale_name;
  const Tensor& codes;
  const Tensor& scales;
  const Scale& scale;
};

Plane plane_of(const Checks& checks, const CacheView& view, Format format, const Side& side) {
  const FormatTraits traits = traits_of(format);
  const int64_t dim = side.codes.shape[3] * (8 * size_of(traits.dtype) / traits.bits);
  checks.range(side.dim_name, dim, 1, limits::kDim);
  Plane plane{format, static_cast<int>(dim), 0, ScaleOrder::kPlain, paged_of(side.codes, true), {}, {}};
  plane.global = global_scale(checks, side.scale_name, side.scale, format, view.heads);

  Tensor scales = side.scales;
  if (traits.block == 0) {
    checks.require(!scales, side.scales_name, " must be left out in ", format,
                   ", which has none, got a tensor");
    return plane;
  }
  plane.block = traits.block == kWholeRow ? plane.dim : traits.block;
  if (traits.block == kWholeRow && scales.rank == 3) scales.shape[scales.rank++] = 1;
  checks.require(dim % plane.block == 0, side.dim_name, " must be a multiple of ", plane.block, " in ",
                 format, ", got ", dim);
  checks.input(side.scales_name, scales, types_for(traits.scale_dtype),
               {view.num_pages, view.page_size, view.heads, plane.dim / plane.block});
  plane.scales = paged_of(scales, true);
  return plane;
}

CacheView checked_view(const Checks& checks, const KVCache& cache) {
  const Format format = cache.format;
  checks.option("format", format);
  checks.input("k", cache.k, storage_types(format), {"pages", "page_size", "kv_heads", "dim"});
  CacheView view = sizes_of(checks, cache.k, format, ValueChannels::kSeparate);
  view.a = plane_of(checks, view, format,
                    {"head_dim", "k_block_scales", "k_scale", cache.k, cache.k_block_scales, cache.k_scale});

  if (cache.v)
    checks.input("v", cache.v, storage_types(format), {view.num_pages, view.page_size, view.heads, "dim"});
  if (!cache.v || cache.v.shape[3] == 0) {
    checks.require(!cache.v_block_scales && is_one(cache.v_scale) && !cache.interleaved_v_scales,
                   "v_block_scales, v_scale and interleaved_v_scales need v, got a cache of keys alone");
    return view;
  }
  checks.require(!traits_of(format).keys_only, "format ", format, " holds keys alone (v_dim=0), got v_dim ",
                 cache.v.shape[3]);
  view.b = plane_of(checks, view, format,
                    {"v_dim", "v_block_scales", "v_scale", cache.v, cache.v_block_scales, cache.v_scale});
  if (cache.interleaved_v_scales) {
    checks.require(format == Format::kNVFP4, "interleaved_v_scales needs format nvfp4, got ", format);
    checks.require(view.page_size % 4 == 0, "interleaved_v_scales needs a page_size in multiples of 4, got ",
                   view.page_size);
    view.b.order = ScaleOrder::kTokenQuads;
  }
  return view;
}

}  // namespace

GlobalScale global_scale(const Checks& checks, const char* name, const Scale& scale, Format format,
                         int heads) {
  const bool scaled = traits_of(format).has_global_scale;
  if (!scale.tensor) {
    checks.require(scaled || is_one(scale), name, " must be 1 in ", format, ", which has none, got ",
                   scale.value);
    checks.require(std::isnormal(scale.value) && scale.value > 0, name, " must be positive and finite, got ",
                   scale.value);
    return {nullptr, 0, scale.value};
  }
  checks.require(scaled, name, " must be 1 in ", format, ", which has none, got a tensor");
  checks.require(scale.value == 1.0F, name, " must be a value or a tensor, got both");
  Tensor tensor = scale.tensor;
  if (tensor.shape[0] == heads && tensor.strides[0] == 0) tensor.shape[0] = 1;  // one value, broadcast
  const bool shared = tensor.shape[0] == 1;
  checks.input(name, tensor, kFloat32Only, {shared ? 1 : heads});
  return {static_cast<const float*>(tensor.data), shared ? 0 : 1, 1.0F};
}

DTypes storage_types(Format format) { return types_for(traits_of(format).dtype); }

Checks checks_for(const char* operation, const Cache& cache, const char* anchor) {
  const auto device = []<class Kind>(const Kind& kind) {
    if constexpr (std::is_same_v<Kind, KVCache>) {
      return kind.k.device;
    } else {
      return kind.data.device;
    }
  };
  return Checks(operation, anchor, std::visit(device, cache));
}

std::array<const char*, 2> row_names(const Cache& cache) {
  if (std::holds_alternative<MLACache>(cache)) return {"latent", "rope"};
  if (std::holds_alternative<KVCache>(cache)) return {"k", "v"};
  return {"entries", "b"};
}

CacheView view_of(const Checks& checks, const Cache& cache) {
  return std::visit([&](const auto& kind) { return checked_view(checks, kind); }, cache);
}

CacheView unpaged_view_of(const Checks& checks, const Cache& cache) {
  checks.require(std::holds_alternative<KVCache>(cache),
                 "kv_starts needs a KVCache, got another kind of cache");
  KVCache paged = std::get<KVCache>(cache);
  checks.option("format", paged.format);
  checks.require(!is_quantized(paged.format), "kv_starts needs format bf16, fp16 or fp32, got ",
                 paged.format);
  checks.input("k", paged.k, storage_types(paged.format), {"tokens", "kv_heads", "dim"});
  const int64_t tokens = paged.k.shape[0];
  checks.input("v", paged.v, storage_types(paged.format), {tokens, paged.k.shape[1], "dim"});
  checks.range("the number of k's tokens", tokens, 0, limits::kCount);
  checks.range("v_dim", paged.v.shape[2], 1, limits::kDim);
  float stand_in = 0;  // a page has at least one slot, which no key reaches where there are no tokens
  for (Tensor* tensor : {&paged.k, &paged.v}) {
    const auto [data, dtype, device, rank, shape, strides] = *tensor;
    *tensor = tokens == 0 ? Tensor(&stand_in, dtype, device, {1, 1, shape[1], shape[2]})
                          : Tensor(data, dtype, device, {1, tokens, shape[1], shape[2]},
                                   {0, strides[0], strides[1], strides[2]});
  }
  CacheView view = checked_view(checks, paged);
  view.unpaged = true;
  if (tokens == 0) view.a.codes.data = view.b.codes.data = nullptr;
  return view;
}

int64_t mla_record_bytes(Format format, int latent_dim, int rope_dim) {
  return record_bytes(Checks("MLACache"), format, latent_dim, rope_dim);
}

}  // namespace latens
