// What a program's Python module needs to check NumPy arrays, and to make them.
#ifndef JAXTRANS_BINDING_H
#define JAXTRANS_BINDING_H

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <vector>

#include "jaxtrans/interrupt.h"
#include "jaxtrans/kernel.h"

namespace jt::binding {

namespace py = pybind11;
using Shape = std::vector<py::ssize_t>;

inline py::dtype dtype(const char* name) {
  if (std::string(name) == "bfloat16") py::module_::import("ml_dtypes");
  return py::dtype(name);
}

// A value converts to its own kind or a later one.
inline int kind_order(const py::dtype& type) {
  switch (type.kind()) {
    case 'b': return 0;
    case 'i': case 'u': return 1;
    case 'f': return 2;
    case 'c': return 3;
    default: return py::str(type).cast<std::string>() == "bfloat16" ? 2 : 4;
  }
}

// One argument, as a contiguous array of the program's dtype.
class Input {
 public:
  Input(const py::object& value, const char* label, const char* type_name, const char* dtype_name)
      : label_(label), type_name_(type_name), array_(py::array::ensure(value)) {
    if (!array_) throw py::type_error(problem("is not an array"));
    const py::dtype wanted = dtype(dtype_name);
    constexpr int layout = py::array::c_style | py::detail::npy_api::NPY_ARRAY_ALIGNED_;
    if (!array_.dtype().equal(wanted)) {
      if (kind_order(array_.dtype()) > kind_order(wanted)) {
        throw py::type_error(problem("has the dtype " + py::str(array_.dtype()).cast<std::string>()));
      }
      const py::array converted = array_.attr("astype")(wanted);
      if (kind_order(wanted) == 1 && !py::module_::import("numpy").attr("array_equal")(array_, converted).cast<bool>()) {
        throw py::value_error(problem("holds a value that is out of range"));
      }
      array_ = converted;
    }
    if ((array_.flags() & layout) != layout) array_ = array_.attr("copy")("C");
  }

  Index extent(int axis) const {
    require(axis < array_.ndim());
    return array_.shape(axis);
  }

  void require(bool fits) const {
    if (!fits) throw py::value_error(problem("has the shape " + py::str(array_.attr("shape")).cast<std::string>()));
  }

  const void* data(const Shape& shape) const {
    require(shape == Shape(array_.shape(), array_.shape() + array_.ndim()));
    return array_.data();
  }

 private:
  std::string problem(const std::string& what) const {
    return label_ + (" " + what) + ", but the program takes " + type_name_;
  }

  const char* label_;
  const char* type_name_;
  py::array array_;
};

inline py::array output(const char* dtype_name, const Shape& shape) { return py::array(dtype(dtype_name), shape); }

// An array, or a NumPy scalar if it has no axes.
inline py::object result(const py::array& array) { return array.ndim() ? py::object(array) : array[py::tuple()]; }

inline py::dict dict(const py::tuple& pairs) { return py::dict(py::object(pairs)); }

using Entry = int(const void* const*, void* const*, const int64_t*, void*);

inline void call(Entry* entry, const char* (*message)(int), size_t workspace_bytes,
                 const std::vector<const void*>& inputs, std::vector<py::array>& outputs,
                 const std::vector<int64_t>& sizes) {
  std::vector<void*> pointers;
  for (py::array& array : outputs) pointers.push_back(array.mutable_data());
  const std::unique_ptr<char[]> workspace(new char[workspace_bytes]);
  const auto run = [&] { return entry(inputs.data(), pointers.data(), sizes.data(), workspace.get()); };
  if (const int status = interrupt::run(jaxtrans_watch, run)) {
    throw std::runtime_error(message(status) ? message(status) : "failed with status " + std::to_string(status));
  }
}

}  // namespace jt::binding

#endif  // JAXTRANS_BINDING_H
