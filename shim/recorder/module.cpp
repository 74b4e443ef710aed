#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "shim/recorder/generator.h"
#include "shim/recorder/python.h"
#include "shim/recorder/recorder.h"
#include "shim/recorder/registration.h"
#include "shim/recorder/storage.h"

namespace py = pybind11;

namespace meshwright {
namespace {

void install(const std::string& ticket, const py::type& parameter_class, std::vector<std::string> framework,
             std::vector<std::string> libraries) {
  configure_python(parameter_class.ptr(), std::move(framework), std::move(libraries));
  Recorder::install(Ticket::parse(ticket));
  register_device();
}

void mark_weight(const at::Tensor& tensor) {
  if (tensor.device().type() == kMesh) cell_of(tensor).mark_weight();
}

}  // namespace

// What takes a tensor or a generator is an op, so that this module needs none of PyTorch's Python bindings.
TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def("mark_weight(Tensor tensor) -> ()", mark_weight);
  library.def("set_default_generator(Generator? generator) -> ()",
              [](const std::optional<at::Generator>& generator) { set_default_generator(generator.value()); });
}

}  // namespace meshwright

PYBIND11_MODULE(_recorder, module) {
  using meshwright::Recorder;
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("install", meshwright::install);
  module.def(
      "flush", [] { Recorder::get().flush(); }, without_gil);
  module.def(
      "synchronize", [] { Recorder::get().synchronize(); }, without_gil);
  module.def(
      "drain", [] { Recorder::get().drain(); }, without_gil);
}
