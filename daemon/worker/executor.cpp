#include "daemon/worker/executor.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "comm/collectives/reduce.h"
#include "ir/overloaded.h"

namespace meshwright {
namespace {

std::byte* bytes_of(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

template <class Body>
void blaming(const Op& op, Body body) {
  try {
    body();
  } catch (const c10::Error& error) {
    throw OpError(concat(op.name, " failed: ", error.what_without_backtrace()), op.origin);
  } catch (const std::exception& error) {
    throw OpError(concat(op.name, " failed: ", error.what()), op.origin);
  }
}

}  // namespace

Executor::Executor(Program program, bool tuned_kernels, Transport& transport, TaskThread& communication)
    : program_(std::move(program)), transport_(transport), communication_(communication) {
  for (BufferId id = 0; id < std::ssize(program_.buffers); ++id) shapes_.push_back(program_.local_shape(id));
  for (const Instruction& instruction : program_.instructions) {
    const Overloaded prepare_action{
        [&](const Compute& compute) { return prepare(compute, instruction.dying, tuned_kernels); },
        [&](const Boxing& boxing) { return prepare(boxing, static_cast<int>(steps_.size())); },
        [&](const Wait& wait) -> Step {
          return [this, wait](Scalars) {
            transport_.set_urgent(true);
            if (auto entry = in_flight_.extract(wait.instruction)) entry.mapped().get();
            transport_.set_urgent(in_flight_.empty());
          };
        },
    };
    steps_.push_back(std::visit(prepare_action, instruction.action));
  }
}

Executor::Step Executor::prepare(const Compute& compute, const std::vector<BufferId>& dying, bool tuned) {
  const Op& op = compute.op;
  flops_ += compute.flops;
  if (compute.idle) {
    return [this, &op](Scalars) {
      for (const BufferId id : op.outputs) {
        if (id == kNoValue) continue;
        const Buffer& buffer = program_.buffers[id];
        tensors_[id] = allocate(id);
        fill_neutral({bytes_of(tensors_[id]), tensors_[id].nbytes()}, buffer.type.dtype, buffer.layout[0].reduction);
      }
    };
  }
  // The kernel is made in the first run, where a failure can be traced to the script's line.
  return [this, &op, &dying, tuned, kernel = Kernel()](Scalars scalars) mutable {
    blaming(op, [&] {
      if (!kernel) kernel = make_kernel({program_, op, tuned});
      Tensors inputs;
      inputs.reserve(op.inputs.size());
      for (const BufferId id : op.inputs) inputs.push_back(id == kNoValue ? at::Tensor() : tensors_[id]);
      for (const BufferId id : dying) tensors_[id].reset();  // So that the kernel may overwrite them.
      Tensors results = kernel(inputs, scalars);
      require(results.size() == op.outputs.size(), "it gave ", results.size(), " results, not ", op.outputs.size());
      for (size_t index = 0; index < results.size(); ++index) {
        if (op.outputs[index] != kNoValue) store(op.outputs[index], std::move(results[index]));
      }
    });
  };
}

Executor::Step Executor::prepare(const Boxing& boxing, int position) {
  const auto route = std::make_shared<const Route>(program_, boxing);
  sent_bytes_ += static_cast<int64_t>(route->sent_bytes());
  const bool overlaps = communicates(boxing.kind) &&
                        program_.instructions.at(position + 1).action != decltype(Instruction::action)(Wait{position});
  return [this, &boxing, position, route, overlaps](Scalars) {
    Tensors held = {at::empty(static_cast<int64_t>(route->scratch_bytes()), at::kByte)};
    std::vector<const std::byte*> sources;
    std::vector<std::byte*> results;
    for (const auto& [from, to] : boxing.conversions) {
      sources.push_back(bytes_of(held.emplace_back(tensors_[from].contiguous())));
      results.push_back(bytes_of(held.emplace_back(tensors_[to] = allocate(to))));
    }
    auto work = [route, sources, results, held = std::move(held), &transport = transport_]() mutable {
      route->run(transport, sources, results, bytes_of(held[0]));
      held.clear();
    };
    if (!communicates(boxing.kind) || (!overlaps && in_flight_.empty())) return work();
    const auto task = std::make_shared<std::packaged_task<void()>>(std::move(work));
    in_flight_[position] = task->get_future();
    transport_.set_urgent(false);
    communication_.post([task] { (*task)(); });
  };
}

at::Tensor Executor::allocate(BufferId buffer) const {
  return at::empty(shapes_[buffer], static_cast<at::ScalarType>(program_.buffers[buffer].type.dtype));
}

// The plan's types come from Meta kernels, which now and then differ from the CPU's in a statistic's precision.
void Executor::store(BufferId buffer, at::Tensor tensor) {
  require(tensor.defined(), "it gave no result where the plan expects ", program_.buffers[buffer].type);
  if (!tensor.sizes().equals(shapes_[buffer])) {
    fail("it gave a result of shape ", tensor.sizes(), " where the plan expects [", join(shapes_[buffer]), "]");
  }
  const auto dtype = static_cast<at::ScalarType>(program_.buffers[buffer].type.dtype);
  if (tensor.is_conj() || tensor.is_neg()) tensor = tensor.resolve_conj().resolve_neg();
  tensors_[buffer] = tensor.scalar_type() == dtype ? std::move(tensor) : tensor.to(dtype);
}

Tensors Executor::run(Tensors inputs, Scalars scalars) {
  require(inputs.size() == program_.inputs.size(), "a run has the wrong number of inputs");
  tensors_.resize(program_.buffers.size());
  for (size_t index = 0; index < inputs.size(); ++index) store(program_.inputs[index].buffer, std::move(inputs[index]));
  for (size_t position = 0; position < steps_.size(); ++position) {
    steps_[position](scalars);
    for (const BufferId id : program_.instructions[position].dying) tensors_[id].reset();
  }
  Tensors outputs;
  for (const Binding& output : program_.outputs) {
    at::Tensor& tensor = tensors_[output.buffer];
    const bool compact = tensor.is_contiguous() && tensor.storage().nbytes() == tensor.nbytes();
    if (!compact) tensor = tensor.clone(at::MemoryFormat::Contiguous);
    outputs.push_back(tensor);
  }
  tensors_.clear();
  return outputs;
}

}  // namespace meshwright
