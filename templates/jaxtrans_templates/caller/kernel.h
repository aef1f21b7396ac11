// A loaded kernel, and the state of one call to it.
#ifndef JAXTRANS_CALLER_KERNEL_H
#define JAXTRANS_CALLER_KERNEL_H

#include "interrupt.h"
#include "leaf.h"
#include "overlap.h"

namespace caller {

using Entry = int (*)(const void* const* inputs, void* const* outputs, const std::int64_t* dims, void* workspace);
using Signature = std::vector<std::pair<Shape, py::object>>;
// The position of a result, and that of the argument whose memory it may take.
using Aliases = std::vector<std::pair<std::size_t, std::size_t>>;

struct Kernel {
  Kernel(py::object library, std::uintptr_t address, const Signature& input_types, const Signature& output_types,
         std::vector<py::object> weights, std::size_t workspace_bytes, py::tuple messages, py::object error_type,
         py::type jax_array_type, bool release_gil, std::uintptr_t watch_address, Aliases aliases)
      : library(std::move(library)),
        entry(reinterpret_cast<Entry>(address)),
        weights(std::move(weights)),
        workspace_bytes(workspace_bytes),
        messages(std::move(messages)),
        error_type(std::move(error_type)),
        jax_array_type(std::move(jax_array_type)),
        release_gil(release_gil),
        watch(reinterpret_cast<jt::interrupt::Watch*>(watch_address)),
        aliases(std::move(aliases)) {
    for (const auto& [shape, dtype] : input_types) inputs.emplace_back(shape, dtype);
    for (const auto& [shape, dtype] : output_types) outputs.emplace_back(shape, dtype);
    for (const py::object& weight : this->weights) {
      if (!PyArray_Check(weight.ptr())) throw py::type_error("a weight must be a NumPy array");
    }
    for (const auto& [result, argument] : this->aliases) {
      const bool exist = result < outputs.size() && argument < inputs.size();
      if (!exist || !outputs[result].is_array_like(inputs[argument])) {
        throw py::value_error("a result can take the memory only of an array of its own type");
      }
    }
  }

  void require_fixed_sizes() const {
    const auto any_symbolic = [](const std::vector<LeafType>& types) {
      return std::any_of(types.begin(), types.end(), [](const LeafType& type) { return type.is_symbolic(); });
    };
    if (any_symbolic(inputs) || any_symbolic(outputs)) throw py::value_error("symbolic dimensions need call_sized");
  }

  // None if the leaves are not exactly what the kernel takes.
  py::object call(const py::tuple& leaves) const;
  py::tuple call_sized(const py::tuple& leaves, const std::vector<std::int64_t>& dims,
                       const std::vector<Shape>& output_shapes, std::size_t bytes) const;

  py::object library;  // keeps the entry loaded
  Entry entry;
  std::vector<LeafType> inputs, outputs;
  std::vector<py::object> weights;
  std::size_t workspace_bytes;
  py::tuple messages;
  py::object error_type;
  py::type jax_array_type;
  bool release_gil;
  jt::interrupt::Watch* watch;  // null if the kernel has no while loop
  Aliases aliases;
};

// An uninitialized array that is on the stack when it is short.
template <class T>
class SmallArray {
 public:
  explicit SmallArray(std::size_t size) : heap_(size > inline_size ? new T[size] : nullptr) {}
  SmallArray(const SmallArray&) = delete;
  SmallArray& operator=(const SmallArray&) = delete;

  T* data() { return data_; }
  T& operator[](std::size_t index) { return data_[index]; }

 private:
  static constexpr std::size_t inline_size = 64;
  T inline_[inline_size];
  std::unique_ptr<T[]> heap_;
  T* const data_ = heap_ ? heap_.get() : inline_;
};

// One call: set every input, run, then take the results.
class Call {
 public:
  explicit Call(const Kernel& kernel)
      : kernel_(kernel),
        inputs_(kernel.inputs.size() + kernel.weights.size()),
        sources_(kernel.inputs.size()),
        outputs_(kernel.outputs.size()),
        results_(kernel.outputs.size()),
        scalars_(kernel.inputs.size() + kernel.outputs.size()),
        held_(kernel.inputs.size() + kernel.outputs.size()) {}

  ~Call() {
    for (std::size_t i = 0; i < held_count_; ++i) Py_DECREF(held_[i]);
  }

  // False if the value is not exactly what the kernel takes.
  bool set_input(std::size_t position, PyObject* value) {
    inputs_[position] = kernel_.inputs[position].read(value, scalars_[position]);
    if (!inputs_[position]) return set_jax_input(position, value);
    // Another thread may drop the value from its list or dict while the kernel runs.
    sources_[position] = hold(Py_NewRef(value));
    return true;
  }

  bool set_inputs(const py::tuple& leaves) {
    if (leaves.size() != kernel_.inputs.size()) return false;
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      if (!set_input(i, leaves[i].ptr())) return false;
    }
    return true;
  }

  void run() { run(nullptr, nullptr, kernel_.workspace_bytes); }

