#include "shim/recorder/runner.h"

namespace meshwright {

Session& Runner::session() {
  if (failure_) fail(*failure_);
  if (!session_) session_ = std::make_shared<Session>(ticket_);
  return *session_;
}

void Runner::synchronize() {
  if (session_) session().synchronize();
}

const PlanInfo& Runner::plan_for(Cut& cut) {
  std::vector<Layout> layouts;
  for (const ValuePtr& input : cut.inputs) layouts.push_back(input->resident ? input->resident->layout : Layout());
  const auto [entry, is_new] = segments_.try_emplace(std::move(cut.segment), Known{std::ssize(segments_)});
  Known& known = entry->second;
  auto plan = known.plans.find(layouts);
  if (plan == known.plans.end()) {
    const Graph graph = is_new ? build_graph(entry->first) : Graph();
    plan = known.plans.emplace(layouts, session().plan(known.id, is_new ? &graph : nullptr, layouts)).first;
  }
  return plan->second;
}

void Runner::run(Cut cut) try {
  Session& job = session();
  std::vector<bool> kept;
  for (const Segment::Input& input : cut.segment.inputs) kept.push_back(input.kept);
  const PlanInfo& plan = plan_for(cut);

  std::vector<Handle> inputs;
  for (size_t index = 0; index < cut.inputs.size(); ++index) {
    Value& input = *cut.inputs[index];
    if (input.upload) {
      const Layout& layout = plan.inputs[index];
      input.resident = {session_, job.upload(input.geometry->type(), layout, *input.upload), layout};
      input.upload.reset();
    }
    inputs.push_back(input.resident.value().handle);
    if (!kept[index]) input.resident.reset();  // The run consumes it.
  }
  auto locate = [sites = std::move(cut.sites)](int origin) { return sites.at(origin).describe(); };
  const std::vector<Handle> outputs = job.run(plan, std::move(inputs), cut.scalars, std::move(locate));
  for (size_t index = 0; index < outputs.size(); ++index) {
    cut.outputs[index]->resident = {session_, outputs[index], plan.outputs[index]};
  }
} catch (const std::exception& error) {
  failure_ = error.what();
  throw;
}

}  // namespace meshwright
