// Decodes and encodes the runs of a cache's rows, in every format.
#pragma once

#include "formats/cache_view.h"
#include "formats/fp8_block.h"
#include "formats/mxfp8.h"
#include "formats/nvfp4.h"

namespace latens {

LATENS_HD std::byte* codes_at(const Plane& plane, Place place) {
  return plane.codes.at(place.page, place.offset, place.head);
}

// The bytes that a row's codes take.
LATENS_HD int code_bytes(const Plane& plane) { return code_bytes(plane.format, plane.dim); }

// Where the E4M3 scale of an NVFP4 row's `block` lies.
LATENS_HD std::byte* nvfp4_scale_at(const Plane& plane, Place place, uint32_t block) {
  const uint32_t blocks = plane.dim / nvfp4::kBlock;
  if (plane.order == ScaleOrder::kQuarters) block = (blocks / 4) * (block % 4) + block / 4;
  if (plane.order == ScaleOrder::kTokenQuads) {
    // The order counts through a page's scales as if its tokens were adjacent, which they need not be.
    const uint32_t in_quad = 4 * block + place.offset % 4;
    place.offset = place.offset / 4 * 4 + static_cast<int>(in_quad / blocks);
    block = in_quad % blocks;
  }
  return plane.scales.at(place.page, place.offset, place.head) + block;
}

// Where the float32 scale of an fp8_block row's `block` lies.
LATENS_HD std::byte* fp8_scale_at(const Plane& plane, Place place, int block) {
  return plane.scales.at(place.page, place.offset, place.head) + block * sizeof(float);
}

LATENS_HD float fp8_scale(const Plane& plane, Place place, int block) {
  return Pack<float, 1>::load(fp8_scale_at(plane, place, block)).at[0];
}

// Where the E8M0 scale of an mxfp8 row's channel `first` lies.
LATENS_HD std::byte* mxfp8_scale_at(const Plane& plane, Place place, int first) {
  return plane.scales.at(place.page, place.offset, place.head) + first / plane.block;
}

// The same in mxfp4, whose block is a constant.
LATENS_HD std::byte* mxfp4_scale_at(const Plane& plane, Place place, uint32_t first) {
  return plane.scales.at(place.page, place.offset, place.head) + first / mxfp4::kBlock;
}

LATENS_HD float mxfp4_scale(const Plane& plane, Place place, int first) {
  return mxfp4::decode_scale(static_cast<uint8_t>(*mxfp4_scale_at(plane, place, first)));
}

LATENS_HD Run decode_nvfp4_run(const Plane& plane, Place place, int first) {
  return nvfp4::decode(nvfp4::Codes::load(codes_at(plane, place) + first / 2),
                       static_cast<uint8_t>(*nvfp4_scale_at(plane, place, first / nvfp4::kBlock)));
}

LATENS_HD void store_nvfp4_run(const Plane& plane, Place place, int first, const Run& values, uint8_t scale) {
  nvfp4::encode(values, scale, plane.global.of(place.head)).store(codes_at(plane, place) + first / 2);
  *nvfp4_scale_at(plane, place, first / nvfp4::kBlock) = std::byte{scale};
}

// code * block scale for the run that starts at `first`. The global scale is left to the caller.
LATENS_HD Run decode_run(const Plane& plane, Place place, int first) {
  const std::byte* row = codes_at(plane, place);
  const int count = run_length(first, plane.dim);
  switch (plane.format) {
    case Format::kBF16:
      return load_run<BF16>(row, first, count);
    case Format::kFP16:
      return load_run<FP16>(row, first, count);
    case Format::kFP32:
      return load_run<FP32>(row, first, count);
    case Format::kFP8:
      return load_run<E4M3>(row, first, count);
    case Format::kFP8Block:
      return load_run<E4M3>(row, first, count) * fp8_scale(plane, place, first / plane.block);
    case Format::kNVFP4:
      return decode_nvfp4_run(plane, place, first);
    case Format::kMXFP8:
      return load_run<E4M3>(row, first, count) *
             mxfp8::decode_scale(static_cast<uint8_t>(*mxfp8_scale_at(plane, place, first)));
    case Format::kMXFP4:  // see `read_run`
      break;
  }
  __builtin_unreachable();
}

// A row that is to be encoded, in BF16, FP16 or float32.
struct Source {
  const std::byte* row;
  DType dtype;
  Method method;
  bool mla;
  float excess = 0;  // the share by which its values are first enlarged
};

// Every run of a block finds the block's scale for itself, so that runs need nothing of each other.
LATENS_HD float choose_fp8_scale(const Plane& plane, const Source& source, int block) {
  float largest = 0.0F;
  for (int first = block * plane.block; first < (block + 1) * plane.block; first += kRun) {
    largest = at_least(largest_magnitude(load_run(source.row, source.dtype, first, plane.dim)), largest);
  }
  if (plane.format == Format::kMXFP8) return mxfp8::choose_scale(largest);
  return source.mla ? fp8_block::mla_scale(largest) : fp8_block::key_scale(largest);
}

// `block_scale` is for fp8_block and mxfp8, whose scales depend on more than one run.
LATENS_HD void encode_run(const Plane& plane, Place place, int first, const Run& values, Method method,
                          float block_scale = 1) {
  const int count = run_length(first, plane.dim);
  std::byte* row = codes_at(plane, place);
  const float global = plane.global.of(place.head);
  switch (plane.format) {
    case Format::kBF16:
      return store_run<BF16>(values, row, first, count);
    case Format::kFP16:
      return store_run<FP16>(values, row, first, count);
    case Format::kFP32:
      return store_run<FP32>(values, row, first, count);
    case Format::kFP8:
      return store_run<E4M3>(values / global, row, first, count);
    case Format::kFP8Block: {
      const Pack<float, 1> scale{{block_scale}};
      if (first % plane.block == 0) scale.store(fp8_scale_at(plane, place, first / plane.block));
      return store_run<E4M3>(values / block_scale, row, first, count);
    }
    case Format::kNVFP4:
      return store_nvfp4_run(plane, place, first, values, nvfp4::choose_scale(values, global, method));
    case Format::kMXFP8:
      if (first % plane.block == 0)
        *mxfp8_scale_at(plane, place, first) = std::byte{mxfp8::encode_scale(block_scale)};
      return store_run<E4M3>(values / block_scale, row, first, count);
    case Format::kMXFP4:  // see `append_run`
      __builtin_unreachable();
  }
}

LATENS_HD void encode_run(const Plane& plane, Place place, int first, const Source& source) {
  const bool has_block_scale = plane.format == Format::kFP8Block || plane.format == Format::kMXFP8;
  Run values = load_run(source.row, source.dtype, first, plane.dim);
  if (source.excess != 0) values = add_scaled(values, values, source.excess);
  encode_run(plane, place, first, values, source.method,
             has_block_scale ? choose_fp8_scale(plane, source, first / plane.block) : 1);
}

// These two also take the formats that are `index_only`. Kernels that meet attention's caches alone call
// `decode_run` and `encode_run`, and so spend no registers or code on those.
LATENS_HD Run read_run(const Plane& plane, Place place, int first) {
  if (plane.format != Format::kMXFP4) return decode_run(plane, place, first);
  return nvfp4::decode(nvfp4::Codes::load(codes_at(plane, place) + first / 2), mxfp4::kUnitScale) *
         mxfp4_scale(plane, place, first);
}

LATENS_HD void append_run(const Plane& plane, Place place, int first, const Source& source) {
  if (plane.format != Format::kMXFP4) return encode_run(plane, place, first, source);
  const Run values = load_run(source.row, source.dtype, first, plane.dim);
  const Run other_half = load_run(source.row, source.dtype, first ^ kRun, plane.dim);
  const uint8_t scale = mxfp4::key_scale(float_of(larger(largest_bits(values), largest_bits(other_half))));
  if (first % mxfp4::kBlock == 0) *mxfp4_scale_at(plane, place, first) = std::byte{scale};
  nvfp4::encode(values, mxfp4::kUnitScale, mxfp4::decode_scale(scale))
      .store(codes_at(plane, place) + first / 2);
}

}  // namespace latens
