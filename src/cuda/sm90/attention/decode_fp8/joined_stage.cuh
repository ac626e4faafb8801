// A stage for NVFP4 heads as the vLLM plugin keeps them: K codes, V codes, K scales and V scales in one
// record, and a page's records of one head end to end. One TMA copy then brings them all.
#pragma once

#include "cuda/sm90/attention/decode/stage.cuh"

namespace latens::sm90 {

template <int kDim_>
struct JoinedStage {
  static constexpr Geometry kGeometry = PerHead<kDim_>::kGeometry;
  static constexpr int kDim = kDim_;
  static constexpr bool kMla = false;
  static constexpr bool kInterleaved = false;
  static constexpr bool kIsRecord = false;  // of MLA, whose scales have an order of their own
  static constexpr int kQuarter = 0;

  static constexpr int kValues = kDim / 2;
  static constexpr int kKeyScales = kDim;
  static constexpr int kValueScales = kKeyScales + kDim / nvfp4::kBlock;
  using Layout = common::Linear<round_up(kValueScales + kDim / nvfp4::kBlock, 16)>;
  static constexpr int kTmaBytes = Layout::kBytes;

  alignas(128) std::byte bytes[kTmaBytes];

  static bool takes(const CacheView& cache) {
    const Paged& record = cache.a.codes;
    const auto lies_at = [&](const Paged& part, int byte) {
      return part.data == record.data + byte && part.page_stride == record.page_stride &&
             part.token_stride == record.token_stride && part.head_stride == record.head_stride;
    };
    return record.token_stride == Layout::kRowBytes && lies_at(cache.b.codes, kValues) &&
           lies_at(cache.a.scales, kKeyScales) && lies_at(cache.b.scales, kValueScales);
  }

  static common::TensorMaps tensor_maps(const Problem& problem, bool read_once) {
    common::TensorMaps tma = common::make_tensor_maps<Layout>(problem, common::kTileKeys, read_once);
    if (tma.box_tokens == 1) tma.box_tokens = 0;  // for rows so short, a copy of each takes longer
    return tma;
  }

  template <class T>
  __device__ T& scales(int start, int key, int byte) {
    return *reinterpret_cast<T*>(bytes + Layout::at(key, start + byte));
  }

  __device__ void fill(const common::Fetch<common::kTileKeys>& fetch, const CacheView& cache, int head,
                       ptx::Barrier& full) {
    fetch.rows<Layout>(ptx::shared_address(bytes), cache.a.codes, 0, head, full);
    fetch.commit<Layout>(full, 1);
  }
};

// As a kernel's shape.
template <int kDim>
struct Joined : PerHead<kDim> {};

template <class Shape>
inline constexpr bool kIsJoined = std::is_same_v<Shape, Joined<Shape::kGeometry.key_dim>>;

}  // namespace latens::sm90
