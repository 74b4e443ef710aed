#include "daemon/daemon.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cctype>

#include "base/machine.h"
#include "comm/files/shelf_files.h"
#include "comm/transports/table.h"
#include "kernels/backends.h"

namespace meshwright {
namespace {

// For a connection that has not said how long it may be silent.
constexpr double kClientPatience = 60;
// The launcher connects only once every node has its daemon.
constexpr double kLongestLoneliness = 600;
constexpr size_t kLongestJobId = 64;

int count_gpus() {
  wire::WelcomeT facts;
  cuda_backend().probe(facts);
  return static_cast<int>(facts.gpus.size());
}

}  // namespace

Daemon::Daemon(EventLoop& loop, Options options)
    : loop_(loop),
      options_(std::move(options)),
      leases_(count_gpus()),
      listener_(
          loop, options_.endpoint, options_.secret,
          [this](const std::shared_ptr<Channel>& channel) { accept(channel); },
          [](const std::string& who_and_why) { spdlog::warn("refused {}", who_and_why); }),
      folder_(options_.state_dir.empty() ? scratch_folder() : options_.state_dir),
      ticks_(loop.every(kTick, [this] { tick(); })) {}

const PmixServer& Daemon::pmix() {
  if (pmix_) return *pmix_;
  return pmix_.emplace([this](const std::string& world, const Bytes& part, const PmixServer::Release& release) {
    loop_.post([this, world, part, release] {
      if (HostedJob* job = find(world.substr(0, world.find('-')))) job->enter_fence(world, part, release);
    });
  });
}

void Daemon::accept(const std::shared_ptr<Channel>& channel) {
  if (clients_.size() >= kMostConnections) {
    return channel->send(Message(failure_of(concat("it has ", kMostConnections, " connections, which is its limit"))));
  }
  const auto client = clients_.insert(clients_.end(), {.channel = channel, .patience = kClientPatience});
  auto hear = [this, client](const Message& message) {
    const std::shared_ptr<Channel> peer = client->channel;
    client->silent_ticks = 0;
    try {
      if (peer->job().empty()) return handle(*client, message);
      HostedJob* job = find(peer->job());
      require(job != nullptr, "the job has ended");
      if (job->from_guest(peer, message)) clients_.erase(client);
    } catch (const std::exception& error) {
      spdlog::info("{} failed: {}", message.name(), error.what());
      peer->send(Message(failure_of(error.what())));
    }
  };
  channel->start(hear, [this, client](const std::string&) { drop(client, "its launcher has gone"); });
}

void Daemon::drop(Clients::iterator client, const std::string& why) {
  client->channel->close();
  if (options_.serves_once && client->greeted) loop_.stop();
  end_job(client->job, "ended: " + why);
  clients_.erase(client);
}

void Daemon::tick() {
  for (auto next = clients_.begin(); next != clients_.end();) {
    const auto client = next++;
    if (client->patience > 0 && seconds_of_ticks(++client->silent_ticks) > client->patience)
      drop(client, concat("its launcher was silent for ", client->patience, " s"));
  }
  lonely_ticks_ = clients_.empty() ? lonely_ticks_ + 1 : 0;
  if (options_.serves_once && seconds_of_ticks(lonely_ticks_) > kLongestLoneliness) loop_.stop();
}

void Daemon::handle(Client& client, const Message& message) {
  if (const auto* greeting = message.as<wire::HelloT>()) return greet(client, *greeting);
  require(client.greeted, "a connection must begin with a Hello");
  HostedJob* own = find(client.job);
  if (const auto* beat = message.as<wire::BeatT>()) {
    if (beat->patience != client.patience) client.channel->set_patience(2 * beat->patience);
    client.patience = beat->patience;
    wire::PulseT pulse;
    if (own != nullptr) own->report(pulse);
    client.channel->send(Message(std::move(pulse)));
  } else if (const auto* request = message.as<wire::ReserveT>()) {
    reserve(client, *request);
  } else if (message.kind() == wire::Body::Listen || message.kind() == wire::Body::Probe) {
    probe(client, message);
  } else if (message.kind() == wire::Body::ListJobs) {
    client.channel->send(list_jobs(std::nullopt));
  } else if (const auto* wanted = message.as<wire::ReadLogT>()) {
    client.channel->send(list_jobs(wanted->job));
  } else if (const auto* order = message.as<wire::CancelT>()) {
    if (HostedJob* job = find(order->job)) job->fail_job("the job was cancelled");
    end_job(order->job, "cancelled");
    client.channel->send(list_jobs(order->job));
  } else if (const auto* ending = message.as<wire::EndJobT>()) {
    end_job(client.job, ending->failed ? "failed" : "ended",
            [channel = client.channel] { channel->send(Message(wire::JobEndedT())); });
  } else {
    require(!client.job.empty(), "a daemon takes no ", message.name(), " on this connection");
    if (own != nullptr && !own->is_ending()) own->from_launcher(message);
  }
}

void Daemon::greet(Client& client, const wire::HelloT& greeting) const {
  require(greeting.protocol == kProtocol, "the daemon speaks protocol ", kProtocol, " (", build_name(),
          "), but the client speaks protocol ", greeting.protocol);
  client.greeted = true;
  wire::WelcomeT facts;
  facts.protocol = kProtocol;
  facts.daemon = id_;
  facts.build = build_name();
  facts.machine = machine_id();
  for (const BackendInfo& backend : all_backends()) backend.probe(facts);
  probe_transports(facts);
  if (const HostedJob* job = find(client.job); job != nullptr && job->lease()) {
    auto all = std::exchange(facts.gpus, {});
    for (const int gpu : job->lease()->gpus) facts.gpus.push_back(std::move(all[gpu]));
  }
  client.channel->send(Message(std::move(facts)));
}

void Daemon::reserve(Client& client, const wire::ReserveT& request) {
  // The id names a folder.
  const bool plain = std::ranges::all_of(request.job, [](unsigned char letter) { return std::isalnum(letter) != 0; });
  require(plain && !request.job.empty() && request.job.size() <= kLongestJobId, "the job's id is malformed");
  require(client.job.empty() && !jobs_.contains(request.job), "it is named twice among the job's nodes");
  const HostedJob::Services services{
      loop_, std::bind_front(&Daemon::pmix, this), planning_, disk_, listener_, options_.op_libraries, folder_.path()};
  // A daemon that serves once has a secret that only its launcher knows.
  const bool is_owner = options_.serves_once || (!options_.owner.empty() && request.owner == options_.owner);
  const Permissions permissions = is_owner ? Permissions{{"/"}, true} : options_.permissions;
  const HostedJob& job =
      *jobs_.emplace(request.job, std::make_unique<HostedJob>(services, request, permissions, client.channel))
           .first->second;
  client.job = request.job;
  leases_.ask(request.job, request.gpus);
  grant_leases();
  if (job.lease()) return;
  wire::QueuedT queued;
  queued.ahead = leases_.ahead_of(request.job);
  client.channel->send(Message(std::move(queued)));
}

void Daemon::probe(Client& client, const Message& message) {
  if (!client.prober) client.prober = std::make_unique<Prober>(loop_);
  if (const auto* order = message.as<wire::ProbeT>()) {
    return client.prober->probe(*order,
                                [&client](wire::ProbedT probed) { client.channel->send(Message(std::move(probed))); });
  }
  const auto& order = *message.as<wire::ListenT>();
  wire::ListeningT answer;
  try {
    const std::string address =
        order.interface.empty() ? client.channel->local_address() : address_of_interface(order.interface);
    answer.endpoint = concat(client.prober->listen(address, Secret::from_bytes(order.key)));
  } catch (const Error& error) {
    answer.problem = error.what();
  }
  client.channel->send(Message(std::move(answer)));
}

void Daemon::end_job(const std::string& job, const std::string& state, std::function<void()> done) {
  HostedJob* hosted = find(job);
  if (hosted == nullptr || hosted->is_ending()) return done ? done() : void();
  hosted->end(state, [this, job, done = std::move(done)] {
    ended_.push_back(find(job)->facts());
    if (ended_.size() > kMostEndedJobs) ended_.pop_front();
    ++jobs_served_;
    jobs_.erase(job);
    options_.release_memory();
    leases_.leave(job);
    grant_leases();
    if (done) done();
  });
}

void Daemon::grant_leases() {
  while (auto next = leases_.grant()) find(next->first)->grant(std::move(next->second));
}

Message Daemon::list_jobs(const std::optional<std::string>& job) const {
  wire::JobListT list;
  auto add = [&](wire::JobFactsT facts) {
    if (!job) facts.log.clear();
    if (!job || facts.job == *job) list.jobs.push_back(std::make_unique<wire::JobFactsT>(std::move(facts)));
  };
  std::ranges::for_each(ended_, add);
  for (const auto& entry : jobs_) add(entry.second->facts());
  std::ranges::sort(list.jobs, {}, [](const auto& facts) { return facts->submitted; });
  return Message(std::move(list));
}

void Daemon::publish(Metrics& metrics) const {
  const auto running =
      static_cast<double>(std::ranges::count_if(jobs_, [](auto& job) { return job.second->lease().has_value(); }));
  metrics.add("jobs_running", "Jobs that hold devices.", running);
  metrics.add("jobs_queued", "Jobs that wait for devices.", static_cast<double>(jobs_.size()) - running);
  metrics.add("jobs_ended_total", "Jobs that have ended, in any way.", static_cast<double>(jobs_served_));
  for (const auto& entry : jobs_) entry.second->publish(metrics);
}

HostedJob* Daemon::find(const std::string& job) const {
  const auto found = jobs_.find(job);
  return found == jobs_.end() ? nullptr : found->second.get();
}

}  // namespace meshwright
