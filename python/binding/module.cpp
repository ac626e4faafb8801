// latens._core. The package around it allocates results; everything is checked here or below.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "cpu/cpu.h"
#include "decoder.h"
#include "define.h"
#include "formats.h"
#include "ops/attention/entries.h"
#include "ops/attention/schedule.h"
#include "ops/cache/cache.h"
#include "ops/cache/transfer.h"
#include "ops/cache/transform.h"
#include "ops/dispatch/info.h"
#include "selection.h"
#include "serving.h"
#include "weights.h"

namespace latens::python {
namespace {

int64_t record_bytes(Any format, Any latent_dim, Any rope_dim) {
  const Arguments arguments("MLACache");
  return mla_record_bytes(arguments.choice<Format>("format", format),
                          arguments.integer("latent_dim", latent_dim),
                          arguments.integer("rope_dim", rope_dim));
}

void check_cache(const char* operation, Any object) {
  const Cache cache = Arguments(operation).cache(object);
  const Checks checks = checks_for(operation, cache);
  transformed_view_of(checks, cache, view_of(checks, cache));
}

void append_rows(Any object, Any a, Any b, Any slots, Any method) {
  const Arguments arguments("append");
  const Cache cache = arguments.cache(object);
  const auto [a_name, b_name] = row_names(cache);
  const Tensor first = arguments.tensor(a_name, a);
  const Tensor second = arguments.optional_tensor(b_name, b);
  const Tensor where = arguments.tensor("slots", slots);
  const auto how = arguments.choice<Method>("method", method);
  submit(where.device, [&](Stream stream) { append(cache, first, second, where, how, stream); });
}

void read_rows(Any object, Any slots, Any a, Any b) {
  const Arguments arguments("read");
  const Cache cache = arguments.cache(object);
  const Tensor where = arguments.tensor("slots", slots);
  const Tensor first = arguments.tensor("a", a);
  const Tensor second = arguments.tensor("b", b);
  submit(where.device, [&](Stream stream) { read(cache, where, first, second, stream); });
}

void gather_rows(Any object, Any page_table, Any first_positions, Any kv_starts, Any a, Any b) {
  const Arguments arguments("gather");
  const Cache cache = arguments.cache(object);
  const KeyRanges ranges{arguments.tensor("page_table", page_table),
                         arguments.tensor("first_positions", first_positions),
                         arguments.tensor("kv_starts", kv_starts)};
  const Tensor first = arguments.tensor("a", a);
  const Tensor second = arguments.tensor("b", b);
  submit(first.device, [&](Stream stream) { gather(cache, ranges, first, second, stream); });
}

nb::object workspace_for(Any q, std::size_t bytes) {
  return allocate_beside(is_pair(q) ? nb::object(q[0]) : nb::borrow(q), bytes);
}

// Returns whether the dialect's max_logits were heeded. `kept` is None, or the list in which a drop-in's
// metadata holds the last call's signature and workspace. It is empty during a call, so no two threads share
// them.
bool run_once(Any q, const Operands& operands, const Batch& batch, const PlanOptions& options,
              Dialect dialect, Any kept = nb::none()) {
  Stream stream = follow_torch(operands.q.device);  // before the CPU's kernel counts its threads
  Schedule schedule(Schedule::Use::kOnce, operands, batch, options, stream);
  nb::object signature;
  nb::object bytes;
  if (const auto words = kept.is_none() ? std::nullopt : schedule.signature(stream)) {
    signature = nb::bytes(words->data(), sizeof(*words));
    const nb::object last = nb::len(kept) > 0 ? kept.attr(interned("pop"))() : nb::object();
    if (last && signature.equal(last[0])) bytes = last[1];
    dialect.reuse = bytes ? portable::Reuse::kFinds : portable::Reuse::kLeaves;
  }
  // torch's allocator hands these bytes out again only to later work on this stream.
  if (!bytes) bytes = workspace_for(q, dialect.checks_only ? 0 : schedule.workspace_size());
  const Workspace workspace = workspace_in(bytes);
  {
    const nb::gil_scoped_release release;
    schedule.run_once(operands, batch, workspace, stream, dialect);
  }
  if (signature) nb::cast<nb::list>(kept).append(nb::make_tuple(signature, bytes));
  return schedule.finds_max_logits();
}

bool attend(Any q, Any cache, Any page_table, Any kv_lens, Any query_starts, const nb::dict& plan,
            const nb::dict& call) {
  const Arguments arguments("attention", call);
  const Operands operands = arguments.operands(q, arguments.cache(cache), call);
  const Batch batch = arguments.batch(page_table, kv_lens, query_starts);
  return run_once(q, operands, batch, arguments.options(batch.page_table.shape[0], plan),
                  arguments.dialect(call), arguments.kept(call));
}

void attend_varlen(Any q, Any k, Any v, Any query_starts, Any kv_starts, const nb::dict& plan,
                   const nb::dict& call) {
  const Arguments arguments("varlen_attention", call);
  const Operands operands = arguments.operands(q, arguments.unpaged(k, v), call);
  const Batch batch{.query_starts = arguments.tensor("query_starts", query_starts),
                    .kv_starts = arguments.tensor("kv_starts", kv_starts)};
  run_once(q, operands, batch, arguments.options(batch.query_starts.shape[0] - 1, plan),
           arguments.dialect(call));
}

// Checks the call, and returns whether a kernel took it.
bool attend_entries(Any q, const nb::tuple& caches, const nb::tuple& slots, const nb::dict& call,
                    Any backend) {
  const Arguments arguments("entry_attention", call);
  std::vector<Cache> views;
  for (const nb::handle cache : caches) views.push_back(arguments.cache(cache));
  const std::vector<Tensor> lists = arguments.tensors("slots", slots);
  const EntryOperands operands{.q = arguments.tensor("q", q),
                               .caches = views,
                               .slots = lists,
                               .scale = arguments.get(&Arguments::number, call, "scale"),
                               .sinks = arguments.get(&Arguments::optional_tensor, call, "sinks"),
                               .out = arguments.get(&Arguments::tensor, call, "out"),
                               .lse = arguments.get(&Arguments::tensor, call, "lse"),
                               .lse_as_flash_mla = !option(call, "dialect").is_none(),
                               .backend = arguments.choice<Backend>("backend", backend)};
  const EntryCall checked(operands, follow_torch(operands.q.device));
  const std::optional<std::size_t> size = checked.workspace_size();
  if (!size) return false;
  const nb::object bytes = *size > 0 ? allocate_beside(q, *size) : nb::object();
  const Workspace workspace = bytes ? workspace_in(bytes) : Workspace{};
  const nb::gil_scoped_release release;
  checked.run(workspace);
  return true;
}

void merge_parts(const nb::tuple& outs, const nb::tuple& lses, Any out, Any lse) {
  const Arguments arguments("merge");
  const std::vector<Tensor> out_parts = arguments.tensors("outs", outs);
  const std::vector<Tensor> lse_parts = arguments.tensors("lses", lses);
  const Tensor merged_out = arguments.tensor("out", out);
  const Tensor merged_lse = arguments.optional_tensor("lse", lse);
  submit(merged_out.device,
         [&](Stream stream) { latens::merge(out_parts, lse_parts, merged_out, merged_lse, stream); });
}

// A plan that owns its workspace.
struct OwningPlan {
  Schedule plan;
  nb::object workspace;
};

OwningPlan make_plan(Any q, Any cache, Any page_table, Any kv_lens, Any query_starts, Any blocks,
                     Any block_size, Any tokens, Any max_query_len, Any share_prefixes,
                     const nb::dict& settings) {
  const Arguments arguments("plan");
  Operands operands = arguments.queries(q, arguments.cache(cache));
  arguments.select(operands, blocks, block_size, tokens);
  const Batch batch = arguments.batch(page_table, kv_lens, query_starts);
  PlanOptions options = arguments.options(batch.page_table.shape[0], settings);
  if (!max_query_len.is_none()) options.max_query_len = arguments.integer("max_query_len", max_query_len);
  options.share_prefixes = arguments.flag("share_prefixes", share_prefixes);
  Stream stream = follow_torch(operands.q.device);
  Schedule plan(Schedule::Use::kPlan, operands, batch, options);
  nb::object bytes = workspace_for(q, plan.workspace_size());
  plan.initialize(workspace_in(bytes), batch, stream);
  return {std::move(plan), std::move(bytes)};
}

void update_plan(OwningPlan& self, Any page_table, Any kv_lens, Any query_starts) {
  const Batch batch = Arguments("plan.update").batch(page_table, kv_lens, query_starts);
  submit(batch.page_table.device, [&](Stream stream) { self.plan.update(batch, stream); });
}

void run_plan(const OwningPlan& self, Any q, Any cache, const nb::dict& call) {
  const Arguments arguments("plan");
  const Operands operands = arguments.operands(q, arguments.cache(cache), call);
  submit(operands.q.device, [&](Stream stream) { self.plan.run(operands, stream); });
}

nb::list list_gpus() {
  const std::string mismatch = driver_mismatch();
  if (!mismatch.empty() && PyErr_WarnEx(PyExc_RuntimeWarning, mismatch.c_str(), 1) != 0)
    throw nb::python_error();
  nb::list list;
  for (const Gpu& gpu : gpus()) {
    std::optional<std::string_view> backend;
    if (gpu.backend) backend = kNames<Backend>[static_cast<std::size_t>(*gpu.backend)];
    list.append(nb::make_tuple(gpu.name, gpu.compute_capability, backend));
  }
  return list;
}

void translate(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* type = error.kind() == Error::Kind::kType ? PyExc_TypeError : PyExc_ValueError;
    PyErr_SetString(error.kind() == Error::Kind::kDevice ? PyExc_RuntimeError : type, error.what());
  }
}

}  // namespace

NB_MODULE(_core, module) {
  import_torch();
  nb::register_exception_translator(translate);

  module.attr("version") = version();
  module.attr("commit") = commit();
  module.attr("architectures") = std::vector(built_architectures().begin(), built_architectures().end());
  module.def("instruction_set", cpu::instruction_set);
  module.def("gpus", list_gpus);

  define(module, "mla_record_bytes", record_bytes);
  define(module, "check_cache", check_cache);
  define(module, "append", append_rows);
  define(module, "read", read_rows);
  define(module, "gather", gather_rows);
  define(module, "attention", attend);
  define(module, "varlen_attention", attend_varlen);
  define(module, "entry_attention", attend_entries);
  define(module, "merge", merge_parts);
  define_formats(module);
  define_weights(module);
  define_decoder(module);
  define_selection(module);
  define_serving(module);

  nb::class_<OwningPlan>(module, "Plan")
      .def_prop_ro("kernels", [](const OwningPlan& self) { return self.plan.kernels(); })
      .def_ro("workspace", &OwningPlan::workspace);
  define(module, "plan", make_plan);
  define(module, "update", update_plan);
  define(module, "run", run_plan);
}

}  // namespace latens::python
