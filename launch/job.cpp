#include "launch/job.h"

#include <algorithm>
#include <array>

#include "comm/control/message_parts.h"
#include "launch/connections.h"

namespace meshwright {
namespace {

constexpr std::chrono::seconds kAnswerLimit{10};

// The variables of a job's `env` that reach the workers too.
constexpr std::array kTuningPrefixes = {"ATEN_CPU_CAPABILITY",
                                        "CUBLAS",
                                        "CUDA_DEVICE_MAX_CONNECTIONS",
                                        "CUDA_LAUNCH_BLOCKING",
                                        "CUDA_MODULE_LOADING",
                                        "CUDNN_",
                                        "DNNL_",
                                        "GOMP_",
                                        "MKL_",
                                        "NCCL_",
                                        "NVIDIA_TF32_OVERRIDE",
                                        "OMPI_MCA_",
                                        "OMP_",
                                        "ONEDNN_",
                                        "UCX_"};

bool is_loopback(const std::string& address) { return address.starts_with("127.") || address == "::1"; }

}  // namespace

Job::Job(EventLoop& loop, const LaunchRequest& request, const std::vector<Endpoint>& nodes,
         const std::filesystem::path& secret_file, Ledger& ledger)
    : loop_(loop),
      ledger_(ledger),
      ticket_{random_hex(8),
              std::filesystem::absolute(secret_file),
              nodes,
              request.cluster ? request.cluster->ranks() : 1,
              0,
              request.config.saved_activation_bytes.value_or(-1),
              request.purpose,
              request.config.cached_ops},
      nodes_(nodes.size()) {
  std::vector<OwnedChannel> channels = connect_all(loop, nodes, Secret::read(secret_file));
  for (size_t node = 0; node < nodes.size(); ++node) {
    nodes_[node].channel = std::move(channels[node]);
    nodes_[node].channel->start(
        [this, node](Message message) { receive(node, std::move(message)); },
        [this, node](const std::string& reason) {
          nodes_[node].ended = true;
          if (!ending_) problems_.push_back({concat("lost the connection to ", ticket_.name(node), ": ", reason)});
        });
    nodes_[node].channel->send(Message(wire::HelloT()));
  }
  await([](const Node& node) { return node.facts.has_value(); }, "greet the launcher");

  choose_crew(request);
  std::string identity;
  for (size_t node = 0; node < nodes.size(); ++node) {
    const wire::WelcomeT& facts = *nodes_[node].facts;
    const wire::StartJobT spec = describe(request, node);
    identity +=
        concat(facts.build, facts.processor, facts.cores, ' ', ranks_beside(nodes_[node]), ' ', spec.devices_per_node,
               ' ', spec.threads, spec.tuned_kernels, spec.interface, join(spec.environment),
               spec.loopback ? "" : nodes[node].host, crew_.gpu.name, wire::EnumNameCarrier(crew_.transport), '\n');
  }
  const int64_t free_bytes = request.cluster ? request.cluster->memory_bytes : crew_.free_bytes;
  if (!request.cluster) {
    calibration_.emplace(identity, Hardware{static_cast<int>(nodes.size()), ticket_.devices_per_node, free_bytes},
                         describe(request, 0).loopback);
  }
  ticket_.memory_bytes = std::min(free_bytes, request.config.pins.memory_limit.value_or(INT64_MAX));

  const std::optional<Hardware> hardware = request.cluster ? request.cluster : calibration_->known();
  for (size_t node = 0; node < nodes.size(); ++node) {
    wire::StartJobT spec = describe(request, node);
    if (hardware) spec.hardware = std::make_unique<wire::HardwareT>(to_wire(*hardware));
    nodes_[node].channel->send(Message(std::move(spec)));
  }
  await([](const Node& node) { return node.started; }, "start its workers");
}

void Job::choose_crew(const LaunchRequest& request) {
  std::vector<Host> hosts;
  for (size_t node = 0; node < nodes_.size(); ++node) {
    const wire::WelcomeT& facts = *nodes_[node].facts;
    require(facts.build == build_name(), ticket_.name(node), " runs ", facts.build, ", but this is ", build_name());
    hosts.push_back({ticket_.name(node), facts});
  }
  if (request.cluster) return;
  crew_ = meshwright::choose_crew(request.config, hosts);
  ticket_.devices_per_node = crew_.devices_per_node;
  ticket_.gpu_name = crew_.gpu.name;
  ticket_.capability = crew_.gpu.capability;
  ticket_.multiprocessors = crew_.gpu.multiprocessors;
  ticket_.shares_inputs = crew_.has_gpus() && request.config.hosts.empty();
  ledger_.note_workers(crew_.device_name(), crew_.transport_name());
  try {
    validate(request.config, ticket_.ranks());
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
  for (const std::string& notice : crew_.notices) ledger_.notice(notice);
}

void Job::await(bool (*done)(const Node&), const char* what) {
  loop_.run_until([&] { return !problems_.empty() || std::ranges::all_of(nodes_, done); }, kAnswerLimit);
  if (!problems_.empty()) fail(problems_.front().text);
  for (size_t node = 0; node < nodes_.size(); ++node) {
    require(done(nodes_[node]), ticket_.name(node), " did not ", what, " within ", kAnswerLimit.count(), " s");
  }
}

int64_t Job::ranks_beside(const Node& node) const {
  auto same_machine = [&](const Node& other) { return other.facts->machine == node.facts->machine; };
  return std::ranges::count_if(nodes_, same_machine) * ticket_.devices_per_node;
}

wire::StartJobT Job::describe(const LaunchRequest& request, size_t node) const {
  const JobConfig& config = request.config;
  wire::StartJobT spec;
  spec.job = ticket_.job;
  spec.node = static_cast<int>(node);
  spec.nodes = static_cast<int>(nodes_.size());
  spec.devices_per_node = crew_.devices_per_node;
  spec.transport = crew_.transport;
  if (crew_.has_gpus()) spec.gpus = crew_.gpus[node];
  const auto fair_share = static_cast<int>(nodes_[node].facts->cores / ranks_beside(nodes_[node]));
  spec.threads = config.threads_per_device.value_or(std::max(fair_share, 1));
  spec.interface = config.interface.value_or("");
  spec.loopback = std::ranges::all_of(nodes_, [](const Node& n) { return is_loopback(n.channel->local_address()); });
  spec.tuned_kernels = config.tuned_kernels;
  for (const auto& entry : config.env) {
    if (std::ranges::any_of(kTuningPrefixes, [&](const char* prefix) { return entry.first.starts_with(prefix); })) {
      spec.environment.push_back(concat(entry.first, '=', entry.second));
    }
  }
  spec.pins = std::make_unique<wire::PinsT>(to_wire(config.pins));
  spec.pins->fuses = config.tuned_kernels;
  spec.pins->fuses_sums = spec.pins->channels_last = config.tuned_kernels && crew_.has_gpus();
  spec.plans_only = request.purpose != Ticket::Purpose::kRun;
  spec.described = request.cluster.has_value();
  return spec;
}

std::vector<Endpoint> Job::unready_nodes() const {
  std::vector<Endpoint> unready;
  for (size_t node = 0; node < nodes_.size(); ++node) {
    if (!nodes_[node].ready) unready.push_back(ticket_.nodes[node]);
  }
  return unready;
}

void Job::receive(size_t node, Message message) {
  if (ledger_.record(message)) return;
  Node& sender = nodes_[node];
  if (const auto* facts = message.as<wire::WelcomeT>()) {
    sender.facts = *facts;
  } else if (const auto* started = message.as<wire::JobStartedT>()) {
    sender.started = true;
    int rank = static_cast<int>(node) * ticket_.devices_per_node;
    for (const int pid : started->pids) ledger_.add_rank(rank++, concat(ticket_.nodes[node]), pid);
  } else if (message.kind() == wire::Body::Fence) {
    sender.fences.push_back(std::move(message.payload));
    finish_fence();
  } else if (message.kind() == wire::Body::NeedHardware) {
    measuring_since_ = std::chrono::steady_clock::now();
    measure();
  } else if (const auto* measured = message.as<wire::MeasuredT>()) {
    take_measurement(sender, message.rank(), *measured);
  } else if (message.kind() == wire::Body::WorkersReady) {
    sender.ready = true;
  } else if (message.kind() == wire::Body::JobEnded) {
    sender.ended = true;
  } else if (const auto* failure = message.as<wire::FailureT>(); failure != nullptr && !ending_) {
    problems_.push_back({concat(ticket_.name(node, message.rank()), ": ", failure->text), failure->origin >= 0});
  }
}

void Job::measure() {
  wire::MeasureT order;
  order.nodes = static_cast<int>(nodes_.size());
  order.links_only = calibration_.value().checks_links_only();
  for (const Node& node : nodes_) node.channel->send(Message(order));
}

void Job::take_measurement(const Node& node, int rank, const wire::MeasuredT& measured) {
  if (ending_ || std::ranges::any_of(nodes_, [](const Node& each) { return !each.facts; })) return;
  const double fair_share =
      std::min(1.0, static_cast<double>(node.facts->cores) / static_cast<double>(ranks_beside(node)));
  if (!calibration_.value().add(rank, from_wire(*measured.hardware), measured.core_share / fair_share)) return;
  const std::optional<Hardware> hardware = calibration_->known();
  if (!hardware) return measure();
  ledger_.note_calibration(std::chrono::duration<double>(std::chrono::steady_clock::now() - measuring_since_).count());
  nodes_[0].channel->send(Message(to_wire(*hardware)));
}

void Job::finish_fence() {
  if (std::ranges::any_of(nodes_, [](const Node& node) { return node.fences.empty(); })) return;
  Bytes all_parts;
  for (Node& node : nodes_) {
    all_parts.insert(all_parts.end(), node.fences.front().bytes.begin(), node.fences.front().bytes.end());
    node.fences.pop_front();
  }
  const Blob payload = Blob::of(std::move(all_parts));
  for (const Node& node : nodes_) node.channel->send(Message(wire::FenceT(), -1, payload));
}

void Job::end() {
  // A node answers in order, so after this every failure that the script may have seen has arrived here too.
  for (Node& node : nodes_) {
    node.facts.reset();
    node.channel->send(Message(wire::HelloT()));
  }
  auto all = [&](auto holds) { return [this, holds] { return std::ranges::all_of(nodes_, holds); }; };
  loop_.run_until(all([](const Node& node) { return node.facts || node.ended; }), kAnswerLimit);

  ending_ = true;  // Workers that lose their peers from here on have not failed.
  for (const Node& node : nodes_) node.channel->send(Message(wire::EndJobT()));
  loop_.run_until(all([](const Node& node) { return node.ended || !node.facts; }), kAnswerLimit);
}

}  // namespace meshwright
