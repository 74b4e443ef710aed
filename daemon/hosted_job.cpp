#include "daemon/hosted_job.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include "comm/control/message_parts.h"
#include "comm/control/worker_link.h"
#include "daemon/machine.h"

namespace meshwright {

HostedJob::HostedJob(const Services& services, const wire::StartJobT& spec, std::shared_ptr<Channel> launcher)
    : services_(services),
      spec_(spec),
      launcher_(std::move(launcher)),
      world_(services.pmix, spec.job, {spec.node, spec.nodes, spec.devices_per_node, spec.loopback}) {
  require(spec.interface.empty() || has_interface(spec.interface), "cluster.interface is '", spec.interface,
          "', but this node has no such network interface");
  wire::JobStartedT started;
  for (int device = 0; device < spec.devices_per_node && !spec.described; ++device) {
    start_worker(spec.node * spec.devices_per_node + device);
    started.pids.push_back(workers_.back().process->pid());
  }
  launcher_->send(Message(std::move(started)));
  if (spec.described) launcher_->send(Message(wire::WorkersReadyT()));
  spdlog::info("job {} started with {} workers", spec.job, workers_.size());
}

HostedJob::~HostedJob() {
  for (const Worker& worker : workers_) worker.process->signal(SIGKILL);
  spdlog::info("job {} ended", spec_.job);
}

// The one by which the launcher reached this node, unless no other node can.
std::string HostedJob::tensor_interface() const {
  if (!spec_.interface.empty()) return spec_.interface;
  if (spec_.loopback) return "lo";
  const std::string interface = interface_with(launcher_->local_address());
  return interface == "lo" ? "" : interface;
}

Environment HostedJob::worker_environment() const {
  Environment environment = current_environment();
  // Whatever started this daemon is not the workers' process manager.
  std::erase_if(environment, [](const auto& entry) {
    const std::string& name = entry.first;
    return name.starts_with("SLURM_") || name.starts_with("PMI") || name.starts_with("OMPI_COMM_") ||
           name.starts_with("OMPI_MCA_orte") || name.starts_with("OMPI_MCA_ess");
  });
  for (const std::string& setting : spec_.environment) {
    environment[setting.substr(0, setting.find('='))] = setting.substr(setting.find('=') + 1);
  }
  environment["OMP_NUM_THREADS"] = std::to_string(spec_.threads);
  environment.try_emplace("OMPI_MCA_pml", "ob1");
  environment.try_emplace("OMPI_MCA_btl", spec_.nodes == 1 ? "self,vader" : "self,vader,tcp");
  environment.try_emplace("OMPI_MCA_osc", "^ucx");

  const std::string interface = tensor_interface();
  if (interface.empty()) return environment;
  if (!environment.contains("OMPI_MCA_btl_tcp_if_exclude"))
    environment.try_emplace("OMPI_MCA_btl_tcp_if_include", interface);
  environment.try_emplace("NCCL_SOCKET_IFNAME", '=' + interface);
  return environment;
}

void HostedJob::start_worker(int rank) {
  auto [ours, theirs] = Descriptor::socket_pair();
  Command command{{sibling_program(spec_.gpus.empty() ? "meshwright-worker" : "meshwright-cuda-worker")},
                  worker_environment()};
  command.descriptors = {{kWorkerDescriptor, theirs.get()}, {STDOUT_FILENO, STDERR_FILENO}};
  command.detached = true;
  world_.admit(rank, command.environment);
  auto process = std::make_unique<Process>(command);
  workers_.push_back({std::move(process), OwnedChannel(adopt_socket(services_.loop, std::move(ours)))});

  workers_.back().channel->start([this](Message message) { from_worker(std::move(message)); },
                                 [this, rank](const std::string&) {
                                   Process& lost = *worker(rank)->process;
                                   const std::string how = lost.wait(std::chrono::seconds(1)).describe();
                                   fail_job(failure_of(concat("its worker (pid ", lost.pid(), ") ", how)), rank);
                                 });
  wire::ConfigureT configure;
  configure.ranks = spec_.nodes * spec_.devices_per_node;
  configure.threads = spec_.threads;
  configure.tuned_kernels = spec_.tuned_kernels;
  configure.op_libraries = services_.op_libraries;
  configure.gpu = spec_.gpus.empty() ? -1 : spec_.gpus[rank % spec_.devices_per_node];
  configure.transport = spec_.transport;
  configure.interface = tensor_interface();
  workers_.back().channel->send(Message(configure, rank));
}

HostedJob::Worker* HostedJob::worker(int rank) {
  const int device = rank - spec_.node * spec_.devices_per_node;
  return device >= 0 && device < std::ssize(workers_) ? &workers_[device] : nullptr;
}

void HostedJob::attach(std::shared_ptr<Channel> script) {
  require(!script_, "another process is already using this job's device");
  script_ = OwnedChannel(std::move(script));
  // A script that leaves does not end the job. The launcher sees it go, and knows its exit code.
  script_->start([this](Message message) { from_script(std::move(message)); },
                 [](const std::string& reason) { spdlog::debug("the script's connection ended: {}", reason); });
  if (failure_) tell_script(Message(failure_->first, failure_->second));
}

void HostedJob::enter_fence(Bytes part, PmixServer::Release release) {
  fences_.push_back(std::move(release));
  launcher_->send(Message(wire::FenceT(), -1, Blob::of(std::move(part))));
}

void HostedJob::leave_fence(const Blob& all_parts) {
  require(!fences_.empty(), "the launcher ended a fence that had not begun");
  fences_.front()({all_parts.bytes.begin(), all_parts.bytes.end()});
  fences_.pop_front();
}

void HostedJob::measure(const wire::MeasureT& order) {
  for (const Worker& each : workers_) each.channel->send(Message(order));
}

PlanningService::AskWorker HostedJob::way_to_worker() {
  return [job = weak_from_this(), loop = &services_.loop](Message order) {
    auto promise = std::make_shared<std::promise<wire::GaugedT>>();
    std::future<wire::GaugedT> answer = promise->get_future();
    loop->post([job, promise = std::move(promise), order = std::make_shared<Message>(std::move(order))] {
      const auto self = job.lock();
      if (!self || self->failure_) return;
      self->gauged_ = promise;
      self->workers_.at(0).channel->send(std::move(*order));
    });
    // A daemon that is ending may never run what has been posted.
    while (answer.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
      if (job.expired()) throw std::future_error(std::future_errc::broken_promise);
    }
    return answer.get();
  };
}

void HostedJob::use_hardware(const wire::HardwareT& hardware) {
  planner_ = std::make_shared<PlanningService>(from_wire(hardware), from_wire(*spec_.pins), spec_.plans_only,
                                               spec_.described ? PlanningService::AskWorker() : way_to_worker());
  if (first_request_) plan(*std::exchange(first_request_, std::nullopt));
}

void HostedJob::from_worker(Message message) {
  if (message.kind() == wire::Body::Measured) return launcher_->send(std::move(message));
  if (const auto* gauged = message.as<wire::GaugedT>()) {
    if (gauged_) std::exchange(gauged_, nullptr)->set_value(*gauged);
    return;
  }
  if (const auto* failure = message.as<wire::FailureT>()) return fail_job(*failure, message.rank());
  if (message.kind() == wire::Body::WorkerReady) {
    if (++ready_workers_ == spec_.devices_per_node) launcher_->send(Message(wire::WorkersReadyT()));
    return;
  }
  if (const auto* done = message.as<wire::DoneT>()) launcher_->send(Message(*done, message.rank()));
  tell_script(std::move(message));
}

void HostedJob::from_script(Message message) {
  if (PlanningService::takes(message)) return plan(std::move(message));
  if (message.kind() == wire::Body::HostOp) return launcher_->send(std::move(message));
  Worker* addressee = worker(message.rank());
  require(addressee != nullptr, "rank ", message.rank(), " is not on this node");
  addressee->channel->send(std::move(message));
}

void HostedJob::plan(Message request) {
  if (!planner_ && spec_.hardware) use_hardware(*spec_.hardware);
  if (!planner_) {  // The script now waits, so the measurements have the machine to themselves.
    first_request_ = std::move(request);
    return launcher_->send(Message(wire::NeedHardwareT()));
  }
  services_.planning.post([job = weak_from_this(), planner = planner_, loop = &services_.loop,
                           asked = std::make_shared<Message>(std::move(request))] {
    std::function<void(HostedJob&)> conclude;
    try {
      conclude = [answer = std::make_shared<PlanningService::Answer>(planner->answer(*asked))](HostedJob& self) {
        self.deliver(*answer);
      };
    } catch (const std::future_error&) {
      return;  // The job has failed or ended meanwhile.
    } catch (const std::exception& error) {
      conclude = [text = concat("planning failed: ", error.what())](HostedJob& self) {
        self.fail_job(failure_of(text), -1);
      };
    }
    loop->post([job, conclude] {
      if (const auto self = job.lock()) conclude(*self);
    });
  });
}

// Other nodes' plans go by way of the script, so that daemons need not reach each other.
void HostedJob::deliver(PlanningService::Answer& answer) {
  for (Message& facts : answer.for_launcher) launcher_->send(std::move(facts));
  for (Message& load : answer.for_workers) {
    if (Worker* local = worker(load.rank())) {
      local->channel->send(std::move(load));
    } else {
      tell_script(std::move(load));
    }
  }
  tell_script(std::move(answer.for_script));
}

void HostedJob::tell_script(Message message) {
  if (script_) script_->send(std::move(message));
}

void HostedJob::fail_job(const wire::FailureT& failure, int rank) {
  spdlog::info("job {} failed at rank {}: {}", spec_.job, rank, failure.text);
  if (!failure_) failure_ = {failure, rank};
  gauged_.reset();
  launcher_->send(Message(failure, rank));
  tell_script(Message(failure, rank));
}

}  // namespace meshwright
