// The small operations of a serving loop. docs/serving.md describes them.
#pragma once

#include <latens/cache.h>
#include <latens/tensor.h>

namespace latens {

// out = x / rms(x) * gain, for [T, D] and [D]. With a `residual`, x is first added to it in place, and the
// sum takes x's place. Each may be BF16, FP16 or float32.
LATENS_API void rms_norm(const Tensor& x, const Tensor& gain, float eps, const Tensor& residual,
                         const Tensor& out, Stream stream = nullptr);

struct Rope {
  Tensor positions;    // int32 or int64 [T]
  Tensor frequencies;  // float32 [pairs]: radians for each position. The channels after these pairs stay
  float amplitude = 1;
  bool interleaved = false;  // whether a pair is channels 2i and 2i + 1, and not i and i + pairs
  // Float32 [head_dim], where heads have their own RMSNorm before RoPE.
  Tensor q_gain{};
  Tensor k_gain{};
  float eps = 1e-6F;
};

// Rotates `q` and the keys in place, and then does as `append`. For an MLACache, `q` is the queries' RoPE
// part and the keys are `b`.
LATENS_API void rope_append(const Cache& cache, const Tensor& q, const Tensor& a, const Tensor& b,
                            const Tensor& slots, const Rope& rope, Method method = Method::kSearch,
                            Stream stream = nullptr);

// One value for each of B requests.
struct Draws {
  Tensor seeds;        // int64
  Tensor positions;    // int32 or int64. A seed and a position always give the same noise
  Tensor temperature;  // float32; 0 is greedy
  Tensor top_k;        // int32; 0 keeps all
  Tensor top_p;        // float32
};

// From float32 [B, vocabulary] to int32 [B]. A row with NaN or +infinity, or nothing finite, gives -1.
LATENS_API void sample(const Tensor& logits, const Draws& draws, const Tensor& out, Stream stream = nullptr);

// Copies page sources[i] to targets[i], with its block scales and residuals. Both are int32 or int64 [n], and
// a negative target is skipped.
LATENS_API void copy_pages(const Cache& cache, const Tensor& sources, const Tensor& targets,
                           Stream stream = nullptr);

}  // namespace latens
