#include "daemon/daemon.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cctype>

#include "daemon/machine.h"
#include "daemon/rdma_ports.h"

namespace meshwright {
namespace {

Message welcome(const Gpus& gpus) {
  wire::WelcomeT facts;
  facts.build = build_name();
  facts.machine = machine_id();
  facts.processor = processor_name();
  facts.cores = usable_cores();
  facts.free_bytes = free_memory_bytes();
  gpus.describe(facts);
  describe_rdma(facts);
  return Message(std::move(facts));
}

void check(const wire::StartJobT& spec) {
  // The id names a folder.
  const bool plain = !spec.job.empty() && std::ranges::all_of(spec.job, [](char c) { return std::isalnum(c) != 0; });
  require(plain && spec.node >= 0 && spec.node < spec.nodes && spec.devices_per_node > 0 && spec.threads > 0 &&
              spec.pins && (spec.gpus.empty() || std::ssize(spec.gpus) == spec.devices_per_node),
          "the job's description is malformed");
}

}  // namespace

Daemon::Daemon(EventLoop& loop, const Endpoint& endpoint, const Secret& secret, std::vector<std::string> op_libraries)
    : loop_(loop),
      op_libraries_(std::move(op_libraries)),
      listener_(
          loop, endpoint, secret, [this](const std::shared_ptr<Channel>& channel) { accept(channel); },
          [](const std::string& who_and_why) { spdlog::warn("refused {}", who_and_why); }),
      pmix_([this](const std::string& job, const Bytes& part, const PmixServer::Release& release) {
        loop_.post([this, job, part, release] {
          if (jobs_.contains(job)) find(job).enter_fence(part, release);
        });
      }) {}

void Daemon::accept(const std::shared_ptr<Channel>& channel) {
  const auto job = std::make_shared<std::string>();
  channel->start(
      [this, job, weak = std::weak_ptr(channel)](const Message& message) {
        const std::shared_ptr<Channel> peer = weak.lock();
        try {
          handle(peer, *job, message);
        } catch (const std::exception& error) {
          spdlog::info("{} failed: {}", message.name(), error.what());
          peer->send(Message(failure_of(error.what())));
        }
      },
      [this, job](const std::string&) { jobs_.erase(*job); });
}

void Daemon::handle(const std::shared_ptr<Channel>& channel, std::string& job, const Message& message) {
  if (message.kind() == wire::Body::Hello) {
    channel->send(welcome(gpus_));
  } else if (const auto* spec = message.as<wire::StartJobT>()) {
    check(*spec);
    require(job.empty() && !jobs_.contains(spec->job), "it is named twice among the job's nodes");
    jobs_.emplace(spec->job, std::make_shared<HostedJob>(HostedJob::Services{loop_, pmix_, planning_, op_libraries_},
                                                         *spec, channel));
    job = spec->job;
  } else if (const auto* attach = message.as<wire::AttachT>()) {
    find(attach->job).attach(channel);
  } else if (message.kind() == wire::Body::Fence) {
    find(job).leave_fence(message.payload);
  } else if (const auto* order = message.as<wire::MeasureT>()) {
    find(job).measure(*order);
  } else if (const auto* hardware = message.as<wire::HardwareT>()) {
    find(job).use_hardware(*hardware);
  } else if (message.kind() == wire::Body::EndJob) {
    jobs_.erase(std::exchange(job, {}));
    channel->send(Message(wire::JobEndedT()));
  } else {
    fail("a daemon takes no ", message.name(), " on this connection");
  }
}

HostedJob& Daemon::find(const std::string& job) const {
  const auto found = jobs_.find(job);
  require(found != jobs_.end(), "the job has ended");
  return *found->second;
}

}  // namespace meshwright
