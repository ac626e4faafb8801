// The small operations of a serving loop.
#include "serving.h"

#include "ops/cache/cache.h"

namespace latens::python {
namespace {

void normalize(Any x, Any gain, Any eps, Any residual, Any out) {
  const Arguments arguments("rms_norm");
  const Tensor rows = arguments.tensor("x", x);
  const Tensor gains = arguments.tensor("gain", gain);
  const float epsilon = arguments.number("eps", eps);
  const Tensor sums = arguments.optional_tensor("residual", residual);
  const Tensor results = arguments.tensor("out", out);
  submit(rows.device, [&](Stream stream) { rms_norm(rows, gains, epsilon, sums, results, stream); });
}

void rotate_and_append(Any object, Any q, Any a, Any b, Any slots, Any method, const nb::dict& options) {
  const Arguments arguments("rope_append");
  const Cache cache = arguments.cache(object);
  const auto [a_name, b_name] = row_names(cache);
  const Tensor queries = arguments.tensor("q", q);
  const Tensor first = arguments.tensor(a_name, a);
  const Tensor second = arguments.optional_tensor(b_name, b);
  const Tensor where = arguments.tensor("slots", slots);
  const auto how = arguments.choice<Method>("method", method);
  const Rope rope{.positions = arguments.get(&Arguments::tensor, options, "positions"),
                  .frequencies = arguments.get(&Arguments::tensor, options, "frequencies"),
                  .amplitude = arguments.get(&Arguments::number, options, "amplitude"),
                  .interleaved = arguments.get(&Arguments::flag, options, "interleaved"),
                  .q_gain = arguments.get(&Arguments::optional_tensor, options, "q_gain"),
                  .k_gain = arguments.get(&Arguments::optional_tensor, options, "k_gain"),
                  .eps = arguments.get(&Arguments::number, options, "eps")};
  submit(where.device,
         [&](Stream stream) { rope_append(cache, queries, first, second, where, rope, how, stream); });
}

void draw(Any logits, Any seeds, Any positions, Any temperature, Any top_k, Any top_p, Any out) {
  const Arguments arguments("sample");
  const Tensor rows = arguments.tensor("logits", logits);
  const Draws draws{arguments.tensor("seeds", seeds), arguments.tensor("positions", positions),
                    arguments.tensor("temperature", temperature), arguments.tensor("top_k", top_k),
                    arguments.tensor("top_p", top_p)};
  const Tensor tokens = arguments.tensor("out", out);
  submit(rows.device, [&](Stream stream) { sample(rows, draws, tokens, stream); });
}

void copy(Any object, Any sources, Any targets) {
  const Arguments arguments("copy_pages");
  const Cache cache = arguments.cache(object);
  const Tensor from = arguments.tensor("sources", sources);
  const Tensor to = arguments.tensor("targets", targets);
  submit(from.device, [&](Stream stream) { copy_pages(cache, from, to, stream); });
}

}  // namespace

void define_serving(nb::module_& module) {
  define(module, "rms_norm", normalize);
  define(module, "rope_append", rotate_and_append);
  define(module, "sample", draw);
  define(module, "copy_pages", copy);
}

}  // namespace latens::python
