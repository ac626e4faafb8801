// A cache's key transform. With H the Hadamard rotation, it holds H((key - mean) / scales). A query becomes
// H(query * scales), so a score falls short by query . mean, which is the same for all of a row's keys.
#pragma once

#include "formats/hadamard.h"
#include "formats/plane.h"

namespace latens {

// These are the steps on the near side of the rotation. `channel` counts through a whole key.
struct Transform {
  const float* scales = nullptr;  // [kv_heads, key_dim]; null where there is no transform
  const float* mean = nullptr;    // the same; null for zeros
  int key_dim = 0;

  LATENS_HD explicit operator bool() const { return scales != nullptr; }

  [[nodiscard]] LATENS_HD Run mean_at(int head, int channel) const {
    return mean != nullptr ? run_of(mean, head, channel) : Run{};
  }

  // The bound is far past what any format holds. It keeps an infinity from making NaN in the rotation.
  [[nodiscard]] LATENS_HD Run standardized(Run key, int head, int channel) const {
    const Run means = mean_at(head, channel);
    const Run divisors = run_of(scales, head, channel);
    LATENS_LANES
    for (int i = 0; i < kRun; ++i) key.at[i] = (key.at[i] - means.at[i]) / divisors.at[i];
    return clamped(key, 0x1p100F);
  }

  [[nodiscard]] LATENS_HD Run scaled(Run values, int head, int channel) const {
    const Run factors = run_of(scales, head, channel);
    LATENS_LANES
    for (int i = 0; i < kRun; ++i) values.at[i] *= factors.at[i];
    return clamped(values, 0x1p120F);
  }

  // Undoes `standardized`, for a weighted sum of keys whose weights come to `weight`.
  [[nodiscard]] LATENS_HD Run restored(const Run& values, int head, int channel, float weight = 1) const {
    return add_scaled(scaled(values, head, channel), mean_at(head, channel), weight);
  }

 private:
  [[nodiscard]] LATENS_HD Run run_of(const float* array, int head, int channel) const {
    return Run::load(reinterpret_cast<const std::byte*>(array + int64_t{head} * key_dim + channel));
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

// A cache with a transform, and perhaps with residuals. Its planes hold whole runs.
struct TransformedCache {
  CacheView view;
  Transform transform;
  Residuals residuals;

  [[nodiscard]] LATENS_HD bool is_key(bool second) const { return !second || view.is_latent(); }
  [[nodiscard]] LATENS_HD int channel(bool second, int first) const {
    return (second ? view.a.dim : 0) + first;
  }

  // In the transformed basis, with the global scale. `refines` adds the residual of a page's first token.
  [[nodiscard]] LATENS_HD Run decode(bool second, Place place, int first, bool refines) const {
    const Plane& plane = second ? view.b : view.a;
    Run values = decode_run(plane, place, first);
    if (refines && residuals && place.offset == 0)
      values = add_scaled(values, decode_run(second ? residuals.b : residuals.a, place, first), 1);
    return values * plane.global.of(place.head);
  }

  LATENS_HD void encode(bool second, Place place, int first, const Run& values, Method method) const {
    const Plane& plane = second ? view.b : view.a;
    encode_run(plane, place, first, values, method);
    if (!residuals || place.offset != 0) return;
    const Run error = add_scaled(values, decode_run(plane, place, first), -plane.global.of(place.head));
    encode_run(second ? residuals.b : residuals.a, place, first, error, method);
  }
};

}  // namespace latens
