#include "daemon/planning_service.h"

#include <chrono>

#include "comm/control/message_parts.h"
#include "ops/allowed_ops.h"
#include "ops/sources.h"
#include "planner/explain/shortage.h"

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

std::map<std::string, int> count_conversions(const Plan& plan) {
  std::map<std::string, int> counts;
  for (const Stage& stage : plan.stages) {
    for (const Instruction& instruction : stage.instructions) {
      const auto* boxing = std::get_if<Boxing>(&instruction.action);
      if (boxing == nullptr) continue;
      for (const Conversion& conversion : boxing->conversions) {
        if (stage.mesh.contains(plan.buffers[conversion.to].mesh.first)) ++counts[name_of(boxing->kind)];
      }
    }
  }
  return counts;
}

std::vector<wire::UnsplitT> unsplit_ops(const Planned& planned) {
  const Plan& plan = planned.segment.plan;
  std::vector<wire::UnsplitT> found;
  for (const Stage& stage : plan.stages) {
    for (Cursor at(stage, plan.micro_batches); !planned.unsplit_ops.empty() && !at.done(); at.advance()) {
      const auto* compute = std::get_if<Compute>(&at.instruction().action);
      const std::string name = compute == nullptr ? "" : ops::reported_name(compute->op).text();
      if (!planned.unsplit_ops.contains(name)) continue;
      auto known = std::ranges::find(found, name, &wire::UnsplitT::name);
      if (known == found.end()) known = found.insert(known, {.name = name, .origin = compute->op.origin});
      known->seconds += compute->seconds;
    }
  }
  return found;
}

// In units that a correction of the cluster's figures leaves as they are.
void note_pace(const SegmentPlan& segment, const Hardware& hardware, wire::PlannedT& facts) {
  const TimeSpent& time = segment.forecast.time;
  const double computing =
      std::ranges::max(segment.forecast.stages, {}, &Forecast::OfStage::computing_seconds).computing_seconds;
  auto on = [&](Link Hardware::*link, int ends) {
    return ends > 1 ? seconds_on_link(segment.plan, hardware, link) : 0;
  };
  const double near = on(&Hardware::within_node, hardware.devices_per_node);
  const double far = on(&Hardware::between_nodes, hardware.nodes);
  const double on_link = std::max(near, far);
  facts.predicted_work = computing * hardware.per_second.matmul_flops;
  facts.depends_on_network = far > near;
  facts.predicted_traffic = on_link * (far > near ? hardware.between_nodes : hardware.within_node).bytes_per_second;
  facts.predicted_waiting_work = (time.total() - time.script - computing - on_link) * hardware.per_second.matmul_flops;
}

wire::PlannedT facts_of(const Planned& planned, const Hardware& hardware) {
  const Plan& plan = planned.segment.plan;
  wire::PlannedT facts;
  facts.plan = planned.id;
  facts.is_move = planned.is_move;
  facts.mesh = plan.stages[0].mesh.axes;
  facts.stages = planned.alone ? 1 : static_cast<int>(plan.stages.size());
  facts.micro_batches = plan.micro_batches;
  facts.ops = planned.ops;
  facts.recomputed_ops = planned.segment.recomputed_ops;
  facts.arena_bytes = std::ranges::max_element(plan.stages, {}, &Stage::arena_bytes)->arena_bytes;
  facts.searched = planned.searched;
  for (size_t part = 0; planned.effort && part < Stopwatch::kNames.size(); ++part) {
    wire::TimingT& phase = *facts.phases.emplace_back(std::make_unique<wire::TimingT>());
    phase.name = Stopwatch::kNames.at(part);
    phase.seconds = planned.effort->seconds.at(part);
  }
  facts.predicted_seconds = planned.segment.forecast.time.total();
  if (planned.has_work && planned.sizing.stages.empty()) note_pace(planned.segment, hardware, facts);
  for (const wire::UnsplitT& op : unsplit_ops(planned)) facts.predicted_unsplit_seconds += op.seconds;
  facts.predicted_peak_bytes = planned.segment.peak_bytes();
  facts.unsplit_ops = counts_of(planned.unsplit_ops);
  facts.conversions = counts_of(count_conversions(plan));
  facts.notices = planned.notices;
  if (planned.effort) facts.text = planned.summary;
  return facts;
}

MeasureScratch measuring_by(PlanningService::AskWorker ask_worker) {
  if (!ask_worker) return {};
  return [ask_worker = std::move(ask_worker)](const Plan& ops, int64_t memory_limit) {
    wire::MeasureScratchT order;
    order.memory_limit = memory_limit;
    return ask_worker(Message(order, -1, Blob::of(encode(ops, 0)))).scratch_bytes;
  };
}

Hardware able_to(Hardware hardware, const Capabilities& capabilities) {
  hardware.capabilities = capabilities;
  return hardware;
}

}  // namespace

