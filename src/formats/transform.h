// A cache's key transform. With H the Hadamard rotation, it holds H((key - mean) / scales). A query becomes
// H(query * scales), so a score falls short by query . mean, which is the same for all of a row's keys.
#pragma once

#include "formats/hadamard.h"
#include "formats/plane.h"
#include "formats/score_aware.h"

namespace latens {

// These are the steps on the near side of the rotation. `channel` counts through a whole key.
struct Transform {
  // Each is [kv_heads, key_dim], and aligned to 16 bytes.
  const float* scales = nullptr;  // null where there is no transform
  const float* mean = nullptr;    // null for zeros
  const float* query = nullptr;   // on the far side; null where rounding is not score-aware
  int key_dim = 0;
  float tilt = 0;  // how far the queries that attend to a key lean towards it

  LATENS_HD explicit operator bool() const { return scales != nullptr; }

  // For channels that count from this one.
  [[nodiscard]] LATENS_HD Transform from(int channel) const {
    const auto moved = [&](const float* array) { return array != nullptr ? array + channel : nullptr; };
    return {moved(scales), moved(mean), moved(query), key_dim, tilt};
  }

  [[nodiscard]] LATENS_HD Run scales_at(int head, int channel) const { return read(scales, head, channel); }
  [[nodiscard]] LATENS_HD Run mean_at(int head, int channel) const {
    return mean != nullptr ? read(mean, head, channel) : Run{};
  }

  template <int kCount = kRun, int kStep = 1>
  [[nodiscard]] LATENS_HD Pack<float, kCount> query_at(int head, int channel) const {
    return read<kCount, kStep>(query, head, channel);
  }

  // The usual query among those that attend to a rotated key.
  template <int kCount>
  [[nodiscard]] LATENS_HD Pack<float, kCount> tilted(Pack<float, kCount> mean_query,
                                                     const Pack<float, kCount>& key) const {
    LATENS_LANES
    for (int i = 0; i < kCount; ++i) mean_query.at[i] += rounded_product(key.at[i], tilt);
    return mean_query;
  }

  [[nodiscard]] LATENS_HD bool is_score_aware(Method method) const {
    return query != nullptr && method == Method::kSearch;
  }

  // Of every kStep-th channel. The bound is far past what any format holds. It keeps an infinity from making
  // NaN in the rotation.
  template <int kStep = 1, int kCount>
  [[nodiscard]] LATENS_HD Pack<float, kCount> standardized(Pack<float, kCount> key, int head,
                                                           int channel) const {
    const auto means = mean != nullptr ? read<kCount, kStep>(mean, head, channel) : Pack<float, kCount>{};
    const auto divisors = read<kCount, kStep>(scales, head, channel);
    LATENS_LANES
    for (int i = 0; i < kCount; ++i) key.at[i] = (key.at[i] - means.at[i]) / divisors.at[i];
    return clamped(key, 0x1p100F);
  }

  [[nodiscard]] LATENS_HD Run scaled(const Run& values, int head, int channel) const {
    return scaled(values, scales_at(head, channel));
  }

  LATENS_HD static Run scaled(Run values, const Run& factors) {
    LATENS_LANES
    for (int i = 0; i < kRun; ++i) values.at[i] *= factors.at[i];
    return clamped(values, 0x1p120F);
  }

  // Undoes `standardized`, for a weighted sum of keys whose weights come to `weight`.
  [[nodiscard]] LATENS_HD Run restored(const Run& values, int head, int channel, float weight = 1) const {
    return add_scaled(scaled(values, head, channel), mean_at(head, channel), weight);
  }

