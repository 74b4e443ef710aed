#include "shim/recorder/tape.h"

#include <algorithm>

namespace meshwright {
namespace {

constexpr int64_t kMostNodes = 50000;
constexpr int64_t kMostInputBytes = int64_t{1} << 30;

}  // namespace

void Tape::append(const std::shared_ptr<Node>& node, const std::vector<ValuePtr>& outputs) {
  node->sequence = next_sequence_++;
  ++nodes_since_cut_;
  bool tainted = node->call->random;
  for (const ValuePtr& input : node->inputs) {
    if (!input) continue;
    tainted = tainted || input->tainted;
    if (input->upload && !input->weight && !std::exchange(input->on_tape, true))
      input_bytes_since_cut_ += input->bytes();
  }
  for (int index = 0; index < std::ssize(outputs); ++index) {
    if (!outputs[index]) continue;
    outputs[index]->producer = node;
    outputs[index]->output = index;
    outputs[index]->tainted = outputs[index]->tainted || tainted;
    pending_.push_back(outputs[index]);
  }
  if (outputs.empty()) checks_.push_back(node);
}

bool Tape::is_long() const { return nodes_since_cut_ >= kMostNodes || input_bytes_since_cut_ >= kMostInputBytes; }

void Tape::limit_length() {
  if (is_long()) flush();
}

void Tape::compute(const ValuePtr& value) {
  if (!value->producer) return;
  // A question about the inputs alone, such as whether a mask is all ones, need not cut the step in two.
  std::vector<ValuePtr> roots = value->tainted ? held(false) : std::vector<ValuePtr>();
  if (value->tainted) nodes_since_cut_ = input_bytes_since_cut_ = 0;
  roots.push_back(value);
  cut(std::move(roots), value.get());
}

void Tape::flush() {
  marked_.clear();
  nodes_since_cut_ = input_bytes_since_cut_ = 0;
  cut(held(true), std::nullopt);
}

void Tape::end_backward() {
  const std::vector<ValuePtr> live = held(true);
  marked_.assign(live.begin(), live.end());
  forward_start_ = next_sequence_;
}

void Tape::begin_backward() {
  std::vector<ValuePtr> roots;
  for (const auto& entry : std::exchange(marked_, {})) {
    if (ValuePtr value = entry.lock(); value && value->producer) roots.push_back(std::move(value));
  }
  if (roots.empty()) return;
  nodes_since_cut_ = next_sequence_ - forward_start_;
  input_bytes_since_cut_ = 0;
  cut(std::move(roots), std::nullopt);
}

std::vector<ValuePtr> Tape::held(bool with_deferred) const {
  std::vector<ValuePtr> values;
  for (const auto& entry : pending_) {
    ValuePtr value = entry.lock();
    if (value && value->holders > 0 && (with_deferred || !value->deferred)) values.push_back(std::move(value));
  }
  return values;
}

int64_t Tape::room_for_activations(const std::vector<ValuePtr>& roots) {
  int64_t kept = 0;
  std::erase_if(kept_activations_, [&](const std::weak_ptr<Value>& entry) {
    const ValuePtr value = entry.lock();
    if (value) kept += value->bytes();
    return !value;
  });
  int64_t wanted = kept;
  bool under_autograd = false;
  for (const ValuePtr& value : roots) {
    if (value->weight || value->producer->sequence < forward_start_) continue;
    wanted += value->bytes();
    under_autograd = under_autograd || value->producer->under_autograd;
  }
  return budget_(wanted, under_autograd) - kept;
}

void Tape::cut(std::vector<ValuePtr> roots, std::optional<const Value*> required) {
  std::vector<std::shared_ptr<Node>> nodes = std::exchange(checks_, {});
  for (const ValuePtr& root : roots) nodes.push_back(root->producer);
  if (!required) kept_activations_.clear();
  int64_t room = required ? room_for_activations(roots) : 0;
  roots.clear();

  auto keep = [&](const ValuePtr& value) {
    if (!required || value.get() == *required || value->weight || value->producer->sequence < forward_start_)
      return true;
    value->deferred = value->bytes() > room;
    if (value->deferred) return false;
    room -= value->bytes();
    kept_activations_.push_back(value);
    return true;
  };
  std::optional<Cut> made;
  if (!nodes.empty()) made = cut_out(std::move(nodes), pending_, keep);
  std::erase_if(pending_, [](const std::weak_ptr<Value>& entry) {
    const ValuePtr value = entry.lock();
    return !value || !value->producer;
  });
  if (made) run_(std::move(*made));
}

}  // namespace meshwright
