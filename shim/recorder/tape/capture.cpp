#include "shim/recorder/tape/capture.h"

#include <algorithm>

namespace meshwright {
namespace {

thread_local CaptureWriter* open_writer = nullptr;

constexpr const char* kStrayTensor = "it uses a tensor that is not among its inputs";

}  // namespace

void Capture::replay(Tape& tape, std::vector<ValuePtr>& values, const std::vector<int64_t>& keys, const Site& caller,
                     bool differentiable) const {
  for (const auto& [constant, upload] : uploads) {
    values[constant.slot] = std::make_shared<Value>(constant.geometry);
    values[constant.slot]->upload = upload;
  }
  std::vector<ValuePtr> outputs;
  for (const Step& step : steps) {
    const auto node = std::make_shared<Node>();
    node->call = step.call;
    node->inputs.reserve(step.inputs.size());
    for (const int slot : step.inputs) node->inputs.push_back(slot == kNoSlot ? nullptr : values[slot]);
    node->scalars = step.scalars;
    for (const auto& [place, key] : step.draws) node->scalars[place] = keys[key];
    node->note.site = step.site;
    if (step.site.script.file == nullptr) {
      node->note.site.script = caller.script;
      if (step.site.library.file == nullptr) node->note.site.library = caller.library;
    }
    node->scope = step.scope;
    node->math = step.math;
    // A capture is recorded below autograd, and replayed for it only where an input needs a gradient.
    node->note.under_autograd = step.under_autograd;
    node->note.differentiable = differentiable;
    outputs.clear();
    for (const auto& [slot, geometry] : step.outputs) {
      if (slot != kNoSlot) values[slot] = std::make_shared<Value>(geometry);
      outputs.push_back(slot == kNoSlot ? nullptr : values[slot]);
    }
    tape.append(node, outputs);
  }
}

CaptureWriter* CaptureWriter::current() { return open_writer; }

void CaptureWriter::open(const CaptureWriter* forward) {
  if (forward != nullptr) {
    *this = *forward;
    capture_ = {.slot_count = capture_.slot_count, .key_count = capture_.key_count};
    // A replay keeps only what autograd had saved.
    std::erase_if(slots_, [](const auto& entry) { return entry.first->holders == 0; });
  }
  cell_ids_.emplace_back(Cell::next_id(), INT64_MAX);
  open_writer = this;
}

void CaptureWriter::close() {
  cell_ids_.back().second = Cell::next_id();
  open_writer = nullptr;
}

int CaptureWriter::add_input(const ValuePtr& value) {
  values_.push_back(value);
  return slots_[value.get()] = capture_.slot_count++;
}

void CaptureWriter::add_step(const Node& node, const std::vector<ValuePtr>& outputs) {
  Capture::Step step{.call = node.call,
                     .scalars = node.scalars,
                     .site = node.note.site,
                     .scope = node.scope,
                     .math = node.math,
                     .under_autograd = node.note.under_autograd};
  for (const ValuePtr& input : node.inputs) step.inputs.push_back(slot_of(input));
  for (const ValuePtr& output : outputs) {
    step.outputs.push_back(output ? Capture::Output{add_input(output), output->geometry} : Capture::Output());
  }
  // Keys travel as plain numbers, as through attention's saved settings. No other number matches their 64 random bits.
  for (size_t place = 0; place < node.scalars.size(); ++place) {
    const auto* number = std::get_if<int64_t>(&node.scalars[place]);
    const auto key = number == nullptr ? keys_.end() : keys_.find(*number);
    if (key != keys_.end()) step.draws.emplace_back(place, key->second);
  }
  capture_.steps.push_back(std::move(step));
}

void CaptureWriter::note_key(int64_t key) {
  if (keys_.try_emplace(key, capture_.key_count).second) ++capture_.key_count;
}

void CaptureWriter::check(const Cell& cell) const {
  auto covers = [&](const auto& ids) { return ids.first <= cell.id() && cell.id() < ids.second; };
  require(std::ranges::any_of(cell_ids_, covers), kStrayTensor);
}

int CaptureWriter::slot_of(const ValuePtr& value) {
  if (!value) return Capture::kNoSlot;
  if (const auto known = slots_.find(value.get()); known != slots_.end()) return known->second;
  if (!value->upload) fail(kStrayTensor);
  const int slot = add_input(value);
  capture_.uploads.emplace_back(Capture::Output{slot, value->geometry}, *value->upload);
  return slot;
}

std::vector<int> CaptureWriter::held_slots() const {
  std::vector<int> held;
  for (int slot = 0; slot < std::ssize(values_); ++slot) {
    if (values_[slot]->holders > 0) held.push_back(slot);
  }
  return held;
}

}  // namespace meshwright