 private:
  template <int kCount = kRun, int kStep = 1>
  [[nodiscard]] LATENS_HD Pack<float, kCount> read(const float* array, int head, int channel) const {
    const float* first = array + int64_t{head} * key_dim + channel;
    Pack<float, kCount> values;
    if constexpr (kStep == 1) {
      values = *reinterpret_cast<const Pack<float, kCount>*>(first);
    } else {
      for (int i = 0; i < kCount; ++i) values.at[i] = first[i * kStep];
    }
    return values;
  }
};

// Transformed values are kept in FP16 without overflow.
LATENS_HD void store_saturated(const Run& values, std::byte* row, DType dtype, int first) {
  store_run(dtype == DType::kFloat16 ? clamped(values, 65504.0F) : values, row, dtype, first, first + kRun);
}

// A request's first token is an attention sink and unlike the rest, so it lies far from their mean and its
// rounding counts in every row. `append` does not know positions, so it keeps the rounding error of each
// page's first token, in a cache of the same format with pages of one token.
struct Residuals {
  Plane a;
  Plane b;

  LATENS_HD explicit operator bool() const { return a.codes.data != nullptr; }
};

// Rounding to NVFP4 shrinks Gaussian values by 0.7%, which costs a model more than as much noise would. So a
// transformed cache's are first enlarged by this share.
inline constexpr float kNvfp4Excess = 0x1p-7F;

LATENS_HD void encode_nvfp4(const Plane& plane, const Transform& transform, Place place, int first,
                            Run values, Method method) {
  const float global = plane.global.of(place.head);
  const bool is_aware = transform.is_score_aware(method);
  uint8_t scale = nvfp4::choose_scale(values, global, is_aware ? Method::kNearest : method);
  if (is_aware && scale != 0 && scale != E4M3::kNaN) {
    const nvfp4::ScoreAwareSearch<nvfp4::OneThread> search(
        {}, values / global, transform.tilted(transform.query_at(place.head, first), values));
    scale = static_cast<uint8_t>(search.run(scale, values, global));
  }
  store_nvfp4_run(plane, place, first, values, scale);
}

// `transform` is that of the plane's channels, or none for values. `residual` may have no memory.
LATENS_HD void encode_refined(const Plane& plane, const Plane& residual, const Transform& transform,
                              Place place, int first, const Run& values, Method method) {
  if (plane.format == Format::kNVFP4) {
    encode_nvfp4(plane, transform, place, first, add_scaled(values, values, kNvfp4Excess), method);
  } else {
    encode_run(plane, place, first, values, method);
  }
  if (residual.codes.data == nullptr || place.offset != 0) return;
  const Run error = add_scaled(values, decode_run(plane, place, first), -plane.global.of(place.head));
  encode_run(residual, place, first, error, method);
}

// A cache with a transform, and perhaps with residuals. Its planes hold whole runs.
struct TransformedCache {
  CacheView view;
  Transform transform;
  Residuals residuals;

  [[nodiscard]] LATENS_HD bool is_key(bool second) const { return !second || view.is_latent(); }
  [[nodiscard]] LATENS_HD int channel(bool second, int first) const {
    return (second ? view.a.dim : 0) + first;
  }

  [[nodiscard]] LATENS_HD Transform transform_of(bool second) const {
    return is_key(second) ? transform.from(channel(second, 0)) : Transform{};
  }

  // In the transformed basis, with the global scale. `refines` adds the residual of a page's first token.
  [[nodiscard]] LATENS_HD Run decode(bool second, Place place, int first, bool refines) const {
    const Plane& plane = second ? view.b : view.a;
    const Plane& residual = second ? residuals.b : residuals.a;
    const auto refined = [&](auto decode_one) {
      const bool has_residual = refines && residuals && place.offset == 0;
      return has_residual ? add_scaled(decode_one(plane), decode_one(residual), 1) : decode_one(plane);
    };
    const Run values =
        plane.format == Format::kNVFP4
            ? refined([&](const Plane& own) { return decode_nvfp4_run(own, place, first); })
            : refined([&](const Plane& own) { return load_run<E4M3>(codes_at(own, place), first, kRun); });
    return values * plane.global.of(place.head);
  }

  LATENS_HD void encode(bool second, Place place, int first, const Run& values, Method method) const {
    encode_refined(second ? view.b : view.a, second ? residuals.b : residuals.a, transform_of(second), place,
                   first, values, method);
  }
};

}  // namespace latens
