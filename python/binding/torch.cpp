#include "torch.h"

#include <nanobind/ndarray.h>
#include <omp.h>

#include <algorithm>
#include <string>
#include <unordered_map>

namespace latens::python {
namespace {

namespace dlpack = nb::dlpack;

// The GPU of tests/emulator has the host's memory.
#ifdef LATENS_EMULATOR
constexpr Device kHost = Device::cuda();
#else
constexpr Device kHost = Device::cpu();
#endif

// DLPack's table of C functions, in major version 1. Each returns 0, or sets a Python exception.
struct Exchange {
  uint32_t major_version;
  uint32_t minor_version;
  const void* older_table;
  std::array<const void*, 3> owning_functions;
  int (*view)(void* object, dlpack::dltensor* tensor);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

// These references are never dropped, as the interpreter is gone by the time that statics are destroyed.
struct Torch {
  nb::handle module;
  nb::handle tensor_class;
  nb::handle uint8;
  const Exchange* exchange = nullptr;  // null before torch 2.11
};
Torch torch;

DType dtype_of(dlpack::dtype type) {
  using enum dlpack::dtype_code;
  constexpr auto of = [](dlpack::dtype_code code, uint8_t bits) {
    return dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  // In the order of kNames<DType>, whose last name stands for all that are not found.
  constexpr std::array kTypes{of(Bool, 8),          of(UInt, 8),   of(Int, 32),    of(Int, 64),
                              of(Float8_E4M3FN, 8), of(Float, 16), of(Bfloat, 16), of(Float, 32),
                              of(Float, 64),        of(Int, 8),    of(Int, 16),    of(Float8_E5M2, 8)};
  static_assert(kTypes.size() + 1 == kNames<DType>.size());
  return static_cast<DType>(std::ranges::find(kTypes, type) - kTypes.begin());
}

std::string attribute_text(nb::handle object, const char* attribute) {
  return nb::str(nb::handle(object.attr(attribute))).c_str();
}

[[noreturn]] void refuse_device(const Checks& checks, Name name, nb::handle object) {
  checks.fail(Error::Kind::kValue, name, " must be a strided tensor on a cpu or cuda device, got ",
              attribute_text(object, "layout"), " on ", attribute_text(object, "device"));
}

Tensor convert(const Checks& checks, Name name, nb::handle object, const dlpack::dltensor& from) {
  const int32_t type = from.device.device_type;
  const bool cuda = type == nb::device::cuda::value;
  if (!cuda && type != nb::device::cpu::value && type != nb::device::cuda_host::value) {
    refuse_device(checks, name, object);
  }
  checks.require(from.ndim <= Tensor::kMaxRank, name, " must have at most 4 axes, got ", from.ndim);

  Tensor tensor;
  tensor.data = static_cast<std::byte*>(from.data) + from.byte_offset;
  tensor.dtype = dtype_of(from.dtype);
  tensor.device = cuda ? Device::cuda(from.device.device_id) : kHost;
  tensor.rank = from.ndim;
  std::copy_n(from.shape, from.ndim, tensor.shape.begin());
  std::copy_n(from.strides, from.ndim, tensor.strides.begin());
  return tensor;
}

// The slower way, for a torch without the table. Those versions export no 8-bit float.
Tensor view_through_capsule(const Checks& checks, Name name, nb::handle object) {
  const bool e4m3 = nb::handle(object.attr("dtype")).is(torch.module.attr("float8_e4m3fn"));
  const nb::object exported = e4m3 ? object.attr("view")(torch.uint8) : nb::borrow(object);
  const nb::capsule capsule = nb::cast<nb::capsule>(torch.module.attr("to_dlpack")(exported));
  Tensor tensor =
      convert(checks, name, object, *static_cast<const dlpack::dltensor*>(capsule.data("dltensor")));
  if (e4m3) tensor.dtype = DType::kE4M3;
  return tensor;
}

}  // namespace

void import_torch() {
  torch.module = nb::module_::import_("torch").release();
  torch.tensor_class = nb::getattr(torch.module, "Tensor").release();
  torch.uint8 = nb::getattr(torch.module, "uint8").release();
  const nb::object table = nb::getattr(torch.tensor_class, "__dlpack_c_exchange_api__", nb::none());
  if (!nb::isinstance<nb::capsule>(table)) return;
  const auto* exchange =
      static_cast<const Exchange*>(nb::cast<nb::capsule>(table).data("dlpack_exchange_api"));
  if (exchange->major_version == 1 && exchange->view != nullptr) torch.exchange = exchange;
}

nb::handle interned(const char* literal) {
  static std::unordered_map<const char*, nb::handle> strings;  // guarded by the GIL
  nb::handle& string = strings[literal];
  if (!string) string = PyUnicode_InternFromString(literal);
  return string;
}

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor_class.ptr())) != 0;
}

Tensor view_of_tensor(const Checks& checks, Name name, nb::handle object) {
  try {
    if (torch.exchange == nullptr) return view_through_capsule(checks, name, object);
    dlpack::dltensor exported;
    if (torch.exchange->view(object.ptr(), &exported) != 0) throw nb::python_error();
    return convert(checks, name, object, exported);
  } catch (const nb::python_error&) {  // torch exports no sparse, quantized or meta tensor
    refuse_device(checks, name, object);
  }
}

Stream follow_torch(Device device) {
  if (device.type == kHost.type) {
    omp_set_num_threads(nb::cast<int>(torch.module.attr("get_num_threads")()));
    return nullptr;
  }
  if (torch.exchange == nullptr) {
    return PyLong_AsVoidPtr(
        nb::getattr(torch.module.attr("cuda").attr("current_stream")(device.index), "cuda_stream").ptr());
  }
  Stream stream = nullptr;
  if (torch.exchange->current_stream(nb::device::cuda::value, device.index, &stream) != 0)
    throw nb::python_error();
  return stream;
}

nb::object allocate_beside(nb::handle tensor, std::size_t bytes) {
  return tensor.attr(interned("new_empty"))(bytes, nb::arg("dtype") = torch.uint8);
}

}  // namespace latens::python
