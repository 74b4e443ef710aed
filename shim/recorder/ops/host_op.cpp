#include "shim/recorder/ops/host_op.h"

#include <torch/library.h>

#include <atomic>

#include "shim/recorder/device/recorder.h"
#include "shim/recorder/ops/inference.h"

namespace meshwright {
namespace {

std::atomic<int64_t> host_calls = 0;

}  // namespace

// For tests: the report gives only a whole job's count.
TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def("host_calls() -> int", [] { return host_calls.load(); });
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack arguments = torch::jit::pop(stack, schema.arguments().size());
  std::vector<std::pair<at::Tensor, at::Tensor>> written;  // On the mesh, and on the host.
  torch::jit::Stack host;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::IValue& value = arguments[index];
    auto fetch = [&](const at::Tensor& tensor) {
      at::Tensor copy = tensor.cpu();
      if (is_written(schema.arguments()[index])) written.emplace_back(tensor, copy);
      return copy;
    };
    host.push_back(value.isDevice() ? c10::IValue(c10::Device(at::kCPU)) : map_tensors(value, fetch));
  }
  op.callBoxed(host);
  ++host_calls;
  Recorder::get().note_host_op(c10::toString(op.operator_name()));

  for (const auto& [original, copy] : written) {
    if (original.sizes() != copy.sizes()) original.resize_(copy.sizes());
    original.copy_(copy);
  }
  for (const c10::IValue& result : host) {
    stack.push_back(map_tensors(result, [&](const at::Tensor& tensor) {
      const auto same = std::ranges::find_if(written, [&](const auto& pair) { return pair.second.is_same(tensor); });
      return same == written.end() ? tensor.to(c10::Device(kMesh, 0)) : same->first;
    }));
  }
}

}  // namespace meshwright
