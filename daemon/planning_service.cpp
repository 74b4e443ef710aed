#include "daemon/planning_service.h"

#include <chrono>

namespace meshwright {
namespace {

std::vector<std::unique_ptr<wire::CountT>> counts_of(const std::map<std::string, int>& counts) {
  std::vector<std::unique_ptr<wire::CountT>> list;
  for (const auto& [name, count] : counts) {
    list.push_back(std::make_unique<wire::CountT>());
    list.back()->name = name;
    list.back()->count = count;
  }
  return list;
}

WireLayouts layouts_of(const Program& program, const std::vector<Binding>& bindings) {
  std::vector<Layout> layouts;
  for (const Binding& binding : bindings) layouts.push_back(program.buffers[binding.buffer].layout);
  return to_wire(layouts);
}

wire::PlannedT describe(const Planned& planned) {
  wire::PlannedT facts;
  facts.mesh = planned.plan[0].mesh.axes;
  facts.ops = planned.summary.ops;
  facts.searched = planned.searched;
  facts.predicted_seconds = planned.summary.predicted_seconds;
  facts.predicted_peak_bytes = planned.summary.predicted_peak_bytes;
  facts.unsplit_ops = counts_of(planned.summary.unsplit_ops);
  facts.conversions = counts_of(planned.summary.conversions);
  facts.notices = planned.notices;
  facts.text = planned.summary.text;
  return facts;
}

}  // namespace

PlanningService::PlanningService(const wire::StartJobT& job) {
  hardware_.ranks = job.nodes * job.devices_per_node;
  hardware_.flops_per_second *= job.threads;
  if (job.nodes > 1) hardware_.between_ranks = job.loopback ? Hardware::kLoopback : Hardware::kNetwork;
  if (job.data >= 0) pins_.data = job.data;
  if (job.tensor >= 0) pins_.tensor = job.tensor;
  if (job.random_plan >= 0) pins_.random_plan = job.random_plan;
}

PlanningService::Answer PlanningService::answer(const Message& request) {
  const auto start = std::chrono::steady_clock::now();
  const auto& asked = *request.as<wire::PlanRequestT>();
  if (!segments_.contains(asked.segment)) {
    segments_.try_emplace(asked.segment, decode_graph(request.payload.bytes), hardware_, pins_);
  }
  Placements placements;
  for (const Layout& layout : from_wire(asked.inputs)) {
    placements.push_back(layout.empty() ? std::nullopt : std::optional(layout[0]));
  }
  const Planned planned = segments_.at(asked.segment).plan(placements);

  Answer answer;
  wire::LoadT load;
  load.plan = plans_++;
  for (const Program& program : planned.plan)
    answer.programs.emplace_back(load, program.rank, Blob::of(encode(program)));

  wire::PlanReadyT ready;
  ready.plan = load.plan;
  ready.inputs = layouts_of(planned.plan[0], planned.plan[0].inputs);
  ready.outputs = layouts_of(planned.plan[0], planned.plan[0].outputs);
  answer.ready = Message(std::move(ready));

  wire::PlannedT facts = describe(planned);
  facts.plan = load.plan;
  facts.planning_seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  answer.planned = Message(std::move(facts));
  return answer;
}

}  // namespace meshwright
