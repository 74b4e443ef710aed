// Turns "cuda" into "mesh" where Python enters PyTorch, by putting a step in front of the C function behind a builtin.
// The builtin stays the same object, by which Dynamo and `with torch.device(...)` know it. Nothing below
// it ever sees a CUDA device, so none of CUDA's runtime is needed, and the real one is back once the switch is off.
#include <pybind11/pybind11.h>
#include <torch/csrc/Device.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <utility>

#include "shim/recorder/device/pinned_memory.h"
#include "shim/recorder/device/recorder.h"

namespace py = pybind11;

namespace meshwright {
namespace {

constexpr size_t kMostRedirections = 16;

// A method or a class, and the C function that it had.
struct Redirection {
  PyCFunctionWithKeywords method = nullptr;
  newfunc constructor = nullptr;
};

// But for the switch, the GIL guards it.
struct StandIn {
  std::atomic<bool> on = false;
  std::array<Redirection, kMostRedirections> redirections;
  size_t count = 0;
  PyTypeObject* device_class = nullptr;
  richcmpfunc compare_devices = nullptr;
  hashfunc hash_device = nullptr;
  reprfunc spell_device = nullptr;
  PyGetSetDef device_type{};
  getter get_device_type = nullptr;
  PyObject* name_for = nullptr;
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

struct CallArguments {
  py::tuple positional;
  py::object named;  // A dict, or null.

