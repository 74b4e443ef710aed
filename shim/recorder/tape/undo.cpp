#include "shim/recorder/tape/undo.h"

namespace meshwright {
namespace {

ValuePtr find_version(const std::weak_ptr<Value>& known, const Value::Id& id, const Versions& versions) {
  if (ValuePtr value = known.lock()) return value;
  const auto made_again = versions.find(id);
  return made_again == versions.end() ? nullptr : made_again->second;
}

}  // namespace

Undo::Undo(Cut& cut)
    : segment_(std::move(cut.segment)),
      notes_(std::move(cut.notes)),
      outputs_(cut.outputs.begin(), cut.outputs.end()),
      scalars_(cut.scalars),
      math_(cut.math),
      complete_before_(cut.complete_before) {
  for (const ValuePtr& value : cut.inputs) inputs_.push_back({value, value->id, value->tainted});
}

std::vector<std::shared_ptr<Node>> Undo::restore(Versions& versions, std::vector<ValuePtr>& inputs) const {
  for (size_t index = 0; index < inputs_.size(); ++index) {
    const Input& input = inputs_[index];
    ValuePtr value = find_version(input.value, input.id, versions);
    if (!value) {
      value = std::make_shared<Value>(segment_.inputs[index].geometry);
      value->id = input.id;
      value->weight = segment_.inputs[index].weight;
      value->tainted = input.tainted;
    }
    inputs.push_back(versions[input.id] = value);
  }
  for (const auto& output : outputs_) {
    if (const ValuePtr value = output.lock()) versions[value->id] = value;
  }

  std::vector<std::shared_ptr<Node>> nodes;
  auto operand = segment_.operands.begin();
  auto scalar = scalars_.begin();
  for (const StepNote& note : notes_) {
    const auto node = std::make_shared<Node>();
    node->call = segment_.steps[nodes.size()];
    node->scope = segment_.scopes[nodes.size()];
    node->note = note;
    node->math = math_;
    const auto first_scalar = std::exchange(scalar, scalar + node->call->scalar_count());
    node->scalars.assign(first_scalar, scalar);
    for (size_t count = node->call->operands.size(); count > 0; --count) {
      const auto [step, output] = *operand++;
      node->inputs.push_back(step == Segment::Ref::kNothing ? nullptr
                             : step == Segment::Ref::kInput ? inputs[output]
                                                            : versions.at({notes_[step].sequence, output}));
    }
    int output = 0;
    for (const GeometryPtr& geometry : node->call->outputs()) {
      const int index = output++;
      if (!geometry) continue;
      ValuePtr& value = versions[{note.sequence, index}];
      // A step that runs again for a deferred value may have left its results on the workers the first time.
      if (value && !value->producer && std::ranges::count(inputs, value) > 0) continue;
      if (!value) value = std::make_shared<Value>(geometry);
      value->resident.reset();
      value->come_from(node, index);
    }
    nodes.push_back(node);
  }
  return nodes;
}

void WriteLog::add(Cell& cell, int64_t time, Kind kind) {
  if (cell.value()) {
    writes_.push_back({cell.weak_from_this(), cell.id(), time, kind, cell.value(), cell.value()->id, cell.base()});
  } else {
    cell.first_written = time;
  }
}

void WriteLog::add_rebinding(Cell& cell, Geometry view, Cell& heir, int64_t offset, int64_t time) {
  add(cell, time, Kind::kOp);  // So that its value is known after it has gone.
  rebindings_.push_back({time, cell.id(), std::move(view), heir.weak_from_this(), heir.id(), offset});
}

void WriteLog::forget_before(int64_t time) {
  while (!writes_.empty() && writes_.front().time < time) writes_.pop_front();
  while (!rebindings_.empty() && rebindings_.front().time < time) rebindings_.pop_front();
}

void WriteLog::find_forerunners(int64_t time, const Versions& versions) {
  std::map<int64_t, const Write*> first_writes;
  for (const Write& write : writes_) {
    if (write.time >= time) first_writes.try_emplace(write.cell_id, &write);
  }
  std::map<std::pair<int64_t, int64_t>, const Rebinding*> firsts;  // Of the chain that leads to a cell and offset.
  for (const Rebinding& each : rebindings_) {
    if (each.time < time) continue;
    const auto before = firsts.find({each.cell_id, each.view.offset});
    const Rebinding* first = firsts[{each.heir_id, each.offset}] = before == firsts.end() ? &each : before->second;
    const std::shared_ptr<Cell> heir = each.heir.lock();
    if (!heir || !heir->value() || heir->value()->id.sequence < time) continue;
    const Write& write = *first_writes.at(first->cell_id);
    const ValuePtr value = find_version(write.earlier, write.earlier_id, versions);
    if (value && !value->failure) heir->forerunners[each.offset] = {value, write.earlier_base, first->view};
  }
  std::erase_if(rebindings_, [&](const Rebinding& each) { return each.time >= time; });
}

void WriteLog::undo_from(int64_t time, const Versions& versions) {
  find_forerunners(time, versions);
  struct Contents {
    ValuePtr value;
    GeometryPtr base;
    bool stays = false;
  };
  std::map<std::shared_ptr<Cell>, Contents> earlier;
  for (; !writes_.empty() && writes_.back().time >= time; writes_.pop_back()) {
    const Write& write = writes_.back();
    const std::shared_ptr<Cell> cell = write.cell.lock();
    if (!cell || cell->first_written >= time) continue;
    Contents& contents = earlier.try_emplace(cell, Contents{cell->value(), cell->base()}).first->second;
    contents.stays = contents.stays || (write.kind == Kind::kCopy && contents.value && !contents.value->failure);
    if (!contents.stays) contents = {find_version(write.earlier, write.earlier_id, versions), write.earlier_base};
  }
  for (const auto& [cell, contents] : earlier) {
    if (contents.value && contents.value != cell->value()) cell->assign(contents.value, contents.base);
  }
}

}  // namespace meshwright
