// Turns "cuda" into "mesh" where Python enters PyTorch, by putting a step in front of the C function behind a builtin.
// The builtin stays the same object, by which Dynamo, TorchScript and `with torch.device(...)` know it. Nothing below
// it ever sees a CUDA device, so none of CUDA's runtime is needed, and the real one is back once the switch is off.
#include <pybind11/pybind11.h>
#include <torch/csrc/Device.h>
#include <torch/library.h>

#include <array>
#include <atomic>

#include "shim/recorder/recorder.h"

namespace py = pybind11;

namespace meshwright {
namespace {

constexpr size_t kMostRedirections = 96;

struct Redirection {
  PyCFunctionWithKeywords function = nullptr;
  newfunc constructor = nullptr;
  // A call with fewer arguments than this means CUDA, and would take the device as its first.
  size_t arguments_with_device = 0;
};

// But for the switch, the GIL guards it.
struct StandIn {
  std::atomic<bool> on = false;
  std::array<Redirection, kMostRedirections> redirections;
  size_t count = 0;
  PyTypeObject* device_class = nullptr;
  richcmpfunc compare_devices = nullptr;
  hashfunc hash_device = nullptr;
} stand_in;

c10::Device& device_in(PyObject* object) { return reinterpret_cast<THPDevice*>(object)->device; }

// The name of the mesh device for an argument that names a CUDA one, or null.
py::object translated(py::handle argument) {
  constexpr std::string_view kCuda = "cuda";
  std::string name;
  if (Py_TYPE(argument.ptr()) == stand_in.device_class) {
    if (device_in(argument.ptr()).is_cuda()) name = device_in(argument.ptr()).str();
  } else if (PyUnicode_Check(argument.ptr())) {
    name = argument.cast<std::string>();
  }
  return name == kCuda || name.starts_with("cuda:") ? py::str("mesh" + name.substr(kCuda.size())) : py::object();
}

// Calls `original` with the arguments translated. It copies only what it changes, as the caller may own both.
template <class Original>
PyObject* call_translated(const Redirection& redirection, PyObject* args, PyObject* kwargs, Original original) {
  if (!stand_in.on) return original(args, kwargs);
  auto positional = py::reinterpret_borrow<py::tuple>(args);
  auto named = py::reinterpret_borrow<py::object>(kwargs);
  try {
    for (size_t index = 0; index < positional.size(); ++index) {
      if (const py::object device = translated(positional[index])) {
        const py::list items(positional);
        items[index] = device;
        positional = py::tuple(items);
      }
    }
    for (const char* key : {"device", "device_type"}) {
      PyObject* value = kwargs == nullptr ? nullptr : PyDict_GetItemString(kwargs, key);
      if (const py::object device = value == nullptr ? py::object() : translated(value)) {
        named = named.attr("copy")();
        named[key] = device;
      }
    }
    if (positional.size() + (named ? py::len(named) : 0) < redirection.arguments_with_device) {
      positional = py::tuple(py::make_tuple("mesh") + positional);
    }
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
    return nullptr;
  }
  return original(positional.ptr(), named.ptr());
}

// A C function is told nothing of the builtin that it serves, so each redirection needs one of its own.
template <size_t kIndex>
PyObject* redirected_call(PyObject* self, PyObject* given, PyObject* given_by_name) {
  const Redirection& redirection = stand_in.redirections[kIndex];
  return call_translated(redirection, given, given_by_name,
                         [&](PyObject* args, PyObject* kwargs) { return redirection.function(self, args, kwargs); });
}

template <size_t kIndex>
PyObject* redirected_new(PyTypeObject* type, PyObject* given, PyObject* given_by_name) {
  const Redirection& redirection = stand_in.redirections[kIndex];
  return call_translated(redirection, given, given_by_name,
                         [&](PyObject* args, PyObject* kwargs) { return redirection.constructor(type, args, kwargs); });
}

template <size_t... kIndices>
Redirection entry_points(size_t index, std::index_sequence<kIndices...>) {
  return std::array{Redirection{redirected_call<kIndices>, redirected_new<kIndices>}...}.at(index);
}

py::object object_named(const std::string& name) { return py::module_::import("pkgutil").attr("resolve_name")(name); }

// `name` is that of a builtin function, method or class, as in "torch._C:TensorBase.to".
void redirect_cuda(const std::string& name, int64_t arguments_with_device) {
  const py::gil_scoped_acquire gil;
  const py::object named = object_named(name);
  PyObject* target = named.ptr();
  const Redirection entries = entry_points(stand_in.count, std::make_index_sequence<kMostRedirections>());
  Redirection& redirection = stand_in.redirections.at(stand_in.count++);
  redirection.arguments_with_device = arguments_with_device;
  if (PyType_Check(target)) {
    redirection.constructor = std::exchange(reinterpret_cast<PyTypeObject*>(target)->tp_new, entries.constructor);
    return;
  }
  PyMethodDef* method = nullptr;
  if (PyCFunction_Check(target)) method = reinterpret_cast<PyCFunctionObject*>(target)->m_ml;
  if (Py_IS_TYPE(target, &PyMethodDescr_Type)) method = reinterpret_cast<PyMethodDescrObject*>(target)->d_method;
  TORCH_CHECK(method != nullptr && (method->ml_flags & ~METH_STATIC) == (METH_VARARGS | METH_KEYWORDS),
              "The CUDA stand-in does not know how this version of PyTorch calls ", name, ".");
  // Python stores every kind of C function under one type, and `void (*)()` is the sanctioned way between them.
  using Any = void (*)();
  redirection.function = reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<Any>(method->ml_meth));
  method->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<Any>(entries.function));
}

// A copy that only PyTorch's comparison and hash may see, as they read nothing but the device.
THPDevice as_cuda(PyObject* object) {
  THPDevice twin = *reinterpret_cast<THPDevice*>(object);
  if (twin.device.type() == kMesh) twin.device = c10::Device(c10::kCUDA, twin.device.index());
  return twin;
}

PyObject* compare_as_cuda(PyObject* left, PyObject* right, int comparison) {
  if (!stand_in.on || Py_TYPE(right) != stand_in.device_class) return stand_in.compare_devices(left, right, comparison);
  THPDevice first = as_cuda(left);
  THPDevice second = as_cuda(right);
  return stand_in.compare_devices(&first.ob_base, &second.ob_base, comparison);
}

// It ignores the switch, as a dict's keys must keep their hashes.
Py_hash_t hash_as_cuda(PyObject* object) {
  THPDevice twin = as_cuda(object);
  return stand_in.hash_device(&twin.ob_base);
}

// So that `tensor.device == device` holds for the device that the script moved the tensor to.
void equate_cuda_with_mesh() {
  const py::gil_scoped_acquire gil;
  stand_in.device_class = reinterpret_cast<PyTypeObject*>(object_named("torch:device").ptr());
  stand_in.compare_devices = std::exchange(stand_in.device_class->tp_richcompare, compare_as_cuda);
  stand_in.hash_device = std::exchange(stand_in.device_class->tp_hash, hash_as_cuda);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def("redirect_cuda(str name, int arguments_with_device=0) -> ()", redirect_cuda);
  library.def("equate_cuda_with_mesh() -> ()", equate_cuda_with_mesh);
  library.def("switch_cuda(bool on) -> ()", [](bool on) { stand_in.on = on; });
}

}  // namespace meshwright
