#include "shim/recorder/tape/tape.h"

#include <algorithm>
#include <unordered_set>

namespace meshwright {
namespace {

constexpr int64_t kMostNodes = 50000;
// The script's process holds them until then.
constexpr int64_t kMostInputBytes = int64_t{1} << 30;
constexpr size_t kMostSeamsTried = 4;
// A shorter pass, such as a recurrent cell's, takes less time than a run of its own would.
constexpr int64_t kFewestPassNodes = 50;
constexpr int64_t kPassesOfLoop = 2;

bool has_failed(const ValuePtr& value) { return value && value->failure; }
bool is_input(const ValuePtr& value) { return value && value->upload && !value->weight; }

// Part of a training step's passes, as opposed to what prepares a model or its data.
bool trains(const Node& node) {
  return node.scope.backward || node.note.differentiable || (node.note.under_autograd && node.scope.module != nullptr);
}

// Whether it takes the place of an earlier value that only its recipe holds, as a cache of keys does with each token.
// Deferring it would keep that one instead. `replaced` has those that other values have taken the place of.
bool succeeds_another(const Value& value, std::unordered_set<const Value*>& replaced) {
  const Node& node = *value.producer;
  return !node.note.differentiable && std::ranges::any_of(node.inputs, [&](const ValuePtr& old) {
    return old && (old->producer ? old->deferred : !old->upload) && old->holders == 0 &&
           old->bytes() <= value.bytes() && 2 * old->bytes() >= value.bytes() && replaced.insert(old.get()).second;
  });
}

}  // namespace

void Tape::append(const std::shared_ptr<Node>& node, const std::vector<ValuePtr>& outputs) {
  for (const ValuePtr& input : node->inputs) {
    if (input) input->check_sound();
    if (is_input(input) && !std::exchange(input->on_tape, true)) input_bytes_since_cut_ += input->bytes();
  }
  node->note.sequence = next_sequence_++;
  ++nodes_since_cut_;
  for (int index = 0; index < std::ssize(outputs); ++index) {
    if (!outputs[index]) continue;
    outputs[index]->come_from(node, index);
    pending_.push_back(outputs[index]);
  }
  if (outputs.empty()) checks_.push_back(node);
}

void Tape::assign(Cell& cell, ValuePtr value, const GeometryPtr& base, WriteLog::Kind kind) {
  value->check_sound();
  writes_.add(cell, next_sequence_ - 1, kind);
  cell.assign(std::move(value), base);
}

void Tape::restart_counts() { nodes_since_cut_ = input_bytes_since_cut_ = weighed_bytes_ = 0; }

bool Tape::is_long() const { return nodes_since_cut_ >= kMostNodes || input_bytes_since_cut_ >= kMostInputBytes; }

void Tape::limit_length() {
  if (is_long()) return flush();
  if (!is_due_for_weighing()) return;
  weighed_bytes_ = input_bytes_since_cut_;
  // In the middle of a training step, autograd holds the inputs or what has come of them.
  if (2 * gain_of_cut(next_sequence_) >= input_room_) flush();
}

int64_t Tape::gain_of_cut(int64_t sequence) const {
  std::unordered_set<const Value*> inputs;
  std::unordered_set<const Value*> needed;
  std::vector<ValuePtr> earlier;
  for (const auto& entry : pending_) {
    const ValuePtr value = entry.lock();
    if (!value || !value->producer || value->shelved) continue;
    const bool is_earlier = value->id.sequence < sequence;
    if (is_earlier && !value->weight) earlier.push_back(value);
    for (const ValuePtr& input : value->producer->inputs) {
      if (!is_earlier) needed.insert(input.get());
      if (is_earlier && is_input(input)) inputs.insert(input.get());
    }
  }
  auto stays = [&](const Value* value) { return value->holders > 0 || needed.contains(value); };
  int64_t gain = 0;
  for (const Value* input : inputs) gain += stays(input) ? 0 : input->bytes();
  for (const ValuePtr& value : earlier) gain -= stays(value.get()) ? value->bytes() : 0;
  return gain;
}

void Tape::compute(const ValuePtr& value) {
  if (!value->producer) return;
  // A question about the inputs alone, such as whether a mask is all ones, need not cut the step in two.
  std::vector<ValuePtr> roots = value->tainted ? held(false) : std::vector<ValuePtr>();
  if (value->tainted) restart_counts();
  roots.push_back(value);
  cut(std::move(roots), value.get(), value->tainted ? next_sequence_ : 0);
}

void Tape::flush() {
  marked_.clear();
  restart_counts();
  if (!updates_.empty()) updates_.back().end = std::min(updates_.back().end, next_sequence_);
  cut(held(true), std::nullopt, next_sequence_);
}

bool Tape::begin_inference(const void* model) {
  const int64_t nodes = next_sequence_ - std::exchange(inference_.start, next_sequence_);
  const bool repeats =
      std::exchange(inference_.model, model) == model && nodes >= kFewestPassNodes && nodes_since_cut_ >= nodes;
  inference_.passes = repeats ? inference_.passes + 1 : 0;
  // A teacher may be asked in the middle of a training step.
  auto awaits_backward = [&](const ValuePtr& value) {
    return value->producer && value->producer->note.differentiable && value->producer->note.sequence >= forward_start_;
  };
  return inference_.passes >= kPassesOfLoop && std::ranges::none_of(held(true), awaits_backward);
}

int64_t Tape::begin_update() {
  if (updates_.empty() || updates_.back().end < next_sequence_) updates_.push_back({next_sequence_});
  updates_.back().end = INT64_MAX;
  return next_sequence_;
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
  restart_counts();
  nodes_since_cut_ = next_sequence_ - forward_start_;
  cut(std::move(roots), std::nullopt, forward_start_);
}

std::vector<ValuePtr> Tape::held(bool with_deferred) const {
  std::vector<ValuePtr> values;
  for (const auto& entry : pending_) {
    ValuePtr value = entry.lock();
    if (value && value->holders > 0 && !value->shelved && (with_deferred || !value->deferred))
      values.push_back(std::move(value));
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
    if (value->weight || value->producer->note.sequence < forward_start_) continue;
    wanted += value->bytes();
    under_autograd = under_autograd || value->producer->note.under_autograd;
  }
  return budget_(wanted, under_autograd) - kept;
}

void Tape::cut(std::vector<ValuePtr> roots, std::optional<const Value*> required, int64_t complete_before) {
  std::vector<std::shared_ptr<Node>> nodes = std::exchange(checks_, {});
  for (const ValuePtr& root : roots) nodes.push_back(root->producer);
  if (!required) kept_activations_.clear();
  int64_t room = required ? room_for_activations(roots) : 0;
  roots.clear();

  std::unordered_set<const Value*> replaced;
  auto keep = [&](const ValuePtr& value) {
    if (!required || value.get() == *required || value->weight || value->producer->note.sequence < forward_start_)
      return true;
    if (succeeds_another(*value, replaced)) return true;
    value->deferred = value->bytes() > room;
    if (value->deferred) return false;
    room -= value->bytes();
    kept_activations_.push_back(value);
    return true;
  };
  std::optional<Cut> made;
  if (!nodes.empty()) made = cut_out(std::move(nodes), pending_, keep);
  sweep_pending();
  if (!made) return;
  made->complete_before = complete_before;
  settled_ = std::max(settled_, run_(std::move(*made)));
  writes_.forget_before(settled_);
  while (!updates_.empty() && updates_.front().end <= settled_) updates_.pop_front();
}

void Tape::sweep_pending() {
  std::erase_if(pending_, [](const std::weak_ptr<Value>& entry) {
    const ValuePtr value = entry.lock();
    return !value || !value->producer;
  });
}

void Tape::put_back(const Retraction& retraction) {
  settled_ = std::max(settled_, retraction.settled);
  std::vector<ValuePtr> values;
  for (const auto& entry : retraction.versions) values.push_back(entry.second);
  for (const auto& entry : pending_) values.push_back(entry.lock());
  std::erase_if(values, [](const ValuePtr& value) { return !value || !value->producer; });
  std::ranges::sort(values, {}, [](const ValuePtr& value) { return std::pair(value->id, value.get()); });
  pending_.assign(values.begin(), std::unique(values.begin(), values.end()));
  for (const auto& step : retraction.steps) {
    if (step->call->outputs().empty()) checks_.push_back(step);
  }
}

std::optional<int64_t> Tape::find_seam(const Retraction& refused) const {
  std::vector<int64_t> seams;  // The steps at which inputs come in.
  std::unordered_set<const Value*> seen;
  for (const auto& step : refused.steps) {
    for (const ValuePtr& input : step->inputs) {
      if (is_input(input) && seen.insert(input.get()).second) seams.push_back(step->note.sequence);
    }
  }
  const std::span later = std::span(seams).subspan(seams.size() / 2);
  for (const int64_t seam : later.first(std::min(later.size(), kMostSeamsTried))) {
    if (gain_of_cut(seam) > 0) return seam;
  }
  return std::nullopt;
}

void Tape::cut_at_seam(int64_t seam) {
  input_room_ = std::clamp<int64_t>(gain_of_cut(seam), 1, input_room_);
  std::vector<ValuePtr> roots;
  for (const auto& entry : pending_) {
    ValuePtr value = entry.lock();
    if (value && !value->shelved && value->id.sequence < seam) roots.push_back(std::move(value));
  }
  auto later_checks = checks_;
  std::erase_if(checks_, [&](const auto& check) { return check->note.sequence >= seam; });
  std::erase_if(later_checks, [&](const auto& check) { return check->note.sequence < seam; });
  // They must be there again when this cut is refused too.
  const std::shared_ptr<void> restore(nullptr,
                                      [&](void*) { std::ranges::move(later_checks, std::back_inserter(checks_)); });
  cut(std::move(roots), std::nullopt, seam);
}

// On one device, some op of the step's first pass would have failed. Without a step, it is the first use of a module.
int64_t Tape::start_of_refused(const Retraction& refused) const {
  std::optional<int64_t> first_in_module;
  for (const auto& step : refused.steps) {
    const int64_t sequence = step->note.sequence;
    if (sequence < settled_) continue;
    auto holds_it = [&](const Stretch& update) { return update.begin <= sequence && sequence < update.end; };
    if (trains(*step) || std::ranges::any_of(updates_, holds_it)) return sequence;
    if (step->scope.module != nullptr && !first_in_module) first_in_module = sequence;
  }
  return first_in_module.value_or(next_sequence_);
}

int64_t Tape::abandon(const Retraction& retraction, const RunFailure& failure) {
  int64_t start = retraction.failed ? *retraction.failed : start_of_refused(retraction);
  for (const Stretch& update : std::exchange(updates_, {})) {
    if (update.begin <= start && start < update.end) start = update.begin;
  }
  start = std::max(start, settled_);

  const auto cause = std::make_shared<const FailedResult>(failure);
  std::vector<ValuePtr> values;
  for (const auto& entry : pending_) {
    const ValuePtr value = entry.lock();
    if (!value || !value->producer) continue;
    const Node& node = *values.emplace_back(value)->producer;
    const bool is_to_blame = retraction.failed ? node.note.sequence == retraction.failed
                                               : node.note.sequence >= start && (value->tainted || trains(node));
    if (is_to_blame || std::ranges::any_of(node.inputs, has_failed)) value->failure = cause;
    value->shelved = true;
  }
  writes_.undo_from(start, retraction.versions);
  std::erase_if(checks_, [&](const auto& check) {
    const int64_t sequence = check->note.sequence;
    return !retraction.failed || sequence >= *retraction.failed || std::ranges::any_of(check->inputs, has_failed);
  });
  for (const ValuePtr& value : values) {
    if (value->failure) value->producer.reset();
  }
  sweep_pending();
  marked_.clear();
  restart_counts();
  settled_ = forward_start_ = next_sequence_;
  return start;
}

}  // namespace meshwright
