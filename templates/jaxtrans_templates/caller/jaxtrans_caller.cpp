// The one Python extension that calls every compiled kernel.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bound.h"

PYBIND11_MODULE(jaxtrans_caller, module) {
  using namespace caller;
  if (_import_array() < 0) throw py::error_already_set();
  const py::object bound_type = make_bound_type();

  py::class_<Kernel>(module, "Kernel", py::module_local())
      .def(py::init<py::object, std::uintptr_t, const Signature&, const Signature&, std::vector<py::object>,
                    std::size_t, py::tuple, py::object, py::type, bool, std::uintptr_t, Aliases>())
      .def("call", &Kernel::call)
      .def("call_sized", &Kernel::call_sized)
      .def("bind", [bound_type](py::object kernel, py::tuple in_spec, py::object out_spec, py::object fallback) {
        return make_bound(bound_type, std::make_unique<Binding>(kernel, in_spec, out_spec), fallback);
      });
}