  void run(const std::int64_t* dims, const Shape* output_shapes, std::size_t workspace_bytes) {
    for (std::size_t i = 0; i < kernel_.weights.size(); ++i) {
      inputs_[kernel_.inputs.size() + i] = array_data(kernel_.weights[i].ptr());
    }
    std::fill_n(results_.data(), kernel_.outputs.size(), nullptr);
    const bool is_in_place = !kernel_.aliases.empty() && take_donated(output_shapes);
    for (std::size_t i = 0; i < kernel_.outputs.size(); ++i) {
      const LeafType& type = kernel_.outputs[i];
      const Shape& shape = output_shapes ? output_shapes[i] : type.shape();
      if (!results_[i] && !shape.empty()) results_[i] = hold(type.new_array(shape).release().ptr());
      outputs_[i] = results_[i] ? array_data(results_[i]) : output_scalar(i).bytes;
    }
    const Buffer workspace(workspace_bytes);
    const auto call = [&] { return kernel_.entry(inputs_.data(), outputs_.data(), dims, workspace.data()); };
    PyThreadState* const thread = kernel_.release_gil && !kernel_.watch ? PyEval_SaveThread() : nullptr;
    const int status = kernel_.watch ? jt::interrupt::run(kernel_.watch, call, !is_in_place) : call();
    if (thread) PyEval_RestoreThread(thread);
    if (status != 0) raise(status);
  }

  py::object result(std::size_t position) {
    if (results_[position]) return py::reinterpret_borrow<py::object>(results_[position]);
    return kernel_.outputs[position].new_scalar(output_scalar(position));
  }

  py::tuple results() {
    py::tuple all(kernel_.outputs.size());
    for (std::size_t i = 0; i < kernel_.outputs.size(); ++i) all[i] = result(i);
    return all;
  }

 private:
  static void* array_data(PyObject* array) { return PyArray_DATA(reinterpret_cast<PyArrayObject*>(array)); }
  Scalar& output_scalar(std::size_t position) { return scalars_[kernel_.inputs.size() + position]; }
  PyObject* hold(PyObject* owned) { return held_[held_count_++] = owned; }

  // Makes a result of each donated NumPy array that may be written to, and that no other argument overlaps. The
  // kernel copies the others. Returns whether there is any.
  bool take_donated(const Shape* output_shapes) {
    std::vector<jt::Extent> extents;
    extents.reserve(kernel_.inputs.size());
    for (std::size_t i = 0; i < kernel_.inputs.size(); ++i) extents.emplace_back(inputs_[i], bytes_of(sources_[i]));
    const std::vector<bool> is_shared = jt::overlapping(extents);
    bool has_taken = false;
    for (const auto& [result, argument] : kernel_.aliases) {
      if (is_shared[argument] || !PyArray_CheckExact(sources_[argument])) continue;
      auto* const array = reinterpret_cast<PyArrayObject*>(sources_[argument]);
      const Shape& shape = output_shapes ? output_shapes[result] : kernel_.outputs[result].shape();
      if (PyArray_ISWRITEABLE(array) && std::equal(shape.begin(), shape.end(), PyArray_DIMS(array))) {
        results_[result] = sources_[argument];
        has_taken = true;
      }
    }
    return has_taken;
  }

  // None for a scalar, which has memory of its own.
  static std::size_t bytes_of(PyObject* source) {
    if (PyArray_CheckExact(source)) return PyArray_NBYTES(reinterpret_cast<PyArrayObject*>(source));
    return PyMemoryView_Check(source) ? PyMemoryView_GET_BUFFER(source)->len : 0;
  }

  // A view waits for the array to be computed, and keeps its memory alive even if the array is deleted or donated.
  bool set_jax_input(std::size_t position, PyObject* value) {
    if (!PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(kernel_.jax_array_type.ptr()))) return false;
    const auto alive = py::reinterpret_borrow<py::object>(value);
    PyObject* const view = PyMemoryView_FromObject(value);
    if (!view) {  // A tracer, bfloat16, or an array that is sharded or not on the CPU.
      if (!PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
      PyErr_Clear();
      return false;
    }
    sources_[position] = hold(view);
    inputs_[position] = kernel_.inputs[position].read(*PyMemoryView_GET_BUFFER(view));
    return inputs_[position] != nullptr;
  }

  [[noreturn]] void raise(int status) const {
    if (status > 0 && static_cast<std::size_t>(status) <= kernel_.messages.size()) {
      PyErr_SetObject(kernel_.error_type.ptr(), kernel_.messages[status - 1].ptr());
    } else {
      PyErr_Format(kernel_.error_type.ptr(), "the compiled program failed with status %d", status);
    }
    throw py::error_already_set();
  }

  const Kernel& kernel_;
  SmallArray<const void*> inputs_;
  SmallArray<PyObject*> sources_;  // what each argument was read from
  SmallArray<void*> outputs_;
  SmallArray<PyObject*> results_;  // null for a scalar
  SmallArray<Scalar> scalars_;
  SmallArray<PyObject*> held_;
  std::size_t held_count_ = 0;
};

inline py::object Kernel::call(const py::tuple& leaves) const {
  require_fixed_sizes();
  Call call(*this);
  if (!call.set_inputs(leaves)) return py::none();
  call.run();
  return call.results();
}

inline py::tuple Kernel::call_sized(const py::tuple& leaves, const std::vector<std::int64_t>& dims,
                                    const std::vector<Shape>& output_shapes, std::size_t bytes) const {
  const auto fits = [](const LeafType& type, const Shape& shape) { return type.fits(shape.data(), shape.size()); };
  if (!std::equal(outputs.begin(), outputs.end(), output_shapes.begin(), output_shapes.end(), fits)) {
    throw py::value_error("the output shapes do not fit the kernel");
  }
  Call call(*this);
  if (!call.set_inputs(leaves)) throw py::type_error("the arrays do not fit the kernel");
  call.run(dims.data(), output_shapes.data(), bytes);
  return call.results();
}

}  // namespace caller

#endif
