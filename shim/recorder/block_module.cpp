// Blocks as Python and autograd see them. A replay handles every weight, so neither pass may call Python for each.
#include "shim/recorder/block_module.h"

#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/utils/pybind.h>

#include <map>

#include "shim/recorder/compiled_block.h"

namespace meshwright {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

variable_list undefined_for_none(const std::vector<std::optional<at::Tensor>>& tensors) {
  variable_list plain;
  for (const std::optional<at::Tensor>& tensor : tensors) plain.push_back(tensor.value_or(at::Tensor()));
  return plain;
}

struct DifferentiableBlock : CompiledBlock {
  std::vector<bool> differentiable;  // By result.
  std::mutex mutex;
  std::map<Ints, std::shared_ptr<CompiledBlock>> backward_blocks;  // By which gradients there are, and their kinds.
};

// One replay of a forward block. Its owner is the Python object that captures the backward blocks.
class Replay : public torch::CustomClassHolder {
 public:
  Replay(DifferentiableBlock& block, pybind11::object owner) : block_(block), owner_(std::move(owner)) {}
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
    variable_list results = block_.replay(inputs, &saved_);
    variable_list plain;
    for (size_t index = 0; index < results.size(); ++index) {
      if (!block_.differentiable[index]) plain.push_back(results[index]);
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
    if (const auto backward_block = find_backward_block(present, given)) return backward_block->replay(given, &saved_);

    const variable_list inputs = block_.saved_inputs(saved_);
    const variable_list sources = context->get_saved_variables();
    const BorrowedGenerator generator(saved_.random_state);
    const pybind11::gil_scoped_acquire gil;
    const pybind11::object found = owner_.attr("differentiate_op_by_op")(inputs, sources, present, given);
    return undefined_for_none(found.cast<std::vector<std::optional<at::Tensor>>>());
  }

 private:
  // Null if the pass cannot be a block.
  std::shared_ptr<CompiledBlock> find_backward_block(const Ints& present, const variable_list& given) {
    Ints key = describe_block_inputs(given);
    const bool is_described = !key.empty();
    key.insert(key.end(), present.begin(), present.end());
    key.push_back(std::ssize(present));
    std::unique_lock lock(block_.mutex);
    if (const auto known = block_.backward_blocks.find(key); known != block_.backward_blocks.end())
      return known->second;
    lock.unlock();
    std::shared_ptr<CompiledBlock> made;
    {
      const pybind11::gil_scoped_acquire gil;
      made = owner_.attr("capture_backward")(present, given, is_described).cast<std::shared_ptr<CompiledBlock>>();
    }
    lock.lock();
    if (made) block_.backward_blocks.emplace(std::move(key), made);
    return made;
  }

  DifferentiableBlock& block_;  // The owner keeps it alive.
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

variable_list replay_under_autograd(DifferentiableBlock& block, variable_list inputs, pybind11::object owner) {
  const CompiledFunction::Call call{c10::make_intrusive<Replay>(block, std::move(owner)), std::move(inputs)};
  const pybind11::gil_scoped_release without_gil;
  if (std::ranges::count(block.differentiable, true) == 0) return block.replay(call.inputs, nullptr);
  variable_list tracked;
  std::ranges::copy_if(call.inputs, std::back_inserter(tracked), [](const at::Tensor& t) { return t.requires_grad(); });
  const at::AutoGradMode enabled(true);  // The graph itself may have enabled it.
  return CompiledFunction::apply(at::TensorList(tracked), call);
}

}  // namespace

void define_blocks(pybind11::module_& module) {
  module.def("describe_block_inputs", [](const variable_list& inputs) {
    Ints numbers;
    {
      const pybind11::gil_scoped_release without_gil;
      numbers = describe_block_inputs(inputs);
    }
    return pybind11::bytes(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t));
  });
  pybind11::class_<CompiledBlock, std::shared_ptr<CompiledBlock>>(module, "Block")
      .def(pybind11::init())
      .def("begin", &CompiledBlock::begin)
      .def("finish",
           [](CompiledBlock& block, const variable_list& stand_ins,
              const std::vector<std::optional<at::Tensor>>& results) {
             block.finish(stand_ins, undefined_for_none(results));
           })
      .def("end", &CompiledBlock::end);
  pybind11::class_<DifferentiableBlock, CompiledBlock, std::shared_ptr<DifferentiableBlock>>(module, "ForwardBlock")
      .def(pybind11::init())
      .def("note_saved",
           [](DifferentiableBlock& block, std::vector<bool> differentiable) {
             block.note_saved();
             block.differentiable = std::move(differentiable);
           })
      .def("needs_storages", &CompiledBlock::needs_storages)
      .def("replay", replay_under_autograd);
}

}  // namespace meshwright
