#include "arguments.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>

namespace latens::python {

nb::handle option(const nb::dict& options, const char* name) {
  const nb::handle value = PyDict_GetItem(options.ptr(), interned(name).ptr());
  if (!value) throw nb::key_error(name);
  return value;
}

void Arguments::refuse_type(Name name, const char* expected, nb::handle object) const {
  checks_.fail(Error::Kind::kType, name, " must be ", expected, ", got ", nb::inst_name(object).c_str());
}

Tensor Arguments::tensor(Name name, nb::handle object) const {
  if (!is_tensor(object)) refuse_type(name, "a torch.Tensor", object);
  const Tensor view = view_of_tensor(checks_, name, object);
  checks_.require(view.rank > 0, name, " must have at least one axis, got shape []");
  return view;
}

Tensor Arguments::optional_tensor(Name name, nb::handle object) const {
  return object.is_none() ? Tensor{} : tensor(name, object);
}

std::vector<Tensor> Arguments::tensors(const char* name, const nb::tuple& objects) const {
  std::vector<Tensor> views;
  for (const nb::handle object : objects) views.push_back(tensor({name, std::ssize(views)}, object));
  return views;
}

int Arguments::integer(Name name, nb::handle object) const {
  // A tensor would convert, but only by waiting for its device.
  if (is_tensor(object) || nb::isinstance<nb::bool_>(object) || PyIndex_Check(object.ptr()) == 0) {
    refuse_type(name, "an int", object);
  }
  int value = 0;
  if (!nb::try_cast(object, value)) {
    checks_.fail(Error::Kind::kValue, name, " must fit in 32 bits, got ", nb::repr(object).c_str());
  }
  return value;
}

float Arguments::number(Name name, nb::handle object) const {
  float value = 0;
  if (is_tensor(object) || nb::isinstance<nb::bool_>(object) || !nb::try_cast(object, value)) {
    refuse_type(name, "a float", object);
  }
  return value;
}

bool Arguments::flag(Name name, nb::handle object) const {
  if (!nb::isinstance<nb::bool_>(object)) refuse_type(name, "a bool", object);
  return nb::cast<bool>(object);
}

std::size_t Arguments::index_among(Name name, nb::handle object,
                                   std::span<const std::string_view> names) const {
  std::string_view text;
  if (!nb::try_cast(object, text)) refuse_type(name, "a str", object);
  const auto found = std::ranges::find(names, text);
  if (found != names.end()) return found - names.begin();
  std::string list;
  for (const std::string_view known : names) list.append(known).append(", ");
  checks_.fail(Error::Kind::kValue, name, " must be one of ", list, "got ", nb::repr(object).c_str());
}

Scale Arguments::scale(Name name, nb::handle object) const {
  if (!is_tensor(object)) return {number(name, object), {}};
  Tensor view = view_of_tensor(checks_, name, object);
  if (view.rank == 0) view.shape[view.rank++] = 1;
  return {1.0F, view};
}

KeyTransform Arguments::key_transform(Name name, nb::handle object) const {
  if (object.is_none()) return {};
  if (!nb::isinstance<nb::tuple>(object) || nb::len(object) != 3) refuse_type(name, "a KeyTransform", object);
  return {tensor("transform.scales", object[0]), optional_tensor("transform.mean", object[1]),
          optional_tensor("transform.query", object[2])};
}

// Where a drop-in's tensor has one more axis than `rank`, joins `axis` with the next.
void Arguments::fold(Name name, Tensor& tensor, int rank, int axis) const {
  if (!foreign_ || tensor.rank != rank + 1) return;
  auto& shape = tensor.shape;
  auto& strides = tensor.strides;
  if (shape[axis + 1] != 1) {
    checks_.require(shape[axis] <= 1 || strides[axis] == shape[axis + 1] * strides[axis + 1], name,
                    " must allow a view that joins its axes ", axis, " and ", axis + 1, ", got strides ",
                    strides[axis], " and ", strides[axis + 1]);
    strides[axis] = strides[axis + 1];
  }
  shape[axis] *= shape[axis + 1];
  std::shift_left(shape.begin() + axis + 1, shape.end(), 1);
  std::shift_left(strides.begin() + axis + 1, strides.end(), 1);
  tensor.rank = rank;
}

std::string_view Arguments::kind_of(nb::handle cache) {
  const nb::object kind = nb::getattr(cache, interned("_kind"), nb::none());
  for (const char* known : {"MLACache", "KVCache", "EntryCache"}) {
    if (nb::isinstance<nb::str>(kind) && PyUnicode_CompareWithASCIIString(kind.ptr(), known) == 0)
      return known;
  }
  return {};
}

Cache Arguments::cache(nb::handle object) const {
  const std::string_view kind = kind_of(object);
  if (kind.empty()) refuse_type("cache", "an MLACache, a KVCache or an EntryCache", object);
  const auto field = [&](auto convert, const char* name) {
    return (this->*convert)(name, nb::getattr(object, interned(name)));
  };
  const auto records = [&] {
    Tensor data = field(&Arguments::tensor, "data");
    if (data.shape[2] == 1) fold("data", data, 3, 1);
    return data;
  };
  if (kind == "EntryCache") {
    if (nb::getattr(object, interned("scales_after")).is_none()) return EntryCache{records()};
    return EntryCache{records(), field(&Arguments::choice<ScalesAfter>, "scales_after")};
  }
  const Format format = field(&Arguments::choice<Format>, "format");
  const KeyTransform transform = field(&Arguments::key_transform, "transform");
  const Tensor residuals = field(&Arguments::optional_tensor, "residuals");
  if (kind == "MLACache") {
    return MLACache{records(),
                    format,
                    field(&Arguments::integer, "latent_dim"),
                    field(&Arguments::integer, "rope_dim"),
                    field(&Arguments::scale, "scale"),
                    transform,
                    residuals};
  }
  return KVCache{field(&Arguments::tensor, "k"),
                 field(&Arguments::optional_tensor, "v"),
                 format,
                 field(&Arguments::optional_tensor, "k_block_scales"),
                 field(&Arguments::optional_tensor, "v_block_scales"),
                 field(&Arguments::scale, "k_scale"),
                 field(&Arguments::scale, "v_scale"),
                 field(&Arguments::flag, "interleaved_v_scales"),
                 transform,
                 residuals};
}

Batch Arguments::batch(nb::handle page_table, nb::handle kv_lens, nb::handle query_starts) const {
  return {tensor("page_table", page_table), tensor("kv_lens", kv_lens),
          optional_tensor("query_starts", query_starts)};
}

Cache Arguments::unpaged(nb::handle k, nb::handle v) const {
  const Tensor keys = tensor("k", k);
  if (std::ranges::find(kFloatTypes, keys.dtype) == kFloatTypes.end()) {
    checks_.fail(Error::Kind::kType, "k must be bfloat16, float16 or float32, got ", keys.dtype);
  }
  return KVCache{keys, tensor("v", v), format_of(keys.dtype)};
}

Operands Arguments::queries(nb::handle q, const Cache& cache) const {
  if (!is_pair(q)) return {.q = tensor("q", q), .cache = cache};
  return {tensor("q", q[0]), tensor("q_rope", q[1]), cache};
}

Operands Arguments::operands(nb::handle q, const Cache& cache, const nb::dict& call) const {
  Operands operands = queries(q, cache);
  operands.scale = get(&Arguments::number, call, "scale");
  operands.out = get(&Arguments::tensor, call, "out");
  operands.lse = get(&Arguments::optional_tensor, call, "lse");
  if (const nb::handle cap = option(call, "softcap"); !cap.is_none())
    operands.softcap = number("softcap", cap);
  operands.sinks = get(&Arguments::optional_tensor, call, "sinks");
  operands.tree_mask = get(&Arguments::optional_tensor, call, "tree_mask");
  if (const nb::handle factor = option(call, "q_scale"); !factor.is_none())
    operands.q_scale = scale("q_scale", factor);
  select(operands, option(call, "blocks"), option(call, "block_size"), option(call, "tokens"));
  if (Tensor& lse = operands.lse; foreign_ && lse.rank == 3) {  // [B, H, S]
    std::swap(lse.shape[1], lse.shape[2]);
    std::swap(lse.strides[1], lse.strides[2]);
  }
  fold("q", operands.q, 3);
  fold("out", operands.out, 3);
  fold("lse", operands.lse, 2);
  fold("tokens", operands.tokens, 2);
  return operands;
}

Dialect Arguments::dialect(const nb::dict& call) const {
  if (!foreign_) return {};
  const auto dialect = nb::cast<nb::dict>(option(call, "dialect"));
  return {.empty_lse = get(&Arguments::number, dialect, "empty_lse"),
          .max_logits = get(&Arguments::optional_tensor, dialect, "max_logits"),
          .skips_unheld = get(&Arguments::flag, dialect, "skips_unheld"),
          .checks_only = get(&Arguments::flag, dialect, "checks_only")};
}

nb::handle Arguments::kept(const nb::dict& call) const {
  if (!foreign_) return nb::none();
  return option(nb::cast<nb::dict>(option(call, "dialect")), "kept");
}

void Arguments::select(Operands& operands, nb::handle blocks, nb::handle block_size,
                       nb::handle tokens) const {
  operands.blocks = optional_tensor("blocks", blocks);
  operands.block_size = integer("block_size", block_size);
  operands.tokens = optional_tensor("tokens", tokens);
}

Shard Arguments::shard(nb::handle object) const {
  if (object.is_none()) return {};
  if (!nb::isinstance<nb::tuple>(object) && !nb::isinstance<nb::list>(object)) {
    refuse_type("shard", "a tuple (rank, world, interleave)", object);
  }
  checks_.require(nb::len(object) == 3, "shard must have 3 entries (rank, world, interleave), got ",
                  nb::len(object));
  return {integer("shard's rank", object[0]), integer("shard's world", object[1]),
          integer("shard's interleave", object[2])};
}

PlanOptions Arguments::options(int64_t requests, const nb::dict& plan) const {
  PlanOptions options;
  options.causal = get(&Arguments::flag, plan, "causal");
  if (const nb::handle window = option(plan, "window"); !window.is_none())
    options.window = integer("window", window);
  options.shard = shard(option(plan, "shard"));
  options.invariant = get(&Arguments::flag, plan, "invariant");
  options.fp8_products = get(&Arguments::flag, plan, "fp8_products");
  options.backend = get(&Arguments::choice<Backend>, plan, "backend");
  const nb::handle splits = option(plan, "splits");
  if (splits.is_none()) return options;
  if (is_tensor(splits)) refuse_type("splits", "an int or a host sequence of them", splits);
  if (PySequence_Check(splits.ptr()) == 0) {
    options.splits = {integer("splits", splits)};
    return options;
  }
  for (const nb::handle count : splits)
    options.splits.push_back(integer({"splits", std::ssize(options.splits)}, count));
  // C++ would take a sequence of one for all requests, and an empty one as automatic.
  checks_.require(std::ssize(options.splits) == requests, "splits must have one entry for each of the ",
                  requests, " requests, got ", options.splits.size());
  return options;
}

}  // namespace latens::python
