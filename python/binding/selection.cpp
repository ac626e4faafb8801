// Scores, top-k and selections. A result's shape depends on checked arguments, so it is allocated here.
#include "selection.h"

#include <nanobind/stl/vector.h>

#include "ops/indexer/selection.h"

namespace latens::python {
namespace {

// `call` is a TopK or an Indexing, and its result goes on the device of `input`.
template <class Call>
nb::object result_of(const Call& call, const Arguments& arguments, Any input, Any dtype) {
  nb::object result = input.attr("new_empty")(call.shape(), nb::arg("dtype") = dtype);
  const Tensor out = arguments.tensor("out", result);
  const nb::object bytes = allocate_beside(input, call.workspace_size());
  const Workspace workspace = workspace_in(bytes);
  submit(out.device, [&](Stream stream) { call.run(out, workspace, stream); });
  return result;
}

KVCache index_cache(const char* operation, Any object) {
  if (Arguments::kind_of(object) != "KVCache") {
    Checks(operation).fail(Error::Kind::kType, "index_cache must be a KVCache, got ",
                           nb::inst_name(object).c_str());
  }
  return std::get<KVCache>(Arguments(operation).cache(object));
}

Keep keep_of(const Arguments& arguments, Any first, Any last) {
  return {arguments.integer("keep_first", first), arguments.integer("keep_last", last)};
}

// `choice` is (k, groups, keep_first, keep_last), or is empty for scores.
template <class Indexer>
nb::object index(const Arguments& arguments, const Indexer& indexer, Any q, const nb::tuple& batch,
                 const nb::tuple& choice, Any dtype) {
  std::optional<Choice> chosen;
  if (!choice.empty()) {
    chosen = {arguments.integer("k", choice[0]), {}, keep_of(arguments, choice[2], choice[3])};
    if (!choice[1].is_none()) chosen->groups = arguments.integer("groups", choice[1]);
  }
  return result_of(Indexing(indexer, arguments.batch(batch[0], batch[1], batch[2]), chosen), arguments, q,
                   dtype);
}

nb::object index_blocks(Any q, Any cache, const nb::tuple& batch, Any block_size, const nb::tuple& choice,
                        Any backend, Any dtype) {
  const char* operation = choice.empty() ? "block_scores" : "select_blocks";
  const Arguments arguments(operation);
  const BlockIndexer indexer{arguments.tensor("index_q", q), index_cache(operation, cache),
                             arguments.integer("block_size", block_size),
                             arguments.choice<Backend>("backend", backend)};
  return index(arguments, indexer, q, batch, choice, dtype);
}

nb::object index_tokens(Any q, Any weights, Any cache, const nb::tuple& batch, const nb::tuple& choice,
                        Any backend, Any dtype) {
  const char* operation = choice.empty() ? "token_scores" : "select_tokens";
  const Arguments arguments(operation);
  const TokenIndexer indexer{arguments.tensor("index_q", q), arguments.tensor("weights", weights),
                             index_cache(operation, cache), arguments.choice<Backend>("backend", backend)};
  return index(arguments, indexer, q, batch, choice, dtype);
}

nb::object rank_rows(Any scores, Any k, Any lengths, Any keep_first, Any keep_last, Any dtype) {
  const Arguments arguments("topk");
  const TopK call(arguments.tensor("scores", scores), arguments.integer("k", k),
                  arguments.optional_tensor("lengths", lengths), keep_of(arguments, keep_first, keep_last));
  return result_of(call, arguments, scores, dtype);
}

}  // namespace

void define_selection(nb::module_& module) {
  define(module, "index_blocks", index_blocks);
  define(module, "index_tokens", index_tokens);
  define(module, "topk", rank_rows);
}

}  // namespace latens::python
