// The structure of a pytree of plain containers, whose leaves are positions in a kernel's inputs or outputs.
#ifndef JAXTRANS_CALLER_TREE_H
#define JAXTRANS_CALLER_TREE_H

#include "kernel.h"

namespace caller {

class Tree {
 public:
  // `seen` has a place for each position, and records those that the spec uses.
  Tree(py::handle spec, std::vector<bool>& seen) {
    if (spec.is_none()) {
      kind_ = Kind::none;
    } else if (PyLong_CheckExact(spec.ptr())) {
      kind_ = Kind::leaf;
      position_ = PyLong_AsSize_t(spec.ptr());
      PyErr_Clear();  // A negative position is now a huge one.
      if (position_ >= seen.size() || seen[position_]) throw py::value_error("a position is out of range or repeated");
      seen[position_] = true;
    } else if (PyDict_CheckExact(spec.ptr())) {
      kind_ = Kind::dict;
      for (const auto [key, child] : py::reinterpret_borrow<py::dict>(spec)) {
        keys_.push_back(py::reinterpret_borrow<py::object>(key));
        children_.emplace_back(child, seen);
      }
    } else if (PyTuple_CheckExact(spec.ptr()) || PyList_CheckExact(spec.ptr())) {
      kind_ = PyTuple_CheckExact(spec.ptr()) ? Kind::tuple : Kind::list;
      for (const py::handle child : spec) children_.emplace_back(child, seen);
    } else {
      throw py::type_error("a spec holds only dicts, lists, tuples, None and positions");
    }
  }

  // Hands the leaves of a tuple's items to `call`; false if anything differs from the spec.
  bool flatten_items(PyObject* const* items, std::size_t count, Call& call) const {
    if (count != children_.size()) return false;
    for (std::size_t i = 0; i < count; ++i) {
      if (!children_[i].flatten(items[i], call)) return false;
    }
    return true;
  }

  py::object unflatten(Call& call) const { return kind_ == Kind::leaf ? call.result(position_) : new_container(call); }

 private:
  enum class Kind { none, leaf, tuple, list, dict };

  bool flatten(PyObject* value, Call& call) const {
    return kind_ == Kind::leaf ? call.set_input(position_, value) : flatten_container(value, call);
  }

  bool flatten_container(PyObject* value, Call& call) const {
    // Comparing keys can run Python code, which may change or drop any container on the way here.
    const auto alive = py::reinterpret_borrow<py::object>(value);
    switch (kind_) {
      case Kind::tuple:
        return PyTuple_CheckExact(value) && flatten_items(PySequence_Fast_ITEMS(value), PyTuple_GET_SIZE(value), call);
      case Kind::list: return PyList_CheckExact(value) && flatten_list(value, call);
      case Kind::dict: return PyDict_CheckExact(value) && flatten_dict(value, call);
      default: return value == Py_None;
    }
  }

  bool flatten_list(PyObject* list, Call& call) const {
    const auto count = static_cast<Py_ssize_t>(children_.size());
    for (Py_ssize_t i = 0; PyList_GET_SIZE(list) == count; ++i) {
      if (i == count) return true;
      if (!children_[i].flatten(PyList_GET_ITEM(list, i), call)) break;
    }
    return false;
  }

  bool flatten_dict(PyObject* dict, Call& call) const {
    if (static_cast<std::size_t>(PyDict_GET_SIZE(dict)) != keys_.size()) return false;
    for (std::size_t i = 0; i < keys_.size(); ++i) {
      PyObject* const item = PyDict_GetItemWithError(dict, keys_[i].ptr());
      if (!item && PyErr_Occurred()) throw py::error_already_set();
      if (!item || !children_[i].flatten(item, call)) return false;
    }
    return true;
  }

  py::object new_container(Call& call) const {
    if (kind_ == Kind::none) return py::none();
    if (kind_ == Kind::dict) {
      py::dict dict;
      for (std::size_t i = 0; i < keys_.size(); ++i) dict[keys_[i]] = children_[i].unflatten(call);
      return std::move(dict);
    }
    const auto count = static_cast<Py_ssize_t>(children_.size());
    py::object sequence = own(kind_ == Kind::tuple ? PyTuple_New(count) : PyList_New(count));
    PyObject** const items = PySequence_Fast_ITEMS(sequence.ptr());
    for (Py_ssize_t i = 0; i < count; ++i) items[i] = children_[i].unflatten(call).release().ptr();
    return sequence;
  }

  Kind kind_;
  std::size_t position_ = 0;
  std::vector<Tree> children_;
  std::vector<py::object> keys_;
};

}  // namespace caller

#endif
