#include "daemon/hosted_job.h"

#include "base/machine.h"
#include "base/text.h"
#include "comm/control/message_parts.h"
#include "comm/files/shelf_files.h"
#include "comm/transports/table.h"
#include "kernels/backends.h"
#include "kernels/cpu/verdicts.h"

namespace meshwright {
namespace {

constexpr int kMostWorkers = 1 << 15;
constexpr size_t kLongestTitle = 200;
constexpr std::chrono::milliseconds kBetweenReapings{2};

Capabilities capabilities_of(const std::string& transport_name, const Settings& settings) {
  const TransportInfo& transport = find_transport(transport_name);
  Capabilities capabilities = find_backend(transport.backend).capabilities(settings.tuned_kernels);
  capabilities.has_collectives = transport.has_collectives;
  return capabilities;
}

void check_description(const wire::StartJobT& spec) {
  auto is_count = [](int count) { return count > 0 && count <= kMostWorkers; };
  require(spec.node >= 0 && spec.node < spec.nodes && is_count(spec.nodes) && is_count(spec.devices_per_node) &&
              spec.threads > 0 && (spec.gpus.empty() || std::ssize(spec.gpus) == spec.devices_per_node),
          "the job's description is malformed");
}

// The chosen one, or else that of `address`, by which the launcher reached this node, unless no other node can.
std::string tensor_interface(const wire::StartJobT& spec, const std::string& address) {
  require(spec.interface.empty() || has_interface(spec.interface), "cluster.interface is '", spec.interface,
          "', but this node has no such network interface");
  if (!spec.interface.empty()) return spec.interface;
  if (spec.loopback || spec.nodes == 1) return "lo";
  const std::string for_mpi = "OMPI_MCA_btl_tcp_if_include=";
  for (const std::string& setting : spec.environment) {
    if (setting.starts_with(for_mpi) && has_interface(setting.substr(for_mpi.size())))
      return setting.substr(for_mpi.size());
  }
  const std::string reached = interface_with(address);
  std::string interface =
      reached.empty() || reached == "lo" ? interface_with(address_towards(spec.remote_host)) : reached;
  require(!interface.empty(),
          "it cannot tell which network interface leads to the other nodes. Set cluster.interface.");
  return interface;
}

}  // namespace

HostedJob::HostedJob(const Services& services, const wire::ReserveT& request, Permissions permissions,
                     std::shared_ptr<Channel> launcher)
    : services_(services),
      permissions_(std::move(permissions)),
      key_(Secret::from_bytes(request.key, request.job)),
      log_(request.job),
      launcher_(std::move(launcher)) {
  admission_ = services.listener.admit(key_);
  shelf_ = std::make_shared<Shelf>(services.loop, services.disk, services.folder / request.job, key_);
  facts_.job = request.job;
  facts_.title = printable(request.title.substr(0, kLongestTitle));  // It is shown on other users' terminals.
  facts_.submitted = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
  log_.note("submitted: " + facts_.title);
}

void HostedJob::grant(Lease lease) {
  log_.note("holds " + join(lease.names()));
  lease_ = std::move(lease);
  verdicts_ = verdicts::hold();
  tell_launcher(Message(wire::GrantedT()));
}

void HostedJob::from_launcher(const Message& message) {
  if (const auto* spec = message.as<wire::StartJobT>()) {
    start(*spec);
  } else if (message.kind() == wire::Body::Halt) {
    halt([this] { tell_launcher(Message(wire::HaltedT())); });
  } else if (const auto* notice = message.as<wire::NoticeT>()) {
    log_.note(notice->text);
  } else if (const auto* hardware = message.as<wire::HardwareT>()) {
    spec_.hardware = std::make_unique<wire::HardwareT>(*hardware);
    if (planner_) planner_->use_hardware(from_wire(*hardware));
  } else if (message.kind() == wire::Body::Fence) {
    if (is_running()) workers_->leave_fence(message.payload);
  } else if (const auto* order = message.as<wire::MeasureT>()) {
    for (int device = 0; is_running() && device < spec_.devices_per_node; ++device)
      workers_->send(Message(*order, spec_.node * spec_.devices_per_node + device));
  } else {
    fail("a daemon takes no ", message.name(), " on this connection");
  }
}

void HostedJob::start(const wire::StartJobT& spec) {
  check_description(spec);
  settings_ = Settings::parse(spec.settings);
  require(lease_ && !workers_, "the job cannot start workers now");
  WorkerGroup::Setting setting{concat(facts_.job, '-', spec.attempt)};
  for (const int gpu : spec.gpus) setting.gpus.push_back(lease_->gpus.at(gpu));
  wire::ConfigureT& configure = setting.configure;
  configure.ranks = spec.nodes * spec.devices_per_node;
  configure.threads = spec.threads;
  configure.settings = spec.settings;
  configure.op_libraries = services_.op_libraries;
  configure.transport = spec.transport;
  configure.interface = tensor_interface(spec, launcher_->local_address());
  configure.folder = shelf_->folder();
  configure.data_roots = permissions_.data_roots;
  configure.job = key_.job;
  configure.key = key_.bytes();
  configure.host_bytes = free_memory_bytes() / spec.devices_per_node;
  fan_out_.emplace(spec.node * spec.devices_per_node, spec.devices_per_node);
  if (spec.nodes != spec_.nodes) planner_.reset();
  spec_ = wire::StartJobT(spec);
  free_bytes_.clear();
  for (auto& entry : totals_) entry.second.note_new_worker();
  if (find_transport(spec.transport).needs_pmix && configure.ranks > 1 && !spec.described)
    setting.pmix = &services_.pmix();
  workers_ = std::make_unique<WorkerGroup>(services_.loop, spec, std::move(setting), log_,
                                           [this](Message message) { from_worker(std::move(message)); });
  if (planner_) planner_->note_new_workers();
  if (planner_ && spec.hardware) planner_->use_hardware(from_wire(*spec.hardware));
  wire::JobStartedT started;
  started.pids = workers_->pids();
  log_.note(concat("started as node ", spec.node, " of ", spec.nodes, ", with the workers [", join(started.pids), ']'));
  tell_launcher(Message(std::move(started)));
  if (spec.described) tell_launcher(Message(wire::WorkersReadyT()));
}

void HostedJob::halt(std::function<void()> done) {
  script_ = {};
  saves_.clear();
  copies_.clear();
  if (workers_) workers_->kill();
  halting_ = services_.loop.every(kBetweenReapings, [this, done = std::move(done)] {
    if (workers_ && !workers_->are_gone()) return;
    workers_.reset();
    halting_.reset();
    done();
  });
}

void HostedJob::end(const std::string& state, std::function<void()> done) {
  log_.note(ending_state_ = state);
  admission_.reset();
  loaders_.clear();
  planner_.reset();
  halt(std::move(done));
}

void HostedJob::enter_fence(const std::string& world, Bytes part, PmixServer::Release release) {
  if (!is_running() || world != workers_->name()) return;
  workers_->enter_fence(std::move(part), std::move(release));
}

bool HostedJob::from_guest(const std::shared_ptr<Channel>& channel, const Message& message) {
  auto reply = [channel](Message answer) { channel->send(std::move(answer)); };
  if (const auto* place = message.as<wire::ReplicaT>()) {
    shelf_->store(*place, message.payload, reply);
  } else if (const auto* wanted = message.as<wire::RecallT>()) {
    shelf_->recall(*wanted, reply);
  } else if (const auto* request = message.as<wire::AttachT>()) {
    attach(channel, *request);
    return true;
  } else {
    require(message.kind() == wire::Body::StartLoader, "a job's key does not allow ", message.name());
    start_loader(channel);
    return true;
  }
  return false;
}

void HostedJob::start_loader(const std::shared_ptr<Channel>& script) {
  require(permissions_.allows_loaders, "its daemon runs no job's Python. Start it with --allow-loaders.");
  require(!is_ending(), "the job has ended");
  const auto loader = loaders_.emplace(loaders_.end());
  loader->emplace(services_.loop, *shelf_, script, settings_.recovery.timeout,
                  [this, loader] { loaders_.erase(loader); });
}

void HostedJob::attach(const std::shared_ptr<Channel>& script, const wire::AttachT& request) {
  // The launcher is about to tell the script of newer workers.
  if (!is_running() || request.attempt != spec_.attempt) return script->close();
  require(!script_, "another process is already using this job's device");
  if (request.first_plan >= 0 && spec_.node == 0) {
    JobPlanner::Outlets outlets{[this](Message message) { tell_launcher(std::move(message)); },
                                [this](Message message) { tell_script(std::move(message)); }};
    if (!spec_.described) {
      outlets.worker = [this](Message message) {
        message.envelope.rank = 0;
        if (is_running()) workers_->send(std::move(message));
      };
    }
    const PlanningService::Options options{settings_, capabilities_of(spec_.transport, settings_), request.first_plan,
                                           spec_.frees_stages, !services_.op_libraries.empty()};
    planner_ = std::make_shared<JobPlanner>(services_.loop, services_.planning, options, std::move(outlets));
    if (spec_.hardware) planner_->use_hardware(from_wire(*spec_.hardware));
  }
  script_ = OwnedChannel(script);
  script_->set_patience(2 * settings_.recovery.timeout);
  auto hear = [this](Message message) {
    try {
      from_script(std::move(message));
    } catch (const std::exception& error) {
      fail_job(error.what());
    }
  };
  // A script that leaves does not end the job. The launcher sees it go, and knows its exit code.
  script_->start(hear, [](const std::string&) {});
}

void HostedJob::from_script(Message message) {
  if (PlanningService::takes(message)) {
    require(planner_ != nullptr, "this node does not plan");
    return planner_->ask(std::move(message));
  }
  if (const auto* kept = message.as<wire::KeepT>()) return shelf_->keep(*kept);
  if (const auto* spent = message.as<wire::DiscardT>()) return shelf_->discard(*spent);
  // It would name libraries to load, and a folder to write to.
  require(message.kind() != wire::Body::Configure, "only the daemon configures a worker");
  if (const auto* order = message.as<wire::SaveT>()) saves_[message.rank()] = *order;
  for (Message& order : fan_out_.value().spread(std::move(message))) workers_->send(std::move(order));
}

void HostedJob::from_worker(Message message) {
  using enum wire::Body;
  if (message.kind() == Measured || message.kind() == Spans || message.kind() == Failure || message.kind() == Fence) {
    tell_launcher(std::move(message));
  } else if (const auto* measured = message.as<wire::ScratchMeasuredT>()) {
    if (planner_) planner_->take(*measured);
  } else if (const auto* ready = message.as<wire::WorkerReadyT>()) {
    free_bytes_.push_back(ready->free_bytes);
    wire::WorkersReadyT all;
    all.free_bytes = std::ranges::min(free_bytes_);
    if (std::ssize(free_bytes_) == spec_.devices_per_node) tell_launcher(Message(all));
  } else if (const auto* saved = message.as<wire::SavedT>()) {
    conclude_save(*saved, message.rank());
  } else {
    if (const auto* done = message.as<wire::DoneT>()) {
      totals_[message.rank() % spec_.devices_per_node].add(*done);
      tell_launcher(message);
    }
    if (std::optional<Message> answer = fan_out_.value().merge(std::move(message))) tell_script(std::move(*answer));
  }
}

void HostedJob::conclude_save(wire::SavedT saved, int rank) {
  const wire::SaveT order = std::exchange(saves_[rank], {});
  if (!saved.written || order.replicated_bytes <= 0) return tell_script(Message(std::move(saved), rank));
  std::map<int64_t, int64_t> holes;
  for (const wire::Changed& piece : saved.changed) holes[piece.hole_offset()] = piece.hole_bytes();
  copies_[rank] = shelf_->replicate(
      snapshot_name(order.snapshot, rank), order.replicated_bytes, Endpoint::parse(order.buddy),
      settings_.recovery.timeout,
      [this, saved, rank, buddy = order.buddy,
       start = std::chrono::steady_clock::now()](const std::string& problem) mutable {
        saved.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        if (!problem.empty()) saved.problem = concat("it cannot be copied to ", buddy, ": ", problem);
        tell_script(Message(saved, rank));
      },
      std::move(holes));
}

void HostedJob::tell_launcher(Message message) {
  if (const auto* failure = message.as<wire::FailureT>())
    log_.note(concat(message.rank() < 0 ? "" : concat("rank ", message.rank(), ": "), failure->text));
  launcher_->send(std::move(message));
}

void HostedJob::tell_script(Message message) {
  if (script_) script_->send(std::move(message));
}

void HostedJob::fail_job(const std::string& text) { tell_launcher(Message(failure_of(text))); }

void HostedJob::report(wire::PulseT& pulse) const {
  if (is_running()) workers_->report(pulse);
}

wire::JobFactsT HostedJob::facts() const {
  wire::JobFactsT facts = facts_;
  facts.state = is_ending() ? ending_state_ : (lease_ ? "running" : "queued");
  if (lease_) facts.devices = lease_->names();
  if (is_running()) facts.pids = workers_->pids();
  facts.steps = totals_.empty() ? 0 : totals_.begin()->second.steps;
  facts.restarts = spec_.attempt;
  facts.log = log_.text();
  return facts;
}

void HostedJob::publish(Metrics& metrics) const {
  metrics.add("job_restarts_total", "Times that the job has had new workers.", spec_.attempt,
              {{"job_id", facts_.job}, {"title", facts_.title}});
  for (const auto& [device, totals] : totals_)
    totals.publish(metrics, {{"job_id", facts_.job}, {"rank", concat(spec_.node * spec_.devices_per_node + device)}});
}

}  // namespace meshwright
