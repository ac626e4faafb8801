// The table of cache formats. Python reads it too, as `_core.formats`.
#pragma once

#include <latens/cache.h>

#include "core/common.h"
#include "core/names.h"

namespace latens {

// Where block scale `s` of a row of `S` lies.
enum class ScaleOrder : uint8_t {
  kPlain,
  kQuarters,    // (S / 4) * (s % 4) + s / 4
  kTokenQuads,  // interleaved V scales: (t / 4) * 4 * S + 4 * s + t % 4, within a page and head
};

// As a block's size: one scale for a whole key.
inline constexpr int kWholeRow = -1;

// A value is code * block scale * global scale.
struct FormatTraits {
  // An MLA token's record has the latent's codes, and then its RoPE key and the latent's block scales.
  struct Record {
    Format rope{};
    int block = 0;
    ScaleOrder order = ScaleOrder::kPlain;
    bool scales_first = false;
  };

  const char* name = nullptr;
  DType dtype{};  // of a tensor of codes
  int bits = 0;   // of a code
  bool has_global_scale = false;
  int block = 0;  // values for each block scale of a per-head cache, or 0 where there are none
  DType scale_dtype{};
  bool keys_only = false;     // of a per-head cache
  bool index_only = false;    // it has no MLA record either, so attention never meets it
  bool entries_only = false;  // no caller names it. Such formats come last
  Record record;
};

LATENS_HD constexpr FormatTraits traits_of(Format format) {
  switch (format) {
    case Format::kBF16:
      return {.name = "bf16", .dtype = DType::kBFloat16, .bits = 16, .record = {.rope = format}};
    case Format::kFP16:
      return {.name = "fp16", .dtype = DType::kFloat16, .bits = 16, .record = {.rope = format}};
    case Format::kFP32:
      return {.name = "fp32", .dtype = DType::kFloat32, .bits = 32, .record = {.rope = format}};
    case Format::kFP8:
      return {.name = "fp8",
              .dtype = DType::kE4M3,
              .bits = 8,
              .has_global_scale = true,
              .record = {.rope = format}};
    case Format::kFP8Block:
      return {.name = "fp8_block",
              .dtype = DType::kE4M3,
              .bits = 8,
              .block = kWholeRow,
              .scale_dtype = DType::kFloat32,
              .keys_only = true,
              .record = {.rope = Format::kBF16, .block = 128, .scales_first = true}};
    case Format::kNVFP4:
      return {.name = "nvfp4",
              .dtype = DType::kUInt8,
              .bits = 4,
              .has_global_scale = true,
              .block = 16,
              .scale_dtype = DType::kE4M3,
              .record = {.rope = Format::kFP8, .block = 16, .order = ScaleOrder::kQuarters}};
    case Format::kMXFP4:
      return {.name = "mxfp4",
              .dtype = DType::kUInt8,
              .bits = 4,
              .block = 32,
              .scale_dtype = DType::kUInt8,
              .keys_only = true,
              .index_only = true,
              .record = {}};
    case Format::kMXFP8:
      return {.name = "mxfp8", .dtype = DType::kE4M3, .bits = 8, .entries_only = true, .record = {}};
  }
  return {};
}

inline constexpr int kFormatCount = [] {
  int count = 0;
  while (traits_of(static_cast<Format>(count)).name != nullptr) ++count;
  return count;
}();

inline constexpr int kNamedFormatCount = [] {
  int count = 0;
  while (count < kFormatCount && !traits_of(static_cast<Format>(count)).entries_only) ++count;
  return count;
}();

template <>
inline constexpr auto kNames<Format> = [] {
  std::array<std::string_view, kNamedFormatCount> names;
  for (int i = 0; i < kNamedFormatCount; ++i) names[i] = traits_of(static_cast<Format>(i)).name;
  return names;
}();

inline std::ostream& operator<<(std::ostream& stream, Format format) {
  const char* name = traits_of(format).name;
  return name != nullptr ? stream << name : stream << static_cast<int>(format);
}

// Of plain values in BF16, FP16 or float32.
constexpr Format format_of(DType dtype) {
  if (dtype == DType::kFloat32) return Format::kFP32;
  return dtype == DType::kFloat16 ? Format::kFP16 : Format::kBF16;
}

LATENS_HD constexpr bool is_quantized(Format format) { return traits_of(format).bits < 16; }
LATENS_HD constexpr bool is_16_bit(Format format) { return traits_of(format).bits == 16; }

LATENS_HD constexpr int code_bytes(Format format, int values) { return values * traits_of(format).bits / 8; }

// The formats that some code is written for. It refuses the others by `has`, so none can run as another.
template <Format... kFormats>
struct Formats {
  LATENS_HD static constexpr bool has(Format format) { return ((format == kFormats) || ...); }

  // For code that may not refuse, to assert.
  static constexpr bool has_all(bool (*of_a_kind)(Format)) {
    for (int i = 0; i < kFormatCount; ++i) {
      if (of_a_kind(static_cast<Format>(i)) && !has(static_cast<Format>(i))) return false;
    }
    return true;
  }

  // Returns what `visit` does with `format` as its template argument. `has(format)` must hold.
  template <class Visit>
  static auto dispatch(Format format, Visit visit) {
    return dispatch_among<kFormats...>(format, visit);
  }

 private:
  template <Format kFirst, Format... kRest, class Visit>
  static auto dispatch_among(Format format, Visit visit) {
    if (format == kFirst) return visit.template operator()<kFirst>();
    if constexpr (sizeof...(kRest) > 0) {
      return dispatch_among<kRest...>(format, visit);
    } else {
      throw Error(Error::Kind::kValue,
                  std::string("a kernel has no code for format ") + traits_of(format).name);
    }
  }
};

}  // namespace latens
