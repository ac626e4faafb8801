// How the API's enumerations are spelled, in errors and in Python.
#pragma once

#include <latens/attention.h>

#include <array>
#include <ostream>
#include <string_view>

namespace latens {

// Each lists its enumeration in order. Format's is in formats/traits.h.
template <class Enum>
inline constexpr std::array<std::string_view, 0> kNames{};
// No operation takes the types after float32. The binding passes them on, for an error to say what came.
template <>
inline constexpr auto kNames<DType> = std::to_array<std::string_view>(
    {"bool", "uint8", "int32", "int64", "float8_e4m3fn", "float16", "bfloat16", "float32", "float64", "int8",
     "int16", "float8_e5m2", "another type"});
template <>
inline constexpr auto kNames<Method> = std::to_array<std::string_view>({"search", "nearest"});
template <>
inline constexpr auto kNames<ScalesAfter> = std::to_array<std::string_view>({"entry", "page"});
template <>
inline constexpr auto kNames<Backend> =
    std::to_array<std::string_view>({"auto", "cpu", "portable", "sm90", "sm100"});

template <class Enum>
concept Named = !kNames<Enum>.empty();

template <Named Enum>
constexpr bool is_valid(Enum value) {
  return static_cast<std::size_t>(value) < kNames<Enum>.size();
}

template <Named Enum>
std::ostream& operator<<(std::ostream& stream, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return is_valid(value) ? stream << kNames<Enum>[index] : stream << index;
}

inline std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.type == Device::Type::kCpu ? stream << "cpu" : stream << "cuda:" << device.index;
}

}  // namespace latens
