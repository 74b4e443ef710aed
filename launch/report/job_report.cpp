#include "launch/report/job_report.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "launch/report/figures.h"

namespace meshwright {
namespace {

constexpr int kReportVersion = 1;
// A job whose shapes never repeat makes plans without end, so the report lists only so many that no longer run.
constexpr size_t kMostUnloadedPlans = 10'000;

}  // namespace

void JobReport::note_attempt(const std::vector<Worker>& workers) {
  std::vector<RankEntry> earlier = std::exchange(ranks_, {});
  for (const Worker& worker : workers) {
    RankEntry& entry = ranks_.emplace_back(RankEntry{worker});
    const auto before = std::ranges::find(earlier, worker.node, [](const RankEntry& each) { return each.worker.node; });
    if (before == earlier.end()) continue;
    entry.totals = before->totals;
    entry.totals.note_new_worker();
    earlier.erase(before);
  }
}

std::vector<RankTotals> JobReport::totals() const {
  std::vector<RankTotals> all;
  for (const RankEntry& entry : ranks_) all.push_back(entry.totals);
  return all;
}

void JobReport::begin_recovery(const std::string& node, const std::string& cause) {
  recoveries_.push_back({node, cause, std::chrono::steady_clock::now()});
  out_ << concat("meshwright: ", cause, "\nmeshwright: recovering...\n");
}

void JobReport::note_loss(const std::string& node, const std::string& cause) {
  if (recoveries_.empty() || recoveries_.back().seconds) return begin_recovery(node, cause);
  out_ << concat("meshwright: ", cause, '\n');
  Recovery& latest = recoveries_.back();
  latest.node = node;
  latest.cause += '\n' + cause;
}

void JobReport::note_restored() {
  for (Recovery& each : recoveries_) {
    if (!each.seconds) each.restore_seconds = each.age();
  }
}

void JobReport::end_recovery() {
  const auto first = std::ranges::find_if(recoveries_, [](const Recovery& each) { return !each.seconds; });
  if (first == recoveries_.end()) return;
  for (auto each = first; each != recoveries_.end(); ++each) each->seconds = each->age();
  out_ << concat("meshwright: recovered in ", seconds_text(*first->seconds), ", on ", ranks_.size(),
                 ranks_.size() == 1 ? " rank\n" : " ranks\n");
}

void JobReport::record(const Message& message) {
  if (const auto* planned = message.as<wire::PlannedT>()) {
    record_plan(*planned);
  } else if (const auto* unload = message.as<wire::UnloadT>()) {
    record_unload(*unload);
  } else if (const auto* done = message.as<wire::DoneT>()) {
    ranks_.at(message.rank()).totals.add(*done);
    longest_run_ = std::max(longest_run_, done->seconds);
    if (message.rank() == 0) record_run(*done);
  } else if (const auto* moved = message.as<wire::MovePeakT>()) {
    int64_t& peak = plans_[moved->plan].move_peak_bytes;
    peak = std::max(peak, moved->bytes);
  } else if (const auto* op = message.as<wire::HostOpT>()) {
    ++host_ops_[op->name];
    notice(
        op->name + " runs in the script's process, as no worker can run it. Its operands travel both ways." +
        (op->name.starts_with("aten::") ? "" : " If it is compiled code, name its library in cluster.op_libraries."));
  } else if (const auto* news = message.as<wire::NoticeT>()) {
    notice(news->text);
  } else if (const auto* traffic = message.as<wire::TrafficT>()) {
    script_traffic_ = *traffic;
  } else if (const auto* taken = message.as<wire::SnapshottedT>()) {
    snapshots_ = {snapshots_.count + 1, snapshots_.seconds + taken->seconds, taken->bytes,
                  std::max(snapshots_.most_journal_bytes, taken->journal_bytes)};
  }
}

void JobReport::Totals::add(const PlanEntry& plan) {
  searches += plan.facts.searched ? 1 : 0;
  moves += plan.facts.is_move ? plan.runs : 0;
  for (const auto& op : plan.facts.unsplit_ops) unsplit_ops[op->name] += op->count * plan.runs;
}

void JobReport::record_unload(const wire::UnloadT& unload) {
  unloaded_.insert(unloaded_.end(), unload.plans.begin(), unload.plans.end());
  for (; unloaded_.size() > kMostUnloadedPlans; unloaded_.pop_front()) {
    const PlanEntry& plan = plans_[unloaded_.front()];
    unlisted_totals_.add(plan);
    unlisted_plans_ += plan.facts.is_move ? 0 : 1;
    plans_.erase(unloaded_.front());
  }
}

void JobReport::record_plan(const wire::PlannedT& planned) {
  plans_[planned.plan].facts = planned;
  longest_run_ = std::max(longest_run_, planned.predicted_seconds);
  for (const std::string& text : planned.notices) notice(text);
}

void JobReport::record_run(const wire::DoneT& done) {
  PlanEntry& plan = plans_.at(done.plan);
  (plan.runs++ == 0 ? plan.first_seconds : plan.later_seconds) += done.seconds;
  if (show_plans_ && plan.runs == 2 && !plan.facts.text.empty()) notice("the plan has " + plan.facts.text);
}

void JobReport::notice(const std::string& text) {
  if (said_.insert(text).second) out_ << concat("meshwright: ", text, '\n');
}

void JobReport::publish(Metrics& metrics) const {
  metrics.add("recoveries_total", "Failures that the job has tried to recover from.",
              static_cast<double>(recoveries_.size()));
  metrics.add("snapshots_total", "Whole snapshots.", static_cast<double>(snapshots_.count));
  for (size_t rank = 0; rank < ranks_.size(); ++rank)
    ranks_[rank].totals.publish(metrics, {{"node", ranks_[rank].worker.node}, {"rank", concat(rank)}});
}

void JobReport::write_report(const std::filesystem::path& file) const {
  using Json = nlohmann::ordered_json;
  Json ranks = Json::array();
  for (const RankEntry& entry : ranks_) {
    const std::optional<double> hit_rate = entry.totals.cache_hit_rate();
    ranks.push_back({{"rank", ranks.size()},
                     {"node", entry.worker.node},
                     {"device", device_},
                     {"pid", entry.worker.pid},
                     {"flops", entry.totals.flops},
                     {"sent_bytes", entry.totals.sent_bytes},
                     {"weight_bytes", entry.totals.weight_bytes},
                     {"peak_bytes", entry.totals.peak_bytes},
                     {"reserved_bytes", entry.totals.reserved_bytes},
                     {"peak_rss_bytes", entry.totals.peak_rss_bytes},
                     {"host_bytes", entry.totals.host_bytes},
                     {"disk_bytes", entry.totals.disk_bytes},
                     {"prefetched_rows", entry.totals.prefetched_rows},
                     {"cache_hit_rate", hit_rate ? Json(*hit_rate) : Json()}});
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
                     {"predicted_peak_bytes", std::max(plan.facts.predicted_peak_bytes, plan.move_peak_bytes)},
                     {"arena_bytes", plan.facts.arena_bytes}});
  }
  Json recoveries = Json::array();
  for (const Recovery& each : recoveries_) {
    recoveries.push_back({{"node", each.node},
                          {"cause", each.cause},
                          {"seconds", each.seconds.value_or(each.age())},
                          {"restore_seconds", each.restore_seconds}});
  }
  const Json snapshots = {{"count", snapshots_.count},
                          {"seconds", snapshots_.seconds},
                          {"bytes", snapshots_.bytes},
                          {"most_journal_bytes", snapshots_.most_journal_bytes}};
  const Json script = {{"sent_bytes", script_traffic_.sent_bytes}, {"received_bytes", script_traffic_.received_bytes}};
  const Json report = {{"version", kReportVersion},
                       {"ranks", ranks},
                       {"script", script},
                       {"transport", transport_},
                       {"plans", plans},
                       {"unlisted_plans", unlisted_plans_},
                       {"searches", totals.searches},
                       {"host_ops", host_ops_},
                       {"unsplit_ops", totals.unsplit_ops},
                       {"moves", totals.moves},
                       {"calibration_seconds", calibration_seconds_},
                       {"snapshots", snapshots},
                       {"recoveries", recoveries}};
  std::ofstream stream(file);
  stream << report.dump(2, ' ', false, Json::error_handler_t::replace) << std::endl;
  if (!stream) fail("cannot write the report ", file.string(), ": ", std::strerror(errno));
}

}  // namespace meshwright
