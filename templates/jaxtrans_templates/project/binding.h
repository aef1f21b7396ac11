// What a program's Python module needs to check NumPy arrays, and to make them.
#ifndef JAXTRANS_BINDING_H
#define JAXTRANS_BINDING_H

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <vector>

#include "jaxtrans/buffer.h"
#include "jaxtrans/interrupt.h"
#include "jaxtrans/kernel.h"
#include "jaxtrans/overlap.h"

namespace jt::binding {

namespace py = pybind11;
using Shape = std::vector<py::ssize_t>;

#ifdef JAXTRANS_COLUMN_MAJOR
constexpr bool is_column_major = true;
#else
constexpr bool is_column_major = false;
#endif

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

inline std::string text(const py::handle& value) { return py::str(value).cast<std::string>(); }

inline std::string text(const Shape& shape) {
  py::list lengths;
  for (const py::ssize_t length : shape) lengths.append(length);
  return text(py::tuple(py::object(lengths)));
}

inline std::string type_of(const py::handle& value) { return text(py::type::handle_of(value).attr("__name__")); }

inline void require_items(const py::object& value, const char* label, size_t count) {
  if (!PySequence_Check(value.ptr())) {
    throw py::type_error(label + (" is of type " + type_of(value)) + ", but the program takes a list or tuple");
  }
  if (py::len(value) != count) {
    throw py::value_error(label + (" has " + std::to_string(py::len(value))) + " items, but the program takes " +
                          std::to_string(count));
  }
}

inline void require_keys(const py::object& value, const char* label, const py::tuple& keys) {
  if (!py::hasattr(value, "keys")) {
    throw py::type_error(label + (" is of type " + type_of(value)) + ", but the program takes a dict");
  }
  bool fits = py::len(value) == keys.size();
  for (const py::handle key : keys) fits = fits && value.contains(key);
  if (!fits) {
    throw py::value_error(label + (" has the keys " + text(py::list(value))) + ", but the program takes " +
                          text(py::list(py::object(keys))));
  }
}

inline void require_sizes(int status, const char* (*message)(int), const char* names, const Shape& sizes) {
  if (status == 0) return;
  const std::string values = sizes.size() == 1 ? std::to_string(sizes[0]) : text(sizes);
  throw py::value_error(message(status) + (", but the arguments have " + std::string(names)) + " = " + values);
}

// One argument, as a contiguous array of the program's dtype.
class Input {
 public:
  Input(const py::object& value, const char* label, const char* type_name, const char* dtype_name)
      : label_(label), type_name_(type_name), array_(py::array::ensure(value)) {
    if (!array_) throw py::type_error(problem("is not an array"));
    const bool is_subclass = !value.is(array_) && py::isinstance<py::array>(value);
    if (is_subclass && py::isinstance(value, py::module_::import("numpy.ma").attr("MaskedArray"))) {
      throw py::type_error(problem("is a masked array (.filled() gives a plain one)"));
    }
    const py::dtype wanted = dtype(dtype_name);
    if (!array_.dtype().equal(wanted)) convert(wanted, PyLong_Check(value.ptr()));
    constexpr int order = is_column_major ? py::array::f_style : py::array::c_style;
    constexpr int layout = order | py::detail::npy_api::NPY_ARRAY_ALIGNED_;
    if ((array_.flags() & layout) != layout) array_ = array_.attr("copy")(is_column_major ? "F" : "C");
  }

  Index extent(int axis) const {
    require(axis < array_.ndim());
    return array_.shape(axis);
  }

  void require(bool fits) const {
    if (!fits) throw py::value_error(problem("has the shape " + text(shape())));
  }

  void require_shape(const Shape& wanted) const {
    if (wanted == shape()) return;
    throw py::value_error(problem("has the shape " + text(shape())) + ", of the shape " + text(wanted));
  }

  const void* data() const { return array_.data(); }
  const py::array& array() const { return array_; }

 private:
  Shape shape() const { return Shape(array_.shape(), array_.shape() + array_.ndim()); }

  // NumPy holds a Python int of more than 64 bits as an object.
  void convert(const py::dtype& wanted, bool is_python_int) {
    const int order = is_python_int && array_.dtype().kind() == 'O' ? 1 : kind_order(array_.dtype());
    if (order > kind_order(wanted)) throw py::type_error(problem("has the dtype " + text(array_.dtype())));
    if (kind_order(wanted) == 1 && array_.size() > 0) {
      const py::object limits = py::module_::import("numpy").attr("iinfo")(wanted);
      for (const char* end : {"min", "max"}) {
        const py::int_ extreme(array_.attr(end)());
        if (extreme < py::int_(limits.attr("min")) || extreme > py::int_(limits.attr("max"))) {
          throw py::value_error(problem("holds " + text(extreme) + ", which is out of range"));
        }
      }
    }
    array_ = array_.attr("astype")(wanted);
  }