  // It copies what it changes, as the caller may own both.
  void translate() {
    for (size_t index = 0; index < positional.size(); ++index) {
      if (const py::object device = translated(positional[index])) {
        const py::list items(positional);
        items[index] = device;
        positional = py::tuple(items);
      }
    }
    for (const char* key : {"device", "device_type"}) {
      PyObject* value = named ? PyDict_GetItemString(named.ptr(), key) : nullptr;
      if (const py::object device = value == nullptr ? py::object() : translated(value)) {
        named = named.attr("copy")();
        named[key] = device;
      }
    }
  }
};

// No exception may pass into the interpreter.
template <class Call>
PyObject* result_of(Call call) {
  try {
    return call();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
  return nullptr;
}

// A call with fewer arguments than `kWithDevice` means CUDA, and would take the device as its first.
template <size_t kWithDevice>
PyObject* redirected_function(PyObject* function, PyObject* const* given, size_t flagged_count, PyObject* names) {
  return result_of([&] {
    const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    const Py_ssize_t named_count = names == nullptr ? 0 : PyTuple_GET_SIZE(names);
    CallArguments arguments{py::tuple(count), named_count == 0 ? py::object() : py::dict()};
    for (Py_ssize_t index = 0; index < count; ++index) arguments.positional[index] = py::handle(given[index]);
    for (Py_ssize_t index = 0; index < named_count; ++index) {
      arguments.named[py::handle(PyTuple_GET_ITEM(names, index))] = py::handle(given[count + index]);
    }
    if (stand_in.on) {
      arguments.translate();
      if (std::cmp_less(count + named_count, kWithDevice)) {
        arguments.positional = py::tuple(py::make_tuple("mesh") + arguments.positional);
      }
    }
    return PyCFunction_Type.tp_call(function, arguments.positional.ptr(), arguments.named.ptr());
  });
}

template <class Self>
PyObject* call_translated(PyObject* (*original)(Self*, PyObject*, PyObject*), Self* self, PyObject* args,
                          PyObject* kwargs) {
  if (!stand_in.on) return original(self, args, kwargs);
  return result_of([&] {
    CallArguments arguments{py::reinterpret_borrow<py::tuple>(args), py::reinterpret_borrow<py::object>(kwargs)};
    arguments.translate();
    return original(self, arguments.positional.ptr(), arguments.named.ptr());
  });
}

// These are told nothing of the method or class that they serve, so each redirection needs one of its own.
template <size_t kIndex>
PyObject* redirected_method(PyObject* self, PyObject* args, PyObject* kwargs) {
  return call_translated(stand_in.redirections[kIndex].method, self, args, kwargs);
}

template <size_t kIndex>
PyObject* redirected_new(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  return call_translated(stand_in.redirections[kIndex].constructor, type, args, kwargs);
}

template <size_t... kIndices>
Redirection entry_points(size_t index, std::index_sequence<kIndices...>) {
  return std::array{Redirection{redirected_method<kIndices>, redirected_new<kIndices>}...}.at(index);
}

py::object object_named(const std::string& name) { return py::module_::import("pkgutil").attr("resolve_name")(name); }

void check_convention(const PyMethodDef* definition, const std::string& name) {
  TORCH_CHECK(definition != nullptr && (definition->ml_flags & ~METH_STATIC) == (METH_VARARGS | METH_KEYWORDS),
              "The CUDA stand-in does not know how this version of PyTorch calls ", name, ".");
}

// `name` is that of a builtin function, method or class, as in "torch._C:TensorBase.to".
void redirect_cuda(const std::string& name, int64_t arguments_with_device) {
  const py::gil_scoped_acquire gil;
  const py::object named = object_named(name);
  PyObject* target = named.ptr();
  // A function's hash comes from its C function, and it may be a key already. So that stays, and a shortcut is added.
  if (PyCFunction_Check(target)) {
    auto* function = reinterpret_cast<PyCFunctionObject*>(target);
    check_convention(function->m_ml, name);
    constexpr std::array kShortcuts{redirected_function<0>, redirected_function<1>, redirected_function<2>};
    function->vectorcall = kShortcuts.at(arguments_with_device);
    return;
  }
  const Redirection entries = entry_points(stand_in.count, std::make_index_sequence<kMostRedirections>());
  Redirection& redirection = stand_in.redirections.at(stand_in.count++);
  if (PyType_Check(target)) {
    redirection.constructor = std::exchange(reinterpret_cast<PyTypeObject*>(target)->tp_new, entries.constructor);
    return;
  }
  const bool is_method = Py_IS_TYPE(target, &PyMethodDescr_Type) != 0;
  PyMethodDef* method = is_method ? reinterpret_cast<PyMethodDescrObject*>(target)->d_method : nullptr;
  check_convention(method, name);
  // Python stores every kind of C function under one type, and `void (*)()` is the sanctioned way between them.
  using Any = void (*)();
  redirection.method = reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<Any>(method->ml_meth));
  method->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<Any>(entries.method));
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

// Takes over `text`, which is a device's type or whole name.
PyObject* name_for_caller(PyObject* device, PyObject* text) {
  PyObject* globals = PyEval_GetGlobals();
  if (text == nullptr || !stand_in.on || device_in(device).type() != kMesh) return text;
  const auto plain = py::reinterpret_steal<py::object>(text);
  PyObject* module = globals == nullptr ? nullptr : PyDict_GetItemString(globals, "__name__");
  const bool is_named = module != nullptr && PyUnicode_Check(module);
  return PyObject_CallFunctionObjArgs(stand_in.name_for, text, is_named ? module : py::str().ptr(), nullptr);
}

// `name_for` names a Python function of a text and the name of the module that asks for it.
void rename_devices(const std::string& name_for) {
  const py::gil_scoped_acquire gil;
  stand_in.name_for = object_named(name_for).release().ptr();
  stand_in.spell_device = std::exchange(stand_in.device_class->tp_str, [](PyObject* device) {
    return name_for_caller(device, stand_in.spell_device(device));
  });
  PyGetSetDef*& type = reinterpret_cast<PyGetSetDescrObject*>(object_named("torch:device.type").ptr())->d_getset;
  stand_in.device_type = *std::exchange(type, &stand_in.device_type);
  stand_in.get_device_type = std::exchange(stand_in.device_type.get, [](PyObject* device, void* closure) {
    return name_for_caller(device, stand_in.get_device_type(device, closure));
  });
}

TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def("rename_devices(str name_for) -> ()", rename_devices);
  library.def("redirect_cuda(str name, int arguments_with_device=0) -> ()", redirect_cuda);
  library.def("equate_cuda_with_mesh() -> ()", equate_cuda_with_mesh);
  library.def("switch_cuda(bool on) -> ()", [](bool on) {
    stand_in.on = on;
    replace_cuda_pinning(on);
  });
}

}  // namespace meshwright
