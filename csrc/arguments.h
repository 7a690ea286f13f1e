// Converts Python's arguments for the bindings. The kernels check no bounds, so anything that could take them out
// of bounds is refused here or when a Program records the operation.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace isoserve {

namespace nb = nanobind;

// This type names no dtype, because nanobind would then convert other dtypes in silence.
// A strided array is copied.
template <int Dimensions>
using Array = nb::ndarray<nb::ro, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
template <int Dimensions>
using MaybeArray = std::optional<Array<Dimensions>>;

template <class T, int Dimensions>
const T* data_of(const Array<Dimensions>& array) {
  if (array.dtype() != nb::dtype<T>()) throw nb::type_error("an array has the wrong dtype");
  return static_cast<const T*>(array.data());
}

template <class T>
std::vector<T> to_vector(const MaybeArray<1>& array) {
  if (!array) return {};
  const T* data = data_of<T, 1>(*array);
  return {data, data + array->size()};
}

template <class T>
void read_field(nb::handle object, const char* name, T& field) {
  if (!nb::try_cast(nb::getattr(object, name), field))
    throw nb::type_error(nb::str("{} has the wrong type").format(name).c_str());
}

// Reads a field that is a float32 vector or None.
inline std::vector<float> vector_field(nb::handle object, const char* name) {
  MaybeArray<1> array;
  read_field(object, name, array);
  return to_vector<float>(array);
}

// Converts Python's Norm, or None.
inline Norm to_norm(nb::handle norm) {
  if (norm.is_none()) return {};
  std::vector<float> weight = vector_field(norm, "weight"), bias = vector_field(norm, "bias");
  float epsilon;
  bool centered;
  read_field(norm, "epsilon", epsilon), read_field(norm, "centered", centered);
  require(!weight.empty() && weight.size() <= kWidest && (bias.empty() || bias.size() == weight.size()),
          "the norm's width is out of range");
  return {weight, epsilon, centered, bias};
}

// Converts Python's Collective.
inline Collective to_collective(nb::handle object) {
  Collective collective;
  read_field(object, "widest", collective.widest), read_field(object, "overlays", collective.overlays);
  for (auto [name, routes] : {std::pair("sends", &collective.sends), {"receives", &collective.receives}}) {
    std::vector<std::tuple<int, int, int>> listed;
    read_field(object, name, listed);
    for (auto [peer, column, width] : listed) routes->push_back({peer, column, width});
  }
  return collective;
}

// Keeps alive the Python objects that T points to.
// nb::keep_alive would take quadratic time over a model's experts.
template <class T>
struct KeepAlive : T {
  using T::T;

  void hold(const auto* object) {
    if (object) held_.push_back(nb::find(object));
  }

  void hold_all(const std::vector<const Matrix*>& matrices) {
    for (const Matrix* matrix : matrices) require(matrix, "a matrix is None"), hold(matrix);
  }

 private:
  std::vector<nb::object> held_;
};

using Factors = KeepAlive<Adapter>;

// Adds the class Program to the module.
void bind_program(nb::module_& module);
// Adds the functions that a vision tower calls.
void bind_tower(nb::module_& module);

}  // namespace isoserve
