#include "launch/job.h"

#include <algorithm>
#include <cmath>

#include <cstring>
#include <fstream>
#include "comm/control/message_parts.h"
#include "comm/control/worker_link.h"
#include "launch/links.h"
#include "launch/reservation.h"

namespace meshwright {
namespace {

constexpr std::chrono::seconds kAnswerLimit{10};
// A GPU's driver can take long to free a worker's memory.
constexpr std::chrono::seconds kHaltLimit{60};
constexpr double kFirstStartSeconds = 180;
// Later workers may take so many times as long to meet as the first did.
constexpr int64_t kSlowerStart = 10;
// An `auto` stall timeout is so many of the longest run, but never short: a GPU does not say how far it is.
constexpr double kRunsOfAStall = 10;
constexpr double kShortestStall = 60;

Fleet::Timeouts timeouts_of(const JobConfig& config, const Daemons& daemons) {
  // A launcher that has been stopped with Ctrl-Z keeps its own daemons, as nobody else waits for them.
  return {config.recovery.timeout, daemons.are_local() ? 0 : config.recovery.timeout};
}

}  // namespace

Job::Job(EventLoop& loop, const LaunchRequest& request, const Daemons& daemons, Ledger& ledger, Overhear overhear)
    : config_(request.config),
      request_(request),
      ledger_(ledger),
      overhear_(std::move(overhear)),
      fleet_(loop, daemons.nodes(), timeouts_of(config_, daemons)),
      link_(loop, [this](const Message& message) { from_script(message); }) {
  if (request.purpose != Ticket::Purpose::kRun) config_.recovery.max_restarts = 0;
  fleet_.require_all();
  for (const int node : fleet_.alive()) {
    const std::string& build = fleet_.facts(node).build;
    require(build == build_name(), fleet_.name(node), " runs ", build, ", but this is ", build_name());
  }
  fleet_.listen({[this](int node, Message message) { from_node(node, std::move(message)); },
                 [this](int node, const std::string& text) {
                   note_setback({node, text});
                 }});
  auto has_failed = [this] { return !problems_.empty(); };
  auto require_no_problem = [&] { require(!has_failed(), has_failed() ? problems_.front().text : ""); };
  reserve_devices(fleet_, config_, key_, request.title(), has_failed);
  require_no_problem();
  // What is free now, and which GPUs are the job's.
  for (const int node : fleet_.greet()) fail(fleet_.name(node), " does not answer");
  require_no_problem();
  choose_crew();
  write_ticket(daemons.are_local());
  start_workers(has_failed);
  require_no_problem();
  ticks_ = loop.every(kTick, [this] { tick(); });
}

void Job::choose_crew() {
  std::vector<Host> hosts;
  for (const int node : fleet_.alive()) {
    hosts.push_back({fleet_.name(node), fleet_.facts(node)});
    first_roster_.nodes.push_back(fleet_.endpoint(node));
  }
  first_roster_.ids = fleet_.alive();
  hardware_ = request_.cluster;
  if (request_.cluster) return;
  crew_ = meshwright::choose_crew(config_, hosts);
  first_roster_.devices_per_node = crew_.devices_per_node;
  ledger_.note_workers(crew_.device_name(), crew_.transport_name());
  try {
    validate(config_, first_roster_.ranks());
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
  for (const std::string& notice : crew_.notices) ledger_.notice(notice);
}

void Job::write_ticket(bool has_local_daemons) {
  const std::optional<Hardware>& described = request_.cluster;
  ticket_ = {
      link_.name(),
      described ? described->ranks() : first_roster_.ranks(),
      std::min(described ? described->memory_bytes : crew_.free_bytes, config_.pins.memory_limit.value_or(INT64_MAX)),
      config_.saved_activation_bytes.value_or(-1),
      request_.purpose,
      config_.cached_ops,
      config_.recovery.max_restarts > 0 ? config_.recovery.journal_limit : 0,
      config_.recovery.snapshot_every.value_or(0),
      !request_.page_file.empty(),
      crew_.gpu.name,
      crew_.gpu.capability,
      crew_.gpu.multiprocessors,
      crew_.has_gpus() && has_local_daemons};
}

wire::StartJobT Job::describe(const Roster& roster, size_t place) const {
  const int node = roster.ids[place];
  wire::StartJobT spec;
  spec.attempt = roster.attempt;
  spec.node = static_cast<int>(place);
  spec.nodes = static_cast<int>(roster.nodes.size());
  spec.devices_per_node = crew_.devices_per_node;
  spec.transport = crew_.transport;
  if (crew_.has_gpus()) spec.gpus = crew_.gpus[node];
  const auto fair_share = static_cast<int>(fleet_.facts(node).cores / ranks_beside(fleet_, first_roster_, node));
  spec.threads = config_.threads_per_device.value_or(std::max(fair_share, 1));
  spec.interface = config_.interface.value_or("");
  spec.loopback = fleet_.is_all_on_loopback();
  for (const int other : roster.ids) {
    if (!fleet_.is_on_loopback(other)) spec.remote_host = fleet_.endpoint(other).host;
  }
  spec.tuned_kernels = config_.tuned_kernels;
  for (const auto& [name, value] : config_.env) {
    if (is_tuning_variable(name)) spec.environment.push_back(concat(name, '=', value));
  }
  spec.pins = std::make_unique<wire::PinsT>(to_wire(config_.pins));
  spec.pins->fuses = spec.pins->fuses_sums = spec.pins->channels_last = config_.tuned_kernels;
  spec.pins->has_collectives = crew_.has_gpus();
  if (hardware_) spec.hardware = std::make_unique<wire::HardwareT>(to_wire(*hardware_));
  spec.plans_only = request_.purpose != Ticket::Purpose::kRun;
  spec.described = request_.cluster.has_value();
  spec.timeout = config_.recovery.timeout;
  spec.traces = !request_.trace_file.empty();
  spec.frees_stages = roster.generation > 0;
  return spec;
}

Attempt::Cluster Job::cluster_of(const Roster& roster) const {
  std::string identity;
  for (size_t place = 0; place < roster.ids.size(); ++place) {
    const wire::WelcomeT& facts = fleet_.facts(roster.ids[place]);
    const wire::StartJobT spec = describe(roster, place);
    identity += concat(facts.build, facts.processor, facts.cores, ' ', ranks_beside(fleet_, roster, roster.ids[place]),
                       ' ', spec.devices_per_node, ' ', spec.threads, spec.tuned_kernels, spec.interface,
                       join(spec.environment), spec.loopback ? "" : roster.nodes[place].host, crew_.gpu.name,
                       wire::EnumNameCarrier(crew_.transport), '\n');
  }
  return {identity,
          {static_cast<int>(roster.nodes.size()), roster.devices_per_node, crew_.free_bytes},
          fleet_.is_all_on_loopback(),
          crew_.has_gpus()};
}

void Job::start_workers(const Fleet::Abandon& abandon) {
  const std::vector<int> alive = fleet_.alive();
  roster_ = {
      roster_.attempt + 1, roster_.generation + (alive == roster_.ids ? 0 : 1), {}, alive, crew_.devices_per_node};
  for (const int node : alive) roster_.nodes.push_back(fleet_.endpoint(node));
  if (roster_.generation > 0) relax_pins(roster_.ranks());
  if (roster_.generation > 0 && hardware_) hardware_->nodes = static_cast<int>(alive.size());
  attempt_.emplace(fleet_, roster_, cluster_of(roster_), [this](const Hardware& hardware, double seconds) {
    hardware_ = hardware;
    ledger_.note_calibration(seconds);
  });
  stall_watch_ = {};
  starting_ticks_ = 0;

  std::map<int, Message> orders;
  for (size_t place = 0; place < alive.size(); ++place) orders.emplace(alive[place], Message(describe(roster_, place)));
  const auto answers = fleet_.ask(orders, wire::Body::JobStarted, kHaltLimit, abandon);
  if (abandon()) return;
  std::vector<Ledger::Worker> workers;
  for (const int node : alive) {
    if (!answers.contains(node)) {
      fleet_.drop(node);
      return note_setback(
          {node, concat(fleet_.name(node), " did not start its workers within ", kHaltLimit.count(), " s")});
    }
    for (const int pid : answers.at(node).as<wire::JobStartedT>()->pids)
      workers.push_back({concat(fleet_.endpoint(node)), pid});
  }
  ledger_.note_attempt(workers);
  wire::RosterT offer = to_wire(roster_);
  offer.job = key_.job;
  offer.key = key_.bytes();
  offer.timeout = config_.recovery.timeout;
  if (request_.cluster) offer.devices_per_node = request_.cluster->ranks();
  link_.offer(std::move(offer));
}

void Job::relax_pins(int ranks) {
  if (std::erase_if(config_.modules, [](const ModulePin& pin) { return pin.stage >= 0; }) > 0)
    ledger_.notice("the modules' stage pins no longer hold, as there are fewer nodes.");
  try {
    validate(config_, ranks);
  } catch (const Error& error) {
    config_.pins.data = config_.pins.tensor = config_.pins.pipeline = std::nullopt;
    ledger_.notice(concat(error.what(), ". The degrees are no longer pinned."));
  }
}

void Job::recover(const Fleet::Abandon& abandon) {
  const Setback cause = setback_.value();
  if (!cause.only_an_op && restarts_in_a_row_++ == config_.recovery.max_restarts) {
    return note_problem({concat(cause.text, "\nmeshwright: the job has had new workers ", config_.recovery.max_restarts,
                                " times in a row without getting further, which is recovery.max_restarts")});
  }
  if (!cause.only_an_op) ledger_.begin_recovery(cause.node < 0 ? "" : concat(fleet_.endpoint(cause.node)), cause.text);
  wire::NoticeT news;
  news.text = "recovering: " + cause.text;
  for (const int node : fleet_.alive()) fleet_.send(node, Message(news));

  auto gives_up = [&] { return !problems_.empty() || abandon(); };
  attempt_.reset();
  const auto halted = fleet_.ask_all(Message(wire::HaltT()), wire::Body::Halted, kHaltLimit, gives_up);
  for (const int node : gives_up() ? std::vector<int>() : fleet_.alive()) {
    if (halted.contains(node)) continue;
    fleet_.drop(node);
    ledger_.note_loss(concat(fleet_.endpoint(node)), concat(fleet_.name(node), " cannot end its workers"));
  }
  if (cause.suspects_links && !gives_up()) shed_unreachable(gives_up);
  setback_.reset();
  if (fleet_.alive().empty()) return note_problem({"the job has no node left"});
  if (!gives_up()) start_workers(gives_up);
  // The script has no values yet, or none any more.
  if (!link_.is_connected() && !setback_ && !gives_up()) ledger_.end_recovery();
}

void Job::shed_unreachable(const Fleet::Abandon& abandon) {
  Links links = survey_links(fleet_, config_.interface.value_or(""), false, abandon);
  const std::vector<int> alive = fleet_.alive();
  std::erase_if(links, [&](const auto& link) {
    return link.second.problem.empty() ||
           std::ranges::count(alive, link.first.first) + std::ranges::count(alive, link.first.second) < 2;
  });
  for (const int node : abandon() ? std::vector<int>() : nodes_to_shed(links)) {
    const auto& [ends, state] = *std::ranges::find_if(
        links, [&](const auto& link) { return link.first.first == node || link.first.second == node; });
    fleet_.drop(node);
    ledger_.note_loss(concat(fleet_.endpoint(node)),
                      concat(fleet_.name(node), " is left out, as tensors do not pass from ",
                             fleet_.endpoint(ends.first), " to ", fleet_.endpoint(ends.second), ": ", state.problem));
  }
}

void Job::from_node(int node, Message message) {
  if (const auto* failure = message.as<wire::FailureT>()) {
    const int rank = message.rank();
    const std::string text = concat(rank < 0 ? fleet_.name(node) : concat("rank ", rank, " on ", fleet_.endpoint(node)),
                                    ": ", failure->text);
    if (failure->fault == wire::Fault::Op) {
      wire::FailureT named = *failure;
      named.text = text;
      note_failed_op(std::move(named));
    } else if (failure->fault != wire::Fault::Fatal) {
      if (attempt_) note_setback({node, text, failure->fault == wire::Fault::Link});
    } else if (attempt_ || rank < 0) {
      note_problem({text});
    }
  } else if (const auto* drawn = message.as<wire::DescriptionT>()) {
    if (!(std::ofstream(request_.page_file) << drawn->page << std::flush))
      note_problem({concat("cannot write the page ", request_.page_file.string(), ": ", std::strerror(errno))});
  } else if (const auto* queued = message.as<wire::QueuedT>()) {
    ledger_.notice(
        concat("job ", key_.job, " waits for the devices of ", fleet_.name(node), ", behind ", join(queued->ahead)));
  } else if (const auto* pulse = message.as<wire::PulseT>()) {
    stall_watch_.hear(*pulse);
  } else {
    ledger_.record(message);
    overhear_(message);
    if (attempt_ && !ending_) attempt_->receive(node, std::move(message));
  }
}

void Job::from_script(const Message& message) {
  if (const auto* trouble = message.as<wire::TroubleT>()) {
    if (attempt_ && trouble->attempt == roster_.attempt) note_setback({trouble->node, trouble->text});
  } else if (const auto* reached = message.as<wire::ReachedT>()) {
    if (reached->milestone == wire::Milestone::Advanced) restarts_in_a_row_ = 0;
    if (reached->attempt != roster_.attempt || setback_) return;
    if (reached->milestone == wire::Milestone::Restored) ledger_.note_restored();
    if (reached->milestone != wire::Milestone::Replayed) return;
    ledger_.end_recovery();
    failed_op_.reset();
  } else if (message.kind() == wire::Body::Spare) {
    spares_script_ = true;
  } else if (const auto* failure = message.as<wire::FailureT>()) {
    note_problem({failure->text});
  } else {
    ledger_.record(message);
  }
}

void Job::tick() {
  if (!attempt_ || setback_ || !problems_.empty()) return;
  const std::vector<Endpoint> unready = attempt_->unready_nodes();
  if (!unready.empty()) {
    const double limit = first_start_ticks_
                             ? std::max(seconds_of_ticks(kSlowerStart * *first_start_ticks_), config_.recovery.timeout)
                             : kFirstStartSeconds;
    if (seconds_of_ticks(++starting_ticks_) <= limit) return;
    const std::string text = concat("the workers on ", join(unready), " did not join the others within ", limit, " s");
    return first_start_ticks_
               ? note_setback({-1, text, true})
               : note_problem({text + ". Can the nodes reach each other? `meshwright doctor` tests that."});
  }
  if (!first_start_ticks_) first_start_ticks_ = starting_ticks_ + 1;
  const double limit = config_.recovery.stall_timeout.value_or(
      std::max(kShortestStall, std::ceil(kRunsOfAStall * ledger_.longest_run_seconds())));
  if (const auto stall = stall_watch_.check(limit, roster_))
    note_setback({stall->rank ? roster_.ids[roster_.node_of(*stall->rank)] : -1, stall->text, true});
}

// The other ranks wait for the one that has failed, and may have overwritten weights. So new workers replay the journal
// up to the run before.
void Job::note_failed_op(wire::FailureT failure) {
  if (ending_) return;
  if (config_.recovery.max_restarts == 0 || !problems_.empty()) {
    failure.fault = wire::Fault::Fatal;
    const bool script_tells = link_.is_connected();
    link_.fail_job(failure);
    return note_problem({failure.text, script_tells});
  }
  link_.tell(Message(failure));
  failed_op_ = failure.text;
  if (!setback_) setback_ = {.text = failure.text, .only_an_op = true};
}

void Job::note_setback(Setback setback) {
  if (ending_) return;
  if (config_.recovery.max_restarts == 0 || roster_.attempt < 0 || !problems_.empty()) {
    note_problem({setback.text});
  } else if (!setback_ || (attempt_ && setback_->only_an_op)) {
    setback_ = std::move(setback);
  } else if (!attempt_) {  // A node has been lost while the workers were being stopped.
    ledger_.note_loss(concat(fleet_.endpoint(setback.node)), setback.text);
  } else if (setback_->text.find(setback.text) == std::string::npos) {
    setback_->text += "\nmeshwright: " + setback.text;
  }
}

void Job::note_problem(Problem problem) {
  if (ending_ || std::ranges::count(problems_, problem.text, &Problem::text) > 0) return;
  link_.fail_job(failure_of(problem.text));
  problems_.push_back(std::move(problem));
}

void Job::end(bool script_failed) {
  if (ending_) return;
  ticks_.reset();
  // A node answers in order, so after this every failure that the script may have seen has arrived here too.
  for (const int node : fleet_.greet()) fleet_.drop(node);
  if (failed_op_ && problems_.empty()) note_problem({*failed_op_});
  ending_ = true;  // Workers that lose their peers from here on have not failed.
  wire::EndJobT order;
  order.failed = script_failed || !problems_.empty();
  fleet_.ask_all(Message(order), wire::Body::JobEnded, kAnswerLimit);
}

}  // namespace meshwright
