// The table of cache formats, for python/latens/_formats.py.
#include "formats.h"

#include <nanobind/stl/string_view.h>

#include "formats/traits.h"

namespace latens::python {

void define_formats(nanobind::module_& module) {
  const auto dtype_name = [](DType FormatTraits::* field) {
    return [field](const FormatTraits& self) { return kNames<DType>.at(static_cast<size_t>(self.*field)); };
  };
  nanobind::class_<FormatTraits>(module, "FormatTraits")
      .def_ro("name", &FormatTraits::name)
      .def_prop_ro("dtype", dtype_name(&FormatTraits::dtype))
      .def_ro("bits", &FormatTraits::bits)
      .def_ro("block", &FormatTraits::block)
      .def_prop_ro("scale_dtype", dtype_name(&FormatTraits::scale_dtype))
      .def_ro("keys_only", &FormatTraits::keys_only)
      .def_ro("index_only", &FormatTraits::index_only);
  nanobind::list formats;
  for (int i = 0; i < kNamedFormatCount; ++i) formats.append(traits_of(static_cast<Format>(i)));
  module.attr("formats") = formats;
}

}  // namespace latens::python
