#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>

#include "base/text.h"
#include "shim/recorder/compile/bindings.h"
#include "shim/recorder/device/generator.h"
#include "shim/recorder/device/python.h"
#include "shim/recorder/device/recorder.h"
#include "shim/recorder/device/scope.h"
#include "shim/recorder/device/spell.h"
#include "shim/recorder/device/storage.h"
#include "shim/recorder/device/windows.h"
#include "shim/recorder/files/bindings.h"
#include "shim/recorder/ops/registration.h"
#include "shim/recorder/ops/sparse.h"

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
  if (has_cell(tensor)) cell_of(tensor).mark_weight();
}

bool has_failed(const at::Tensor& tensor) {
  if (is_row_list(tensor)) return has_failed(tensor._indices()) || has_failed(tensor._values());
  if (!has_cell(tensor)) return false;
  const ValuePtr& value = cell_of(tensor).value();
  return value && value->failure;
}

// For tests: the op that is to compute a tensor. No other thread may be cutting the tape.
const Node& producer_of(const at::Tensor& tensor) {
  const ValuePtr& value = cell_of(tensor).value();
  TORCH_CHECK(value && value->producer, "No op is waiting to compute this tensor.");
  return *value->producer;
}

std::tuple<bool, bool, bool, bool, bool, bool> math_of(const at::Tensor& tensor) {
  const auto [matmuls, convolutions, half, bfloat, timed, deterministic, algorithms] = producer_of(tensor).math;
  return {matmuls, convolutions, half, bfloat, timed, deterministic || algorithms != Determinism::kOff};
}

std::tuple<std::optional<std::string>, int64_t, std::string, bool> scope_of(const at::Tensor& tensor) {
  const auto [module, backward] = producer_of(tensor).scope;
  if (module == nullptr) return {std::nullopt, -1, "", backward};
  return {module->path, module->stage, module->pin, backward};
}

// For each tensor, a number that grows with every write to its storage.
std::vector<int64_t> count_writes(const std::vector<at::Tensor>& tensors) {
  std::vector<int64_t> counts;
  for (const at::Tensor& tensor : tensors) counts.push_back(prepare_to_read(tensor).assignments());
  return counts;
}

// Of a CPU tensor's elements. Its version would miss a write through `.data` or NumPy.
int64_t digest(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  const std::string_view bytes(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  return static_cast<int64_t>(std::hash<std::string_view>()(bytes));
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

// What takes a tensor or a generator is an op, which spares this file the headers of PyTorch's Python bindings.
TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def("mark_weight(Tensor tensor) -> ()", mark_weight);
  library.def("has_failed(Tensor tensor) -> bool", has_failed);
  library.def("note_rebinding(Tensor tensor, Tensor heir) -> ()",
              [](const at::Tensor& tensor, const at::Tensor& heir) { Recorder::get().note_rebinding(tensor, heir); });
  library.def("take_forerunner(Tensor heir) -> Tensor?", [](const at::Tensor& heir) {
    return is_row_list(heir) ? take_earlier_list(heir) : Recorder::get().take_forerunner(heir);
  });
  library.def("drop_gaps(Tensor list) -> ()", drop_gaps);
  library.def("count_writes(Tensor[] tensors) -> int[]", count_writes);
  library.def("digest(Tensor tensor) -> int", digest);
  library.def("cut_window(Tensor tensor) -> Tensor", cut_window);
  library.def("math_of(Tensor tensor) -> (bool, bool, bool, bool, bool, bool)", math_of);
  library.def("scope_of(Tensor tensor) -> (str?, int, str, bool)", scope_of);
  library.def("set_default_generator(Generator? generator) -> ()",
              [](const std::optional<at::Generator>& generator) { set_default_generator(generator.value()); });
}

}  // namespace meshwright

PYBIND11_MODULE(_recorder, module) {
  using meshwright::Recorder;
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("install", meshwright::install);
  meshwright::define_captures(module);
  meshwright::define_files(module);
  module.def("enter_module", [](std::string_view path, int stage, std::string_view pin, uint8_t recompute) {
    meshwright::enter_module(meshwright::intern(meshwright::Module{
        meshwright::printable(path), stage, meshwright::printable(pin), meshwright::Recompute{recompute}}));
  });
  module.def("leave_modules", meshwright::leave_modules);
  module.def("module_depth", meshwright::module_depth);
  module.def("set_traced_frames", meshwright::set_traced_frames);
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
  module.def(
      "begin_update",
      [] {
        meshwright::age_scopes();
        return Recorder::get().begin_update();
      },
      without_gil);
  module.def(
      "begin_inference", [](py::handle model) { Recorder::get().begin_inference(model.ptr()); }, without_gil);
  module.def(
      "spare_script", [] { Recorder::get().spare_script(); }, without_gil);
  module.def("call_for_inputs", [](const py::function& load, const py::object& loader) {
    const meshwright::Spell spell(meshwright::ScriptTimes::Cause::kInputs);
    return load(loader);
  });
  module.def("fail_at_exit", meshwright::fail_at_exit);
  module.def(
      "flush", [] { Recorder::get().flush(); }, without_gil);
  module.def(
      "synchronize", [] { Recorder::get().synchronize(); }, without_gil);
  module.def(
      "drain", [] { Recorder::get().drain(); }, without_gil);
}
