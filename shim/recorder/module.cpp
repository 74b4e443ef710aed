#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>

#include "shim/recorder/generator.h"
#include "shim/recorder/python.h"
#include "shim/recorder/recorder.h"
#include "shim/recorder/registration.h"
#include "shim/recorder/scope.h"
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

// For tests: the module and direction of the op that is to compute a tensor. No other thread may be cutting the tape.
std::tuple<std::optional<std::string>, int64_t, std::string, bool> scope_of(const at::Tensor& tensor) {
  const ValuePtr& value = cell_of(tensor).value();
  TORCH_CHECK(value && value->producer, "No op is waiting to compute this tensor.");
  const auto [module, backward] = value->producer->scope;
  if (module == nullptr) return {std::nullopt, -1, "", backward};
  return {module->path, module->stage, module->pin, backward};
}

// Python's exit handlers cannot change the exit code, except by skipping the rest of its clean-up.
void fail_at_exit() {
  auto turn_success_into_failure = [](int code, void*) {
    if (code != 0) return;
    std::fflush(nullptr);
    std::_Exit(1);
  };
  on_exit(turn_success_into_failure, nullptr);
}

}  // namespace

// What takes a tensor or a generator is an op, so that this module needs none of PyTorch's Python bindings.
TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def("mark_weight(Tensor tensor) -> ()", mark_weight);
  library.def("scope_of(Tensor tensor) -> (str?, int, str, bool)", scope_of);
  library.def("set_default_generator(Generator? generator) -> ()",
              [](const std::optional<at::Generator>& generator) { set_default_generator(generator.value()); });
}

}  // namespace meshwright

PYBIND11_MODULE(_recorder, module) {
  using meshwright::Recorder;
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("install", meshwright::install);
  module.def("enter_module", [](std::string path, int stage, std::string pin, uint8_t recompute) {
    meshwright::enter_module(meshwright::intern(
        meshwright::Module{std::move(path), stage, std::move(pin), meshwright::Recompute{recompute}}));
  });
  module.def("leave_modules", meshwright::leave_modules);
  module.def("has_recorded", meshwright::has_recorded);
  module.def(
      "describe_last_plan",
      []() -> std::optional<std::pair<std::string, std::string>> {
        const auto plan = Recorder::get().describe_last_plan();
        return plan ? std::optional(std::pair(plan->summary, plan->details)) : std::nullopt;
      },
      without_gil);
  module.def(
      "finish_planning", [] { Recorder::get().finish_planning(); }, without_gil);
  module.def("begin_update", [] {
    Recorder::get().begin_update();
    meshwright::age_scopes();
  });
  module.def("fail_at_exit", meshwright::fail_at_exit);
  module.def(
      "flush", [] { Recorder::get().flush(); }, without_gil);
  module.def(
      "synchronize", [] { Recorder::get().synchronize(); }, without_gil);
  module.def(
      "drain", [] { Recorder::get().drain(); }, without_gil);
}
