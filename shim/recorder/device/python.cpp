#include "shim/recorder/device/python.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <unordered_map>

namespace meshwright {
namespace {

enum class Owner : uint8_t { kFramework, kLibrary, kScript };

struct Source {
  std::string file;
  Owner owner = Owner::kScript;
  std::unordered_map<int, int> lines;  // By instruction. Python would search its whole table each time.

  Site::Line line_of(PyFrameObject* frame) {
    const auto [entry, added] = lines.try_emplace(PyFrame_GetLasti(frame));
    if (added) entry->second = PyFrame_GetLineNumber(frame);
    return {&file, entry->second};
  }
};

// Guarded by the GIL.
struct Interpreter {
  PyTypeObject* parameter_class = nullptr;
  std::vector<std::string> framework;
  std::vector<std::string> libraries;
  std::unordered_map<PyCodeObject*, Source> sources;  // Each key holds a reference.
};

Interpreter& interpreter() {
  static auto& state = *new Interpreter();
  return state;
}

class Gil {
 public:
  Gil() : state_(PyGILState_Ensure()) {}
  Gil(const Gil&) = delete;
  Gil& operator=(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

thread_local Site traced;

Owner owner_of(const std::string& file) {
  auto holds = [&](const std::string& folder) { return file.starts_with(folder); };
  if (std::ranges::any_of(interpreter().framework, holds)) return Owner::kFramework;
  return std::ranges::any_of(interpreter().libraries, holds) ? Owner::kLibrary : Owner::kScript;
}

Source& source_of(PyFrameObject* frame) {
  PyCodeObject* code = PyFrame_GetCode(frame);
  const auto [entry, added] = interpreter().sources.try_emplace(code);
  Source& source = entry->second;
  if (!added) {
    Py_DECREF(code);
    return source;
  }
  const char* name = PyUnicode_AsUTF8(code->co_filename);
  if (name == nullptr) PyErr_Clear();
  source.file = name == nullptr ? "?" : name;
  source.owner = owner_of(source.file);
  return source;
}

}  // namespace

void configure_python(void* parameter_class, std::vector<std::string> framework, std::vector<std::string> libraries) {
  interpreter() = {static_cast<PyTypeObject*>(parameter_class), std::move(framework), std::move(libraries)};
}

Site current_site() {
  const Gil gil;
  Site site = traced;
  PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get());
  while (frame != nullptr && site.script.file == nullptr) {
    Source& source = source_of(frame);
    Site::Line& line = source.owner == Owner::kScript ? site.script : site.library;
    if (source.owner != Owner::kFramework && line.file == nullptr) line = source.line_of(frame);
    Py_DECREF(std::exchange(frame, PyFrame_GetBack(frame)));
  }
  Py_XDECREF(frame);
  return site;
}

void set_traced_frames(const std::vector<std::pair<std::string, int>>& frames) {
  const Gil gil;
  traced = {};
  for (const auto& [file, number] : frames) {
    const Owner owner = owner_of(file);
    Site::Line& line = owner == Owner::kScript ? traced.script : traced.library;
    if (owner != Owner::kFramework && line.file == nullptr) line = {intern(file), number};
    if (owner == Owner::kScript) return;
  }
}

Site traced_site() { return traced; }

bool is_parameter(void* object) {
  return object != nullptr && PyObject_TypeCheck(static_cast<PyObject*>(object), interpreter().parameter_class) != 0;
}

void dismiss_error(const std::exception& error) {
  const Gil gil;
  const auto* raised = dynamic_cast<const pybind11::error_already_set*>(&error);
  if (raised != nullptr && !raised->matches(PyExc_Exception)) throw;
  PyErr_Clear();
}

void raise_failure(wire::ErrorKind kind, const char* text, std::optional<int64_t> undone) {
  const Gil gil;
  const pybind11::object error = pybind11::module_::import("meshwright.device._failures")
                                     .attr("error_for")(wire::EnumNameErrorKind(kind), pybind11::bytes(text), undone);
  PyErr_SetObject(pybind11::type::of(error).ptr(), error.ptr());
  throw pybind11::error_already_set();
}

void handle_signals() {
  const Gil gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

}  // namespace meshwright
