// Reads one argument, or makes one result, straight through the CPython and NumPy C interfaces.
#ifndef JAXTRANS_CALLER_LEAF_H
#define JAXTRANS_CALLER_LEAF_H

#include <pybind11/pybind11.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <cfloat>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>

#include "pool.h"

namespace caller {

using jt::Buffer;

namespace py = pybind11;

using Shape = std::vector<npy_intp>;
constexpr npy_intp any_size = -1;

// Room for one scalar of any dtype.
struct alignas(16) Scalar {
  unsigned char bytes[16];
};

// Takes over a new reference; null means that Python has set an error.
inline py::object own(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

// The shape and dtype of an argument or result.
class LeafType {
 public:
  LeafType(Shape shape, py::object dtype) : shape_(std::move(shape)), dtype_(std::move(dtype)) {
    if (!PyArray_DescrCheck(dtype_.ptr()) || PyDataType_REFCHK(descr()) || !PyArray_ISNBO(descr()->byteorder) ||
        PyDataType_ISFLEXIBLE(descr()) || item_bytes() > sizeof(Scalar)) {
      throw py::type_error("a kernel takes only numeric dtypes in native byte order");
    }
  }

  const Shape& shape() const { return shape_; }
  bool is_symbolic() const { return std::count(shape_.begin(), shape_.end(), any_size) != 0; }


  bool is_array_like(const LeafType& other) const {
    return !shape_.empty() && shape_ == other.shape_ && PyArray_EquivTypes(descr(), other.descr());
  }

  bool fits(const npy_intp* sizes, std::size_t rank) const {
    const auto same = [](npy_intp expected, npy_intp size) { return expected == size || expected == any_size; };
    return std::equal(shape_.begin(), shape_.end(), sizes, sizes + rank, same);
  }

  // The address of the value's data, or null if the value is not exactly of this type. A scalar is put in `room`.
  const void* read(PyObject* value, Scalar& room) const {
    if (PyArray_CheckExact(value)) return read_array(reinterpret_cast<PyArrayObject*>(value));
    if (!shape_.empty()) return nullptr;
    if (PyFloat_CheckExact(value)) return read_float(PyFloat_AS_DOUBLE(value), room);
    if (Py_TYPE(value) == descr()->typeobj) return scalar_data(value);
    if (PyLong_CheckExact(value)) return read_int(value, room);
    if (PyBool_Check(value) && descr()->type_num == NPY_BOOL) return put(value == Py_True, room);
    return nullptr;
  }

  const void* read(const Py_buffer& view) const {
    const bool same_type = kind_of(view.format) == descr()->kind && view.itemsize == PyDataType_ELSIZE(descr());
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(view.buf) % PyDataType_ALIGNMENT(descr()) == 0;
    // An extension dtype, such as a float8, may report the kind of a built-in one.
    const bool usable = same_type && is_aligned && PyDataType_ISNUMBER(descr()) && PyBuffer_IsContiguous(&view, 'C');
    return usable && fits(view.shape, view.ndim) ? view.buf : nullptr;
  }

  py::object new_array(const Shape& shape) const {
    std::size_t bytes = item_bytes();
    for (const npy_intp size : shape) {
      if (size < 0) throw py::value_error("a result has a negative dimension");
      if (__builtin_mul_overflow(bytes, static_cast<std::size_t>(size), &bytes)) throw std::bad_alloc();
    }
    if (bytes < pooled_bytes) return wrap(shape, nullptr);
    auto buffer = std::make_unique<Buffer>(bytes);
    py::object array = wrap(shape, buffer->data());
    py::object owner = own(PyCapsule_New(buffer.get(), nullptr, [](PyObject* capsule) {
      delete static_cast<Buffer*>(PyCapsule_GetPointer(capsule, nullptr));
    }));
    buffer.release();
    if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), owner.release().ptr()) < 0) {
      throw py::error_already_set();
    }
    return array;
  }

  py::object new_scalar(Scalar& value) const {
    const int number = descr()->type_num;
    if (number != NPY_FLOAT && number != NPY_DOUBLE) return own(PyArray_Scalar(value.bytes, descr(), nullptr));
    py::object scalar = own(descr()->typeobj->tp_alloc(descr()->typeobj, 0));
    if (number == NPY_FLOAT) {
      std::memcpy(scalar_data(scalar.ptr()), value.bytes, sizeof(float));
    } else {
      std::memcpy(scalar_data(scalar.ptr()), value.bytes, sizeof(double));
    }
    return scalar;
  }

 private:
  static constexpr std::size_t pooled_bytes = 16384;

  PyArray_Descr* descr() const { return reinterpret_cast<PyArray_Descr*>(dtype_.ptr()); }
  std::size_t item_bytes() const { return PyDataType_ELSIZE(descr()); }

  // NumPy's letter for the kind of number that a buffer's format stands for, or 0.
  static char kind_of(const char* format) {
    if (*format == '=' || *format == '@') ++format;
    // Each entry is a kind, and then its formats.
    for (const char* entry : {"fefd", "ibhilq", "uBHILQ", "cZ", "b?"}) {
      if (*format && std::strchr(entry + 1, *format)) return *entry;
    }
    return 0;
  }

  // A numeric NumPy scalar keeps its value right after the object header.
  static void* scalar_data(PyObject* scalar) { return scalar + 1; }

  template <class T>
  static const void* put(T value, Scalar& room) {
    return std::memcpy(room.bytes, &value, sizeof value);
  }

  const void* read_array(PyArrayObject* array) const {
    PyArray_Descr* const actual = PyArray_DESCR(array);
    if (actual != descr() && !has_same_meaning(actual)) return nullptr;
    if (!PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO)) return nullptr;
    return fits(PyArray_DIMS(array), PyArray_NDIM(array)) ? PyArray_DATA(array) : nullptr;
  }

  // `long` and `long long` are two dtypes even where they have one size.
  bool has_same_meaning(PyArray_Descr* actual) const {
    if (!PyArray_ISNBO(actual->byteorder)) return false;
    return actual->typeobj == descr()->typeobj || (PyDataType_ISINTEGER(actual) && PyArray_EquivTypes(actual, descr()));
  }

  const void* read_float(double value, Scalar& room) const {
    if (descr()->type_num == NPY_DOUBLE) return put(value, room);
    const bool overflows = std::isfinite(value) && std::fabs(value) > FLT_MAX;
    return descr()->type_num == NPY_FLOAT && !overflows ? put(static_cast<float>(value), room) : nullptr;
  }

  const void* read_int(PyObject* number, Scalar& room) const {
    int overflow = 0;
    const long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
    if (overflow) return nullptr;
    switch (descr()->type_num) {
      case NPY_BYTE: return put_int<npy_byte>(value, room);
      case NPY_UBYTE: return put_int<npy_ubyte>(value, room);
      case NPY_SHORT: return put_int<npy_short>(value, room);
      case NPY_USHORT: return put_int<npy_ushort>(value, room);
      case NPY_INT: return put_int<npy_int>(value, room);
      case NPY_UINT: return put_int<npy_uint>(value, room);
      case NPY_LONG: return put_int<npy_long>(value, room);
      case NPY_ULONG: return put_int<npy_ulong>(value, room);
      case NPY_LONGLONG: return put_int<npy_longlong>(value, room);
      case NPY_ULONGLONG: return put_int<npy_ulonglong>(value, room);
      default: return read_float(static_cast<double>(value), room);
    }
  }

  template <class T>
  static const void* put_int(long long value, Scalar& room) {
    const T narrowed = static_cast<T>(value);
    const bool in_range = static_cast<long long>(narrowed) == value && (std::is_signed_v<T> || value >= 0);
    return in_range ? put(narrowed, room) : nullptr;
  }

  py::object wrap(const Shape& shape, void* data) const {
    Py_INCREF(dtype_.ptr());
    return own(PyArray_NewFromDescr(&PyArray_Type, descr(), static_cast<int>(shape.size()), shape.data(), nullptr, data,
                                    data ? NPY_ARRAY_CARRAY : 0, nullptr));
  }

  Shape shape_;
  py::object dtype_;
};

}  // namespace caller

#endif
