#include "launch/supervise/job.h"

#include <algorithm>
#include <cmath>

#include <cstring>
#include <fstream>
#include "comm/control/message_parts.h"
#include "comm/control/worker_link.h"
#include "launch/provision/links.h"
#include "launch/provision/reservation.h"
#include "launch/report/figures.h"
#include "launch/supervise/lineup.h"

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

NodeConnections::Timeouts timeouts_of(const JobConfig& config, const Daemons& daemons) {
  // A launcher that has been stopped with Ctrl-Z keeps its own daemons, as nobody else waits for them.
  return {config.recovery.timeout, daemons.are_local() ? 0 : config.recovery.timeout};
}

}  // namespace

Job::Job(EventLoop& loop, const LaunchRequest& request, Daemons& daemons, JobReport& job_report, Overhear overhear)
    : config_(request.config),
      request_(request),
      job_report_(job_report),
      overhear_(std::move(overhear)),
      connections_(loop, daemons.nodes(), timeouts_of(config_, daemons)),
      link_(loop, [this](const Message& message) { from_script(message); }),
      places_(connections_.alive()),
      comebacks_(loop, daemons, connections_, config_.recovery.timeout, std::bind_front(&Job::take_back, this)) {
  if (!config_.computes()) config_.recovery.max_restarts = 0;
  connections_.require_all();
  for (const int node : connections_.alive()) {
    const std::string& build = connections_.facts(node).build;
    require(build == build_name(), connections_.name(node), " runs ", build, ", but this is ", build_name());
  }
  connections_.listen({[this](int node, Message message) { from_node(node, std::move(message)); },
                       [this](int node, const std::string& text) { lose_node(node, text); }});
  auto has_failed = [this] { return !problems_.empty(); };
  auto require_no_problem = [&] { require(!has_failed(), has_failed() ? problems_.front().text : ""); };
  reservations_ = reserve_devices(connections_, config_, key_, request.title(),
                                  daemons.are_local() ? daemons.owner() : "", has_failed);
  require_no_problem();
  // What is free now, and which GPUs are the job's.
  for (const int node : connections_.greet()) fail(connections_.name(node), " does not answer");
  require_no_problem();
  choose_worker_spec();
  write_ticket(daemons.are_local());
  start_workers(has_failed);
  require_no_problem();
  ticks_ = loop.every(kTick, [this] { tick(); });
}

