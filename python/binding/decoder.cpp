#include "decoder.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "model/decoder.h"
#include "weights.h"

namespace latens::python {
namespace {

constexpr const char* kOperation = "decoder";

model::Layer layer_of(nb::handle layer, nb::handle cache) {
  const Arguments arguments(kOperation);
  const auto vector = [&](const char* name) { return arguments.optional_tensor(name, layer.attr(name)); };
  const auto projection = [&](const char* name) {
    const nb::object pair = layer.attr(name);
    return model::Projection{matrix_of(kOperation, name, pair.attr("weight")),
                             arguments.optional_tensor("bias", pair.attr("bias"))};
  };
  const nb::object window = layer.attr("window");
  return {vector("attention_gain"),
          projection("qkv"),
          vector("query_gain"),
          vector("key_gain"),
          projection("output"),
          vector("mlp_gain"),
          projection("gate_up"),
          projection("down"),
          std::get<KVCache>(arguments.cache(cache)),
          window.is_none() ? std::nullopt : std::optional(arguments.integer("window", window))};
}

model::Network network_of(nb::handle network, const nb::tuple& caches, nb::handle method) {
  const Arguments arguments(kOperation);
  const nb::object config = network.attr("config");
  std::vector<model::Layer> layers;
  for (const nb::handle layer : network.attr("layers")) {
    layers.push_back(layer_of(layer, caches[layers.size()]));
  }
  return {arguments.tensor("embedding", network.attr("embedding")),
          std::move(layers),
          arguments.tensor("final_gain", network.attr("final_gain")),
          matrix_of(kOperation, "head", network.attr("head")),
          arguments.tensor("frequencies", network.attr("frequencies")),
          arguments.number("amplitude", config.attr("amplitude")),
          arguments.number("epsilon", config.attr("epsilon")),
          arguments.integer("heads", config.attr("heads")),
          arguments.integer("mlp_width", config.attr("mlp_width")),
          arguments.choice<Method>("method", method)};
}

// Keeps alive the tensors that the decoder borrows. The decoder goes first, and waits for its last step.
class OwningDecoder {
 public:
  OwningDecoder(const nb::object& network, const nb::tuple& caches, Any method, int chunk)
      : owned_(nb::make_tuple(network, caches)),
        stream_(follow_torch(Arguments(kOperation).tensor("embedding", network.attr("embedding")).device)),
        decoder_(network_of(network, caches, method), chunk) {
    workspace_ = allocate_beside(network.attr("embedding"), decoder_.workspace_size());
    decoder_.initialize(workspace_in(workspace_), stream_);
  }

  void feed(const std::vector<int>& ids, Any logits) {
    const Tensor out = Arguments(kOperation).optional_tensor("logits", logits);
    const nb::gil_scoped_release release;
    decoder_.feed(ids, out, stream_);
  }

  void observe(const std::vector<int>& ids, Any heads) {
    const Tensor out = Arguments(kOperation).tensor("heads", heads);
    const nb::gil_scoped_release release;
    decoder_.observe(ids, out, stream_);
  }

  void start(int count, float temperature, int top_k, float top_p, uint64_t seed) {
    const rowwise::Sampling sampling{
        temperature, top_k, top_p, {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)}};
    decoder_.start(sampling, count, stream_);
  }

  int next() { return decoder_.next(stream_); }
  [[nodiscard]] std::vector<std::string> kernels() const { return decoder_.kernels(); }
  [[nodiscard]] nb::object workspace() const { return workspace_; }

 private:
  nb::object owned_;
  nb::object workspace_;
  Stream stream_;  // a sequence stays on the stream where it began, as each step needs the last
  model::Decoder decoder_;
};

}  // namespace

void define_decoder(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<OwningDecoder>(module, "Decoder")
      .def(nb::init<const nb::object&, const nb::tuple&, Any, int>())
      .def("feed", &OwningDecoder::feed, nb::arg(), nb::arg().none())
      .def("observe", &OwningDecoder::observe)
      .def("start", &OwningDecoder::start, unlocked)
      .def("next", &OwningDecoder::next, unlocked)
      .def_prop_ro("kernels", &OwningDecoder::kernels)
      .def_prop_ro("workspace", &OwningDecoder::workspace);
}

}  // namespace latens::python
