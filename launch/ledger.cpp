#include "launch/ledger.h"

#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

namespace meshwright {
namespace {

constexpr int kReportVersion = 1;
// A job whose shapes never repeat makes plans without end, so the report lists only so many that no longer run.
constexpr size_t kMostUnloadedPlans = 10'000;

}  // namespace

void Ledger::add_rank(int rank, const std::string& node, int pid) { ranks_[rank] = {node, pid}; }

bool Ledger::record(const Message& message) {
  if (const auto* planned = message.as<wire::PlannedT>()) {
    record_plan(*planned);
  } else if (const auto* unload = message.as<wire::UnloadT>()) {
    record_unload(*unload);
  } else if (const auto* done = message.as<wire::DoneT>()) {
    ranks_.at(message.rank()).latest = *done;
    if (message.rank() == 0) record_run(*done);
  } else if (const auto* op = message.as<wire::HostOpT>()) {
    ++host_ops_[op->name];
    notice(
        op->name + " runs in the script's process, as no worker can run it. Its operands travel both ways." +
        (op->name.starts_with("aten::") ? "" : " If it is compiled code, name its library in cluster.op_libraries."));
  } else {
    return false;
  }
  return true;
}

void Ledger::Totals::add(const PlanEntry& plan) {
  searches += plan.facts.searched ? 1 : 0;
  moves += plan.facts.is_move ? plan.runs : 0;
  for (const auto& op : plan.facts.unsplit_ops) unsplit_ops[op->name] += op->count * plan.runs;
}

void Ledger::record_unload(const wire::UnloadT& unload) {
  unloaded_.insert(unloaded_.end(), unload.plans.begin(), unload.plans.end());
  for (; unloaded_.size() > kMostUnloadedPlans; unloaded_.pop_front()) {
    const PlanEntry& plan = plans_.at(unloaded_.front());
    unlisted_totals_.add(plan);
    unlisted_plans_ += plan.facts.is_move ? 0 : 1;
    plans_.erase(unloaded_.front());
  }
}

void Ledger::record_plan(const wire::PlannedT& planned) {
  plans_[planned.plan].facts = planned;
  for (const std::string& text : planned.notices) notice(text);
  for (const auto& op : planned.unsplit_ops) notice(op->name + " has no sharding rule, so every rank runs it whole.");
}

void Ledger::record_run(const wire::DoneT& done) {
  PlanEntry& plan = plans_.at(done.plan);
  (plan.runs++ == 0 ? plan.first_seconds : plan.later_seconds) += done.seconds;
  if (show_plans_ && plan.runs == 2 && !plan.facts.text.empty()) notice("the plan has " + plan.facts.text);
}

void Ledger::notice(const std::string& text) {
  if (said_.insert(text).second) out_ << concat("meshwright: ", text, '\n');
}

void Ledger::write_report(const std::filesystem::path& file) const {
  using Json = nlohmann::ordered_json;
  Json ranks = Json::array();
  for (const auto& [rank, entry] : ranks_) {
    ranks.push_back({{"rank", rank},
                     {"node", entry.node},
                     {"device", device_},
                     {"pid", entry.pid},
                     {"flops", entry.latest.flops},
                     {"sent_bytes", entry.latest.sent_bytes},
                     {"weight_bytes", entry.latest.weight_bytes},
                     {"peak_bytes", entry.latest.peak_bytes},
                     {"reserved_bytes", entry.latest.reserved_bytes},
                     {"peak_rss_bytes", entry.latest.peak_rss_bytes}});
  }
  Json plans = Json::array();
  Totals totals = unlisted_totals_;
  for (const auto& [id, plan] : plans_) {
    totals.add(plan);
    if (plan.facts.is_move) continue;
    Json phases = Json::object();
    for (const auto& phase : plan.facts.phases) phases[phase->name] = phase->seconds;
    Counts conversions;
    for (const auto& kind : plan.facts.conversions) conversions[kind->name] = kind->count;
    // The first run also prepares kernels and touches new memory.
    const double seconds = plan.runs > 1 ? plan.later_seconds / static_cast<double>(plan.runs - 1) : plan.first_seconds;
    plans.push_back({{"mesh", plan.facts.mesh},
                     {"stages", plan.facts.stages},
                     {"micro_batches", plan.facts.micro_batches},
                     {"ops", plan.facts.ops},
                     {"recomputed_ops", plan.facts.recomputed_ops},
                     {"conversions", conversions},
                     {"runs", plan.runs},
                     {"planning_seconds", plan.facts.planning_seconds},
                     {"planning_phases", phases},
                     {"predicted_seconds", plan.facts.predicted_seconds},
                     {"predicted_unsplit_seconds", plan.facts.predicted_unsplit_seconds},
                     {"measured_seconds", seconds},
                     {"predicted_peak_bytes", plan.facts.predicted_peak_bytes},
                     {"arena_bytes", plan.facts.arena_bytes}});
  }
  const Json report = {{"version", kReportVersion},
                       {"ranks", ranks},
                       {"transport", transport_},
                       {"plans", plans},
                       {"unlisted_plans", unlisted_plans_},
                       {"searches", totals.searches},
                       {"host_ops", host_ops_},
                       {"unsplit_ops", totals.unsplit_ops},
                       {"moves", totals.moves},
                       {"calibration_seconds", calibration_seconds_},
                       {"recoveries", Json::array()}};
  std::ofstream stream(file);
  stream << report.dump(2) << std::endl;
  if (!stream) fail("cannot write the report ", file.string(), ": ", std::strerror(errno));
}

}  // namespace meshwright
