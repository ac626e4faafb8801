// Turns Python values into the C++ API's arguments, with errors that name them.
#pragma once

#include <latens/latens.h>

#include <vector>

#include "ops/attention/schedule.h"
#include "torch.h"

namespace latens::python {

// MLA's queries may come as (latent, rope).
inline bool is_pair(nb::handle q) { return nb::isinstance<nb::tuple>(q) && nb::len(q) == 2; }

// An entry of a dict from latens/_options.py, which keeps it alive. `name` must be a literal.
nb::handle option(const nb::dict& options, const char* name);

class Arguments {
 public:
  explicit Arguments(const char* operation) : checks_(operation) {}
  // A drop-in's `call` has a dialect. Its tensors may come as its original takes them, as each view that
  // torch made of them would cost a microsecond or two.
  Arguments(const char* operation, const nb::dict& call)
      : checks_(operation), foreign_(!option(call, "dialect").is_none()) {}

  [[nodiscard]] Tensor tensor(Name name, nb::handle object) const;
  [[nodiscard]] Tensor optional_tensor(Name name, nb::handle object) const;
  [[nodiscard]] std::vector<Tensor> tensors(const char* name, const nb::tuple& objects) const;
  [[nodiscard]] int integer(Name name, nb::handle object) const;
  [[nodiscard]] float number(Name name, nb::handle object) const;
  [[nodiscard]] bool flag(Name name, nb::handle object) const;

  template <Named Enum>
  [[nodiscard]] Enum choice(Name name, nb::handle object) const {
    return static_cast<Enum>(index_among(name, object, kNames<Enum>));
  }

  // The name of the cache's class, or nothing for another object.
  [[nodiscard]] static std::string_view kind_of(nb::handle cache);
  // Reads the cache's attributes anew for each call, so that no pointer outlives a tensor's storage.
  [[nodiscard]] Cache cache(nb::handle object) const;
  [[nodiscard]] Batch batch(nb::handle page_table, nb::handle kv_lens, nb::handle query_starts) const;
  [[nodiscard]] Cache unpaged(nb::handle k, nb::handle v) const;
  [[nodiscard]] Operands queries(nb::handle q, const Cache& cache) const;
  [[nodiscard]] Operands operands(nb::handle q, const Cache& cache, const nb::dict& call) const;
  [[nodiscard]] Dialect dialect(const nb::dict& call) const;
  // The dialect's list of that name, or None.
  [[nodiscard]] nb::handle kept(const nb::dict& call) const;
  void select(Operands& operands, nb::handle blocks, nb::handle block_size, nb::handle tokens) const;
  [[nodiscard]] PlanOptions options(int64_t requests, const nb::dict& plan) const;

  // Converts an option, with errors that name it.
  template <class Value>
  [[nodiscard]] Value get(Value (Arguments::*convert)(Name, nb::handle) const, const nb::dict& options,
                          const char* name) const {
    return (this->*convert)(name, option(options, name));
  }

 private:
  [[noreturn]] void refuse_type(Name name, const char* expected, nb::handle object) const;
  [[nodiscard]] std::size_t index_among(Name name, nb::handle object,
                                        std::span<const std::string_view> names) const;
  [[nodiscard]] Scale scale(Name name, nb::handle object) const;
  [[nodiscard]] KeyTransform key_transform(Name name, nb::handle object) const;
  [[nodiscard]] Shard shard(nb::handle object) const;
  void fold(Name name, Tensor& tensor, int rank, int axis = 0) const;

  Checks checks_;
  bool foreign_ = false;
};

}  // namespace latens::python