PlanningService::PlanningService(const Hardware& hardware, const Options& options, AskWorker ask_worker)
    : planner_(able_to(hardware, options.capabilities), options.settings.pins, measuring_by(std::move(ask_worker))),
      options_(options) {
  const Settings& settings = options.settings;
  planner_.number_plans_from(options.first_plan);
  if (!settings.computes() && !settings.pins.memory_limit) planner_.tolerate_shortage();
  if (!settings.dumps_passes) return;
  planner_.dump_passes([this](const std::string& folder, const std::string& file, const std::string& text) {
    wire::PassDumpT dump;
    dump.folder = folder;
    dump.file = file;
    const Blob payload = Blob::allocate(text.size());
    std::ranges::copy(std::as_bytes(std::span(text)), payload.bytes.begin());
    dumps_.emplace_back(std::move(dump), -1, payload);
  });
}

// Only a worker can tell which ops its libraries have, and it checks each plan again.
Graph PlanningService::read_graph(const Blob& bytes) const {
  Graph graph = decode_graph(bytes.bytes);
  for (const Op& op : graph.ops) require_allowed(op, [this](const std::string&) { return options_.has_op_libraries; });
  for (Module& module : graph.modules) module.stage = options_.frees_stages ? -1 : module.stage;
  return graph;
}

Message PlanningService::ready(const Planned* planned) const {
  wire::PlanReadyT answer;
  answer.plan = planned == nullptr ? -1 : planned->id;
  if (planned != nullptr) {
    answer.has_work = planned->has_work;
    answer.spare_bytes = planner_.spare_bytes(*planned);
    answer.memory_limit = planner_.memory_limit();
    answer.inputs = to_wire(planned->segment.inputs);
    answer.outputs = to_wire(planned->segment.outputs);
    answer.sizing = planned->sizing.placements.flatten();
    answer.seconds = planned->segment.forecast.time.total();
    for (const wire::UnsplitT& op : unsplit_ops(*planned))
      answer.unsplit.push_back(std::make_unique<wire::UnsplitT>(op));
    answer.has_range = !planned->sizing.stages.empty();
  }
  return Message(std::move(answer));
}

bool PlanningService::takes(const Message& message) {
  using enum wire::Body;
  return std::ranges::count(std::array{PlanRequest, MoveRequest, StepRequest, Describe, Forget, Hardware},
                            message.kind()) > 0;
}

Message PlanningService::reply_to(const Message& request) {
  if (const auto* asked = request.as<wire::PlanRequestT>()) {
    if (!request.payload.bytes.empty())
      planner_.add_segment(asked->segment, read_graph(request.payload), Sizing::parse(asked->sizing));
    try {
      return ready(&planner_.plan(asked->segment, from_wire(asked->inputs), asked->held_bytes, asked->sizes));
    } catch (const Shortage& shortage) {
      wire::NoRoomT refusal;
      refusal.text = shortage.what();
      return Message(std::move(refusal));
    }
  }
  if (const auto* moves = request.as<wire::MoveRequestT>()) return ready(&planner_.plan_moves(from_wire(*moves)));
  if (const auto* step = request.as<wire::StepRequestT>()) return ready(planner_.plan_step(from_wire(*step)));
  if (const auto* corrected = request.as<wire::HardwareT>()) {
    planner_.correct(from_wire(*corrected));
    return ready(nullptr);
  }
  if (const auto* evicted = request.as<wire::ForgetT>()) {
    wire::UnloadT unload;
    unload.plans = planner_.forget(evicted->segments, evicted->moves);
    return Message(std::move(unload));
  }
  wire::DescriptionT description;
  const wire::DescribeT& wanted = *request.as<wire::DescribeT>();
  description.summary = planner_.summary(wanted.plan);
  description.details = planner_.details(wanted.plan);
  if (wanted.page) description.page = planner_.page(wanted.plan);
  return Message(std::move(description));
}

PlanningService::Answer PlanningService::answer(const Message& request) {
  const auto start = std::chrono::steady_clock::now();
  const int first_new = planner_.plans_made();
  Answer answer{.for_script = reply_to(request)};
  answer.for_launcher = std::exchange(dumps_, {});
  if (const auto* unload = answer.for_script.as<wire::UnloadT>()) answer.for_launcher.emplace_back(*unload);
  if (auto* told = answer.for_script.envelope.body.AsDescription(); told != nullptr && !told->page.empty()) {
    wire::DescriptionT drawn;
    drawn.page = std::move(told->page);
    answer.for_launcher.emplace_back(std::move(drawn));
  }
  for (int id = first_new; id < planner_.plans_made(); ++id) {
    const Planned& planned = planner_.plans().at(id);
    const Plan& plan = planned.segment.plan;
    wire::LoadT load;
    load.plan = planned.id;
    load.memory_limit = planner_.memory_limit();
    for (size_t stage = 0; stage < plan.stages.size() && options_.settings.computes(); ++stage) {
      if (!planned.sizing.stages.empty()) load.sizing = planned.sizing.stages[stage].flatten();
      load.ranks = plan.stages[stage].mesh.ranks();
      answer.loads.emplace_back(load, plan.stages[stage].mesh.first, Blob::of(encode(plan, stage)));
    }
    wire::PlannedT facts = facts_of(planned, planner_.hardware());
    if (id == first_new)
      facts.planning_seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    answer.for_launcher.emplace_back(std::move(facts));
  }
  return answer;
}

}  // namespace meshwright