void Job::choose_worker_spec() {
  std::vector<Host> hosts;
  for (const int node : connections_.alive()) hosts.push_back({connections_.name(node), connections_.facts(node)});
  first_roster_.ids = connections_.alive();
  if (!request_.cluster) first_roster_.ids.resize(hosts.size() - config_.recovery.spare_nodes);
  for (const int node : first_roster_.ids) first_roster_.nodes.push_back(connections_.endpoint(node));
  hardware_ = request_.cluster;
  if (request_.cluster && request_.cluster->has_gpus) worker_spec_.transport = &default_transport("cuda");
  if (request_.cluster) return;
  worker_spec_ = meshwright::choose_worker_spec(config_, hosts);
  first_roster_.devices_per_node = worker_spec_.devices_per_node;
  job_report_.note_workers(worker_spec_.transport->backend, worker_spec_.transport->name);
  try {
    validate(config_, first_roster_.ranks());
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
  for (const std::string& notice : worker_spec_.notices) job_report_.notice(notice);
}

void Job::write_ticket(bool has_local_daemons) {
  const std::optional<Hardware>& described = request_.cluster;
  ticket_ = {link_.name(),
             described ? described->ranks() : first_roster_.ranks(),
             std::min(described ? described->memory_bytes : worker_spec_.free_bytes,
                      config_.pins.memory_limit.value_or(INT64_MAX)),
             worker_spec_.gpu.name,
             worker_spec_.gpu.capability,
             worker_spec_.gpu.multiprocessors,
             worker_spec_.has_gpus() && has_local_daemons,
             config_};
}

wire::StartJobT Job::describe(const Roster& roster, size_t place) const {
  const int node = roster.ids[place];
  wire::StartJobT spec;
  spec.attempt = roster.attempt;
  spec.node = static_cast<int>(place);
  spec.nodes = static_cast<int>(roster.nodes.size());
  spec.devices_per_node = worker_spec_.devices_per_node;
  spec.transport = worker_spec_.transport->name;
  spec.settings = config_.text();
  if (worker_spec_.has_gpus()) spec.gpus = worker_spec_.gpus[places_[node]];
  const int64_t sharing =
      std::max(ranks_beside(connections_, first_roster_, node), ranks_beside(connections_, roster, node));
  const auto fair_share = static_cast<int>(connections_.facts(node).cores / sharing);
  spec.threads = config_.threads_per_device.value_or(std::max(fair_share, 1));
  spec.interface = config_.interface.value_or("");
  spec.loopback = connections_.is_all_on_loopback();
  for (const int other : roster.ids) {
    if (!connections_.is_on_loopback(other)) spec.remote_host = connections_.endpoint(other).host;
  }
  for (const auto& [name, value] : config_.env) {
    if (is_tuning_variable(name)) spec.environment.push_back(concat(name, '=', value));
  }
  if (hardware_) spec.hardware = std::make_unique<wire::HardwareT>(to_wire(*hardware_));
  spec.described = request_.cluster.has_value();
  spec.frees_stages = roster.ids.size() < first_roster_.ids.size();
  return spec;
}

Attempt::Cluster Job::cluster_of(const Roster& roster) const {
  std::string identity;
  for (size_t place = 0; place < roster.ids.size(); ++place) {
    const wire::WelcomeT& facts = connections_.facts(roster.ids[place]);
    const wire::StartJobT spec = describe(roster, place);
    identity += concat(facts.build, facts.processor, facts.cores, ' ',
                       ranks_beside(connections_, roster, roster.ids[place]), ' ', spec.devices_per_node, ' ',
                       spec.threads, config_.tuned_kernels, spec.interface, join(spec.environment),
                       spec.loopback ? "" : roster.nodes[place].host, worker_spec_.gpu.name, spec.transport, '\n');
  }
  const Hardware counts{static_cast<int>(roster.nodes.size()), roster.devices_per_node, worker_spec_.free_bytes};
  std::optional<Hardware> given = request_.rates;
  if (given) {
    given->nodes = counts.nodes;
    given->devices_per_node = counts.devices_per_node;
    given->memory_bytes = counts.memory_bytes;
  }
  return {identity, counts, connections_.is_all_on_loopback(), worker_spec_.has_gpus(), given};
}

void Job::start_workers(const NodeConnections::Abandon& abandon) {
  const std::vector<int> alive = lineup();
  const bool keeps_size = alive.size() == roster_.ids.size();
  roster_ = {roster_.attempt + 1, roster_.generation + (keeps_size ? 0 : 1), {}, alive, worker_spec_.devices_per_node};
  for (const int node : alive) roster_.nodes.push_back(connections_.endpoint(node));
  config_.pins = request_.config.pins;
  if (alive.size() < first_roster_.ids.size()) relax_pins(roster_.ranks());
  if (roster_.generation > 0 && hardware_) hardware_->nodes = static_cast<int>(alive.size());
  slow_nodes_.emplace(roster_, config_.recovery.timeout);
  attempt_.emplace(connections_, roster_, cluster_of(roster_), [this](const Hardware& hardware, double seconds) {
    hardware_ = hardware;
    calibration_ = attempt_.value().calibration();
    job_report_.note_calibration(seconds);
  });
  stall_watch_ = {};
  starting_ticks_ = 0;

  std::map<int, Message> orders;
  for (size_t place = 0; place < alive.size(); ++place) orders.emplace(alive[place], Message(describe(roster_, place)));
  const auto answers = connections_.ask(orders, wire::Body::JobStarted, kHaltLimit, abandon);
  if (abandon()) return;
  std::vector<JobReport::Worker> workers;
  for (const int node : alive) {
    if (!answers.contains(node)) {
      connections_.drop(node);
      return note_setback(
          {node, concat(connections_.name(node), " did not start its workers within ", kHaltLimit.count(), " s")});
    }
    for (const int pid : answers.at(node).as<wire::JobStartedT>()->pids)
      workers.push_back({concat(connections_.endpoint(node)), pid});
  }
  job_report_.note_attempt(workers);
  wire::RosterT offer = to_wire(roster_);
  offer.job = key_.job;
  offer.key = key_.bytes();
  offer.timeout = config_.recovery.timeout;
  if (request_.cluster) offer.devices_per_node = request_.cluster->ranks();
  link_.offer(std::move(offer));
}

void Job::relax_pins(int ranks) {
  if (std::erase_if(config_.modules, [](const ModulePin& pin) { return pin.stage >= 0; }) > 0)
    job_report_.notice("the modules' stage pins no longer hold, as there are fewer nodes.");
  try {
    validate(config_, ranks);
  } catch (const Error& error) {
    config_.pins.release_degrees();
    job_report_.notice(concat(error.what(), ". The degrees are no longer pinned."));
  }
}

void Job::recover(const NodeConnections::Abandon& abandon) {
  const Setback cause = setback_.value();
  if (!cause.only_an_op && !cause.is_planned && restarts_in_a_row_++ == config_.recovery.max_restarts) {
    return note_problem({concat(cause.text, "\nmeshwright: the job has had new workers ", config_.recovery.max_restarts,
                                " times in a row without getting further, which is recovery.max_restarts")});
  }
  if (!cause.only_an_op)
    job_report_.begin_recovery(cause.node < 0 ? "" : concat(connections_.endpoint(cause.node)), cause.text);
  wire::NoticeT news;
  news.text = "recovering: " + cause.text;
  for (const int node : connections_.alive()) connections_.send(node, Message(news));

  auto gives_up = [&] { return !problems_.empty() || abandon(); };
  attempt_.reset();
  const auto halted = connections_.ask_all(Message(wire::HaltT()), wire::Body::Halted, kHaltLimit, gives_up);
  for (const int node : gives_up() ? std::vector<int>() : connections_.alive()) {
    if (halted.contains(node)) continue;
    connections_.drop(node);
    job_report_.note_loss(concat(connections_.endpoint(node)),
                          concat(connections_.name(node), " cannot end its workers"));
  }
  if (cause.suspects_links && !gives_up()) shed_unreachable(gives_up);
  setback_.reset();
  if (connections_.alive().empty()) return note_problem({"the job has no node left"});
  if (!gives_up()) start_workers(gives_up);
  // The script has no values yet, or none any more.
  if (!link_.is_connected() && !setback_ && !gives_up()) job_report_.end_recovery();
}

void Job::shed_unreachable(const NodeConnections::Abandon& abandon) {
  Links links = survey_links(connections_, config_.interface.value_or(""), false, abandon);
  const std::vector<int> alive = connections_.alive();
  std::erase_if(links, [&](const auto& link) {
    return link.second.problem.empty() ||
           std::ranges::count(alive, link.first.first) + std::ranges::count(alive, link.first.second) < 2;
  });
  for (const int node : abandon() ? std::vector<int>() : nodes_to_shed(links)) {
    const auto& [ends, state] = *std::ranges::find_if(
        links, [&](const auto& link) { return link.first.first == node || link.first.second == node; });
    connections_.drop(node);
    job_report_.note_loss(
        concat(connections_.endpoint(node)),
        concat(connections_.name(node), " is left out, as tensors do not pass from ", connections_.endpoint(ends.first),
               " to ", connections_.endpoint(ends.second), ": ", state.problem));
  }
}

void Job::write_file(const char* what, const std::filesystem::path& file, std::string_view text) {
  if (!(std::ofstream(file) << text << std::flush))
    note_problem({concat("cannot write ", what, file.string(), ": ", std::strerror(errno))});
}

void Job::from_node(int node, Message message) {
  if (const auto* failure = message.as<wire::FailureT>()) {
    const int rank = message.rank();
    const std::string text =
        concat(rank < 0 ? connections_.name(node) : concat("rank ", rank, " on ", connections_.endpoint(node)), ": ",
               failure->text);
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
    write_file("the page ", request_.page_file, drawn->page);
  } else if (const auto* dump = message.as<wire::PassDumpT>()) {
    const std::filesystem::path folder = request_.dump_folder / std::filesystem::path(dump->folder).filename();
    std::error_code shown_below;
    std::filesystem::create_directories(folder, shown_below);
    write_file("", folder / std::filesystem::path(dump->file).filename(),
               {reinterpret_cast<const char*>(message.payload.bytes.data()), message.payload.bytes.size()});
  } else if (const auto* queued = message.as<wire::QueuedT>()) {
    job_report_.notice(concat("job ", key_.job, " waits for the devices of ", connections_.name(node), ", behind ",
                              join(queued->ahead)));
  } else if (const auto* pulse = message.as<wire::PulseT>()) {
    stall_watch_.hear(*pulse);
  } else {
    job_report_.record(message);
    overhear_(message);
    if (const auto* done = message.as<wire::DoneT>(); done != nullptr && attempt_) {
      if (const auto finding = slow_nodes_.value().hear(message.rank(), *done)) note_slow(*finding);
    }
    if (const auto correction = calibration_ ? pace_.hear(message, hardware_.value()) : std::nullopt)
      correct_figures(*correction);
    if (attempt_ && !ending_) attempt_->receive(node, std::move(message));
  }
}

void Job::lose_node(int node, const std::string& text) {
  if (ending_) return;
  if (roster_.attempt < 0 || roster_.find(node)) {
    note_setback({node, text});
  } else {
    job_report_.notice(text + ". It was a spare.");
  }
  if (roster_.attempt >= 0) comebacks_.expect(places_[node], reservations_[places_[node]], connections_.facts(node));
}

void Job::take_back(int place, int node) {
  places_.push_back(place);
  const bool is_needed = roster_.ids.size() < first_roster_.ids.size();
  job_report_.notice(concat(connections_.name(node), " is back, ",
                            is_needed ? "and rejoins at the next snapshot." : "and waits as a spare."));
}

void Job::note_slow(const SlowNodes::Finding& finding) {
  if (!slow_.insert(finding.node).second) return;
  const bool has_spare = config_.recovery.max_restarts > 0 && std::ranges::count(lineup(), finding.node) == 0;
  job_report_.notice(concat(
      connections_.name(finding.node), " is slow: it takes ", std::round(10 * finding.factor) / 10,
      " times as long as the others to compute its share, and they wait for it. ",
      has_spare ? "A spare takes its place at the next snapshot." : "With recovery.spare_nodes it would be replaced."));
}

void Job::correct_figures(const Correction& correction) {
  if (std::ranges::any_of(roster_.ids, [&](int node) { return slow_.contains(node); })) return;
  Hardware& hardware = hardware_.value();
  correction.apply(hardware);
  link_.tell(Message(to_wire(hardware)));
  calibration_.value().discard();
  const auto [factor, link] = correction;
  const std::string error = concat(three_digits(std::max(factor, 1 / factor)), " times ",
                                   factor > 1 ? "faster" : "slower", " than forecast, so ");
  const std::string finding =
      link == nullptr
          ? concat("the devices compute ", error, "their rates are corrected.")
          : concat("transfers ", link == &Hardware::between_nodes ? "between" : "within", " nodes are ", error,
                   "the link's rate is corrected to ", three_digits((hardware.*link).bytes_per_second / 1e6), " MB/s.");
  job_report_.notice(finding + " The next job measures the cluster again.");
}

std::vector<int> Job::lineup() const {
  return choose_lineup(roster_.ids, connections_.alive(), slow_, first_roster_.ids.size());
}

void Job::improve_lineup() {
  if (!attempt_ || setback_) return;
  std::vector<std::string> names;
  for (const int node : lineup()) {
    if (!roster_.find(node)) names.push_back(connections_.name(node));
  }
  if (!names.empty()) note_setback({.text = "the job takes in " + join(names), .is_planned = true});
}

void Job::from_script(const Message& message) {
  if (const auto* trouble = message.as<wire::TroubleT>()) {
    if (attempt_ && trouble->attempt == roster_.attempt) note_setback({trouble->node, trouble->text});
  } else if (const auto* reached = message.as<wire::ReachedT>()) {
    if (reached->milestone == wire::Milestone::Advanced) restarts_in_a_row_ = 0;
    if (reached->attempt != roster_.attempt || setback_) return;
    if (reached->milestone == wire::Milestone::Restored) job_report_.note_restored();
    if (reached->milestone != wire::Milestone::Replayed) return;
    job_report_.end_recovery();
    failed_op_.reset();
  } else if (message.kind() == wire::Body::Spare) {
    spares_script_ = true;
  } else if (const auto* failure = message.as<wire::FailureT>()) {
    note_problem({failure->text});
  } else {
    job_report_.record(message);
    if (message.kind() == wire::Body::Snapshotted) improve_lineup();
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
      std::max(kShortestStall, std::ceil(kRunsOfAStall * job_report_.longest_run_seconds())));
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
    job_report_.note_loss(concat(connections_.endpoint(setback.node)), setback.text);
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
  for (const int node : connections_.greet()) connections_.drop(node);
  if (failed_op_ && problems_.empty()) note_problem({*failed_op_});
  ending_ = true;  // Workers that lose their peers from here on have not failed.
  wire::EndJobT order;
  order.failed = script_failed || !problems_.empty();
  connections_.ask_all(Message(order), wire::Body::JobEnded, kAnswerLimit);
}

}  // namespace meshwright
