// Captures as Python and autograd see them. A replay handles every weight, so neither pass may call Python for each.
#include "shim/recorder/compile/bindings.h"

#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/utils/pybind.h>

#include <map>

#include "shim/recorder/compile/compiled_capture.h"

namespace meshwright {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

variable_list undefined_for_none(const std::vector<std::optional<at::Tensor>>& tensors) {
  variable_list plain;
  for (const std::optional<at::Tensor>& tensor : tensors) plain.push_back(tensor.value_or(at::Tensor()));
  return plain;
}

struct DifferentiableCapture : CompiledCapture {
  std::vector<bool> differentiable;  // By result.
  std::mutex mutex;
  std::map<Ints, std::shared_ptr<CompiledCapture>> backward_captures;  // By which gradients there are, and their kinds.
};

// One replay of a forward capture. Its owner is the Python object that captures the backward captures.
class Replay : public torch::CustomClassHolder {
 public:
  Replay(DifferentiableCapture& capture, pybind11::object owner) : capture_(capture), owner_(std::move(owner)) {}
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay() override {
    const pybind11::handle owner = owner_.release();
    if (Py_IsInitialized() == 0) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    owner.dec_ref();
    PyGILState_Release(state);
  }

  variable_list forward(AutogradContext* context, const variable_list& inputs) {
    variable_list results = capture_.replay(inputs, &saved_);
    variable_list plain;
    for (size_t index = 0; index < results.size(); ++index) {
      if (!capture_.differentiable[index]) plain.push_back(results[index]);
    }
    context->mark_non_differentiable(plain);
    return results;
  }

  // Of the inputs that need one. Nothing if no result has a gradient.
  variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list given;
    Ints present;
    for (int64_t index = 0; index < std::ssize(gradients); ++index) {
      if (!gradients[index].defined()) continue;
      given.push_back(gradients[index]);
      present.push_back(index);
    }
    if (given.empty()) return {};
    if (const auto backward_capture = find_backward_capture(present, given))
      return backward_capture->replay(given, &saved_);

    const variable_list inputs = capture_.saved_inputs(saved_);
    const variable_list sources = context->get_saved_variables();
    const BorrowedGenerator generator(saved_.random_state);
    const pybind11::gil_scoped_acquire gil;
    const pybind11::object found = owner_.attr("differentiate_op_by_op")(inputs, sources, present, given);
    return undefined_for_none(found.cast<std::vector<std::optional<at::Tensor>>>());
  }

 private:
  // Null if the pass cannot be a capture.
  std::shared_ptr<CompiledCapture> find_backward_capture(const Ints& present, const variable_list& given) {
    Ints key = describe_capture_inputs(given);
    const bool is_described = !key.empty();
    key.insert(key.end(), present.begin(), present.end());
    key.push_back(std::ssize(present));
    std::unique_lock lock(capture_.mutex);
    if (const auto known = capture_.backward_captures.find(key); known != capture_.backward_captures.end())
      return known->second;
    lock.unlock();
    std::shared_ptr<CompiledCapture> made;
    {
      const pybind11::gil_scoped_acquire gil;
      made = owner_.attr("capture_backward")(present, given, is_described).cast<std::shared_ptr<CompiledCapture>>();
    }
    lock.lock();
    if (made) capture_.backward_captures.emplace(std::move(key), made);
    return made;
  }

  DifferentiableCapture& capture_;  // The owner keeps it alive.
  pybind11::object owner_;
  SavedValues saved_;
};

struct CompiledFunction : torch::autograd::Function<CompiledFunction> {
  // Autograd looks only into `tracked`, which are the inputs that need a gradient.
  struct Call {
    c10::intrusive_ptr<Replay> replay;
    variable_list inputs;
  };

  static variable_list forward(AutogradContext* context, at::TensorList tracked, const Call& call) {
    context->set_materialize_grads(false);
    context->save_for_backward(tracked.vec());
    context->saved_data["replay"] = c10::IValue::make_capsule(call.replay);
    context->saved_data["arguments"] = std::ssize(tracked) + 1;
    return call.replay->forward(context, call.inputs);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    c10::IValue& replay = context->saved_data["replay"];
    TORCH_CHECK(replay.isCapsule(), "Trying to backward through the graph a second time. All results of a compiled ",
                "graph share their saved values, so pass retain_graph=True to each backward() but the last.");
    variable_list found = c10::static_intrusive_pointer_cast<Replay>(replay.toCapsule())->backward(context, gradients);
    if (!torch::autograd::get_current_graph_task_keep_graph()) replay = c10::IValue();
    found.resize(context->saved_data["arguments"].toInt());
    return found;
  }
};

variable_list replay_under_autograd(DifferentiableCapture& capture, variable_list inputs, pybind11::object owner) {
  const CompiledFunction::Call call{c10::make_intrusive<Replay>(capture, std::move(owner)), std::move(inputs)};
  const pybind11::gil_scoped_release without_gil;
  if (std::ranges::count(capture.differentiable, true) == 0) return capture.replay(call.inputs, nullptr);
  variable_list tracked;
  std::ranges::copy_if(call.inputs, std::back_inserter(tracked), [](const at::Tensor& t) { return t.requires_grad(); });
  const at::AutoGradMode enabled(true);  // The graph itself may have enabled it.
  return CompiledFunction::apply(at::TensorList(tracked), call);
}

}  // namespace

void define_captures(pybind11::module_& module) {
  module.def("describe_capture_inputs", [](const variable_list& inputs) {
    Ints numbers;
    {
      const pybind11::gil_scoped_release without_gil;
      numbers = describe_capture_inputs(inputs);
    }
    return pybind11::bytes(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t));
  });
  pybind11::class_<CompiledCapture, std::shared_ptr<CompiledCapture>>(module, "Capture")
      .def(pybind11::init())
      .def("begin", &CompiledCapture::begin)
      .def("finish",
           [](CompiledCapture& capture, const variable_list& stand_ins,
              const std::vector<std::optional<at::Tensor>>& results) {
             capture.finish(stand_ins, undefined_for_none(results));
           })
      .def("end", &CompiledCapture::end);
  pybind11::class_<DifferentiableCapture, CompiledCapture, std::shared_ptr<DifferentiableCapture>>(module,
                                                                                                   "ForwardCapture")
      .def(pybind11::init())
      .def("note_saved",
           [](DifferentiableCapture& capture, std::vector<bool> differentiable) {
             capture.note_saved();
             capture.differentiable = std::move(differentiable);
           })
      .def("needs_storages", &CompiledCapture::needs_storages)
      .def("replay", replay_under_autograd);
}

}  // namespace meshwright
