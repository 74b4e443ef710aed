#include "daemon/worker_group.h"

#include <unistd.h>

#include <algorithm>

#include "comm/control/worker_link.h"
#include "configs/settings.h"
#include "kernels/backends.h"

namespace meshwright {

WorkerGroup::WorkerGroup(EventLoop& loop, const wire::StartJobT& spec, Setting setting, JobLog& log,
                         Channel::OnMessage on_message)
    : loop_(loop),
      spec_(spec),
      transport_(find_transport(spec.transport)),
      timeout_(Settings::parse(spec.settings).recovery.timeout),
      setting_(std::move(setting)),
      on_message_(std::move(on_message)),
      ticks_(loop.every(kTick, [this] { tick(); })) {
  const PmixWorld::Shape shape{spec.node, spec.nodes, spec.devices_per_node, spec.loopback};
  if (setting_.pmix != nullptr) world_.emplace(*setting_.pmix, setting_.name, shape);
  auto [ours, theirs] = Descriptor::socket_pair();
  output_ = loop.read(std::move(ours), [&log](std::string_view text) { log.relay(text); });
  for (int device = 0; device < spec.devices_per_node && !spec.described; ++device) start(device, theirs);
}

Environment WorkerGroup::environment() const {
  Environment environment = current_environment();
  // Whatever started this daemon is not the workers' process manager.
  std::erase_if(environment, [](const auto& entry) {
    const std::string& name = entry.first;
    return name.starts_with("SLURM_") || name.starts_with("PMI") || name.starts_with("OMPI_COMM_") ||
           name.starts_with("OMPI_MCA_orte") || name.starts_with("OMPI_MCA_ess");
  });
  if (const auto libraries = environment.extract(kLibraryPathVariable)) {
    std::string& path = environment["LD_LIBRARY_PATH"];
    path = libraries.mapped() + (path.empty() ? "" : ":") + path;
  }
  WorkerNetwork network{spec_.nodes, setting_.configure.interface, !spec_.interface.empty()};
  for (const std::string& setting : spec_.environment) {
    const std::string name = setting.substr(0, setting.find('='));
    require(is_tuning_variable(name) && name != setting, "a job may not set ", name, " for its workers");
    environment[name] = network.job_variables[name] = setting.substr(name.size() + 1);
  }
  environment["OMP_NUM_THREADS"] = std::to_string(spec_.threads);
  // OpenMP's idle threads would spin for milliseconds, on the cores that the script needs between two runs.
  environment.try_emplace("GOMP_SPINCOUNT", "1000");
  if (transport_.prepare_workers != nullptr) transport_.prepare_workers(environment, network);
  return environment;
}

void WorkerGroup::start(int device, const Descriptor& output) {
  const int rank = spec_.node * spec_.devices_per_node + device;
  auto [ours, theirs] = Descriptor::socket_pair();
  auto [our_fences, their_fences] = Descriptor::socket_pair();
  Command command{{sibling_program(find_backend(transport_.backend).worker_program)}, environment()};
  command.descriptors = {{kWorkerDescriptor, theirs.get()},
                         {kFenceDescriptor, their_fences.get()},
                         {STDOUT_FILENO, output.get()},
                         {STDERR_FILENO, output.get()}};
  command.detached = true;
  command.environment["MESHWRIGHT_WORKER_RANK"] = std::to_string(rank);  // For whoever looks at the processes.
  if (world_) world_->admit(rank, command.environment);
  auto process = std::make_unique<Process>(command);
  Worker& worker =
      workers_.emplace_back(Worker{rank, std::move(process), OwnedChannel(adopt_socket(loop_, std::move(ours))),
                                   OwnedChannel(adopt_socket(loop_, std::move(our_fences)))});
  worker.fences->start([this, &worker](Message message) { meet(worker, std::move(message.payload)); },
                       [](const std::string&) {});
  worker.channel->start(
      [this, &worker](Message message) { receive(worker, std::move(message)); },
      [this, &worker](const std::string&) { lose(worker, worker.process->wait(std::chrono::seconds(1)).describe()); });
  setting_.configure.gpu = setting_.gpus.empty() ? -1 : setting_.gpus[device];
  send(Message(setting_.configure, rank));
}

void WorkerGroup::receive(Worker& worker, Message message) {
  worker.silent_ticks = 0;
  message.envelope.rank = worker.rank;
  if (const auto* state = message.as<wire::RankStateT>()) {
    worker.state = *state;
    worker.state->rank = worker.rank;
    if (state->doing != wire::Doing::Idle || state->messages == worker.messages) return;
    worker.state->doing = wire::Doing::Computing;
    worker.state->text = "has not taken its next order";
  } else {
    on_message_(std::move(message));
  }
}

void WorkerGroup::lose(Worker& worker, const std::string& how) {
  worker.channel->close();
  worker.state.reset();
  on_message_(Message(failure_of(concat("its worker (pid ", worker.process->pid(), ") ", how), wire::Fault::Worker),
                      worker.rank));
}

void WorkerGroup::tick() {
  for (Worker& worker : workers_) {
    if (worker.state && seconds_of_ticks(++worker.silent_ticks) > timeout_)
      lose(worker, concat("has been silent for ", timeout_, " s"));
  }
}

std::vector<int> WorkerGroup::pids() const {
  std::vector<int> all;
  for (const Worker& worker : workers_) all.push_back(worker.process->pid());
  return all;
}

void WorkerGroup::send(Message message) {
  const auto worker = std::ranges::find(workers_, message.rank(), &Worker::rank);
  require(worker != workers_.end(), "rank ", message.rank(), " is not on this node");
  ++worker->messages;
  worker->channel->send(std::move(message));
}

void WorkerGroup::report(wire::PulseT& pulse) const {
  for (const Worker& worker : workers_) {
    if (worker.state) pulse.ranks.push_back(std::make_unique<wire::RankStateT>(*worker.state));
  }
}

void WorkerGroup::meet(Worker& worker, Blob part) {
  worker.fence_part = std::move(part);
  if (!std::ranges::all_of(workers_, [](const Worker& each) { return each.fence_part.has_value(); })) return;
  Bytes parts;
  for (Worker& each : workers_)
    std::ranges::copy(std::exchange(each.fence_part, std::nullopt).value().bytes, std::back_inserter(parts));
  enter_fence(std::move(parts), [this](const Bytes& all_parts) {
    const Blob payload = Blob::of(all_parts);
    for (Worker& each : workers_) each.fences->send(Message(wire::FenceT(), each.rank, payload));
  });
}

void WorkerGroup::enter_fence(Bytes part, PmixServer::Release release) {
  fences_.push_back(std::move(release));
  on_message_(Message(wire::FenceT(), -1, Blob::of(std::move(part))));
}

void WorkerGroup::leave_fence(const Blob& all_parts) {
  require(!fences_.empty(), "the launcher ended a fence that had not begun");
  fences_.front()({all_parts.bytes.begin(), all_parts.bytes.end()});
  fences_.pop_front();
}

void WorkerGroup::kill() {
  ticks_.reset();
  for (Worker& worker : workers_) {
    worker.process->signal(SIGKILL);
    worker.channel->close();
    worker.fences->close();
  }
}

bool WorkerGroup::are_gone() {
  return std::ranges::all_of(workers_, [](const Worker& worker) { return worker.process->poll().has_value(); });
}

}  // namespace meshwright
