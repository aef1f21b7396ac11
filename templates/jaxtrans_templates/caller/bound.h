// A kernel as a Python callable on pytrees. It uses vectorcall: pybind11's dispatch alone outlasts a small kernel.
#ifndef JAXTRANS_CALLER_BOUND_H
#define JAXTRANS_CALLER_BOUND_H

#include <structmember.h>

#include "tree.h"

namespace caller {

class Binding {
 public:
  Binding(py::object kernel, py::handle in_spec, py::handle out_spec)
      : owner_(std::move(kernel)),
        kernel_(owner_.cast<const Kernel&>()),
        arguments_(parse(in_spec, kernel_.inputs.size(), true)),
        results_(parse(out_spec, kernel_.outputs.size(), false)) {
    kernel_.require_fixed_sizes();
  }

  // The result, or a null object if the arguments do not match.
  py::object try_call(PyObject* const* arguments, std::size_t count) const {
    Call call(kernel_);
    if (!arguments_.flatten_items(arguments, count, call)) return {};
    call.run();
    return results_.unflatten(call);
  }

 private:
  static Tree parse(py::handle spec, std::size_t positions, bool needs_all) {
    std::vector<bool> seen(positions);
    Tree tree(spec, seen);
    if (needs_all && std::count(seen.begin(), seen.end(), false)) throw py::value_error("a position is missing");
    return tree;
  }

  py::object owner_;
  const Kernel& kernel_;
  Tree arguments_, results_;
};

struct Bound {
  PyObject base;
  vectorcallfunc vectorcall;
  Binding* binding;
  PyObject* fallback;
};

inline Bound* as_bound(PyObject* self) { return reinterpret_cast<Bound*>(self); }

inline PyObject* call_bound(PyObject* self, PyObject* const* arguments, std::size_t flagged_count, PyObject* keywords) {
  if (!keywords || PyTuple_GET_SIZE(keywords) == 0) {
    try {
      py::object result = as_bound(self)->binding->try_call(arguments, PyVectorcall_NARGS(flagged_count));
      if (result) return result.release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
      return nullptr;
    }
  }
  return PyObject_Vectorcall(as_bound(self)->fallback, arguments, flagged_count, keywords);
}

// The fallback is usually a method of the object that holds this one, so the garbage collector has to see it.
inline int traverse_bound(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(as_bound(self)->fallback);
  return 0;
}

inline void destroy_bound(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  delete as_bound(self)->binding;
  Py_XDECREF(as_bound(self)->fallback);
  type->tp_free(self);
  Py_DECREF(type);
}

inline py::object make_bound_type() {
  static PyMemberDef members[] = {{"__vectorcalloffset__", T_PYSSIZET, offsetof(Bound, vectorcall), READONLY, nullptr},
                                  {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_traverse, reinterpret_cast<void*>(traverse_bound)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(destroy_bound)},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec = {"jaxtrans_caller.Bound", sizeof(Bound), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                                 Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                             slots};
  return own(PyType_FromSpec(&spec));
}

inline py::object make_bound(py::handle type, std::unique_ptr<Binding> binding, py::object fallback) {
  py::object self = own(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
  Bound* const bound = as_bound(self.ptr());
  bound->vectorcall = call_bound;
  bound->binding = binding.release();
  bound->fallback = fallback.release().ptr();
  return self;
}

}  // namespace caller

#endif