  std::string problem(const std::string& what) const {
    return label_ + (" " + what) + ", but the program takes " + type_name_;
  }

  const char* label_;
  const char* type_name_;
  py::array array_;
};

// A large result is recycled once it is dropped, because fresh memory costs a page fault every 4 KB.
inline py::array by_rows(const char* dtype_name, const Shape& shape) {
  const py::dtype type = dtype(dtype_name);
  size_t bytes = size_t(type.itemsize());
  for (const py::ssize_t length : shape) bytes *= size_t(length);
  if (bytes < 16384) return py::array(type, shape);
  auto buffer = std::make_unique<Buffer>(bytes);
  const py::capsule owner(buffer.get(), [](void* dropped) { delete static_cast<Buffer*>(dropped); });
  return py::array(type, shape, buffer.release()->data(), owner);
}

inline py::array output(const char* dtype_name, const Shape& shape) {
  if (!is_column_major) return by_rows(dtype_name, shape);
  return by_rows(dtype_name, Shape(shape.rbegin(), shape.rend())).attr("T");
}

// The results that take the memory of donated arguments.
class Donations {
 public:
  explicit Donations(const std::vector<Input>& inputs) : inputs_(inputs) {
    std::vector<Extent> extents;
    for (const Input& input : inputs) extents.emplace_back(input.data(), size_t(input.array().nbytes()));
    is_shared_ = overlapping(extents);
  }

  // The argument itself, if it may be written to and no other overlaps it. The program copies any other.
  py::array output(size_t position, const char* dtype_name, const Shape& shape) const {
    const py::array& array = inputs_[position].array();
    return array.writeable() && !is_shared_[position] ? array : binding::output(dtype_name, shape);
  }

 private:
  const std::vector<Input>& inputs_;
  std::vector<bool> is_shared_;
};

[[maybe_unused]] static py::handle own_module;

// The weights file beside the module. It is read and prepared in the first call, since Python says where a module is
// only after import.
class Weights {
 public:
  using Reader = int(const char* path, void** weights);
  using Preparer = int(const void* weights, void* prepared);

  // The stored programs of an earlier release, which may share this header, prepare nothing.
  Weights(const char* name, Reader* read, const char* (*message)(int), size_t (*prepared_bytes)() = nullptr,
          Preparer* prepare = nullptr)
      : name_(name), read_(read), message_(message), prepared_bytes_(prepared_bytes), prepare_(prepare) {}

  const void* data() {
    if (data_) return data_;
    const py::object path =
        py::module_::import("pathlib").attr("Path")(own_module.attr("__file__")).attr("with_name")(name_);
    const std::string encoded = py::module_::import("os").attr("fsencode")(path).cast<std::string>();
    // Another thread may have come here while Python ran.
    if (const int status = data_ ? 0 : load(encoded.c_str())) {
      throw std::runtime_error("cannot use " + text(path) + ": " + message_(status));
    }
    return data_;
  }

 private:
  int load(const char* path) {
    if (!prepare_) return read_(path, &data_);
    auto prepared = std::make_unique<Buffer>(prepared_bytes_());
    void* stored = nullptr;
    int status = read_(path, &stored);
    if (status == 0) status = prepare_(stored, prepared->data());
    free(stored);
    if (status == 0) data_ = prepared.release()->data();
    return status;
  }

  const char* name_;
  Reader* read_;
  const char* (*message_)(int);
  size_t (*prepared_bytes_)();
  Preparer* prepare_;
  // Never freed, since a call on another thread may outlive static objects.
  void* data_ = nullptr;
};

// An array, or a NumPy scalar if it has no axes.
inline py::object result(const py::array& array) { return array.ndim() ? py::object(array) : array[py::tuple()]; }

inline py::dict dict(const py::tuple& pairs) { return py::dict(py::object(pairs)); }

using Entry = int(const void* const*, void* const*, const int64_t*, void*);

inline void call(Entry* entry, const char* (*message)(int), size_t workspace_bytes,
                 const std::vector<const void*>& inputs, std::vector<py::array>& outputs,
                 const std::vector<int64_t>& sizes, bool has_donations = false) {
  std::vector<void*> pointers;
  for (py::array& array : outputs) pointers.push_back(array.mutable_data());
  const Buffer workspace(workspace_bytes);
  const auto run = [&] { return entry(inputs.data(), pointers.data(), sizes.data(), workspace.data()); };
  if (const int status = interrupt::run(jaxtrans_watch, run, !has_donations)) {
    throw std::runtime_error(message(status) ? message(status) : "failed with status " + std::to_string(status));
  }
}

}  // namespace jt::binding

#endif  // JAXTRANS_BINDING_H
