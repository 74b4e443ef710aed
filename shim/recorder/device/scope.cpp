#include "shim/recorder/device/scope.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "shim/recorder/tape/module_log.h"

namespace meshwright {
namespace {

// Two for each module call, and enough for all the calls whose backward pass is still to come.
constexpr size_t kRememberedChanges = size_t{1} << 17;
// That of AccumulateGrad, which has no forward op.
constexpr uint64_t kNoSequence = UINT64_MAX;

std::atomic<bool> recorded = false;

ModuleLog& module_log() {
  static auto& log = *new ModuleLog(kRememberedChanges);
  return log;
}

struct Thread {
  struct Call {
    const Module* module = nullptr;
    const void* node = nullptr;  // The autograd node that made the call, as a checkpoint's does.
  };

  Call innermost() const { return calls.empty() ? Call() : calls.back(); }

  void assign_nodes_from(uint64_t sequence, const Module* module) {
    if (std::exchange(logged_module, module) == module) return;
    logged_sequence = std::max(logged_sequence, sequence);
    module_log().note(at::RecordFunction::currentThreadId(), logged_sequence, module);
  }

  std::vector<Call> calls;
  const Module* logged_module = nullptr;
  uint64_t logged_sequence = 0;
};

thread_local Thread this_thread;

}  // namespace

void enter_module(const Module* module) {
  this_thread.calls.push_back({module, torch::autograd::get_current_node().get()});
  this_thread.assign_nodes_from(at::sequence_number::peek(), module);
}

void leave_modules(size_t depth) {
  if (depth < this_thread.calls.size()) this_thread.calls.resize(depth);
  this_thread.assign_nodes_from(at::sequence_number::peek(), this_thread.innermost().module);
}

size_t module_depth() { return this_thread.calls.size(); }

Scope current_scope() {
  recorded.store(true, std::memory_order_relaxed);
  const auto node = torch::autograd::get_current_node();
  const Thread::Call call = this_thread.innermost();
  const Module* module = call.module;
  if (node && node.get() != call.node) {
    module = node->sequence_nr() == kNoSequence ? nullptr : module_log().find(node->thread_id(), node->sequence_nr());
  }
  // A backward pass may make nodes of its own, to recompute or for a second derivative. The op's is the newest.
  const uint64_t next = at::sequence_number::peek();
  if (at::GradMode::is_enabled() && next > 0) this_thread.assign_nodes_from(next - 1, module);
  return {module, torch::autograd::get_current_graph_task_id() >= 0};
}

void age_scopes() { module_log().end_step(); }

bool has_recorded() { return recorded; }

}  // namespace meshwright
