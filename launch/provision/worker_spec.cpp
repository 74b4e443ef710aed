#include "launch/provision/worker_spec.h"

#include <algorithm>
#include <set>

#include "base/error.h"

namespace meshwright {
namespace {

// About what a GPU worker takes outside its pool, for CUDA's context, its kernels and cuBLAS. Once it has connected to
// the others, it says what is really left.
constexpr int64_t kCudaBytes = int64_t{3} << 29;

std::string counted(int64_t count, const char* thing) { return concat(count, ' ', thing, count == 1 ? "" : "s"); }

// Daemons that see the same GPUs divide them.
int64_t sharers_of(const Host& host, const std::vector<Host>& hosts) {
  auto is_own = [&](const auto& gpu) {
    return std::ranges::any_of(host.facts.gpus, [&](const auto& own) { return own->id == gpu->id; });
  };
  return std::ranges::count_if(hosts, [&](const Host& other) { return std::ranges::any_of(other.facts.gpus, is_own); });
}

// Throws with the reason if some worker would go without.
WorkerSpec gpu_worker_spec(const JobConfig& config, const std::vector<Host>& hosts) {
  WorkerSpec worker_spec{.transport =
                             config.transport ? &find_transport(*config.transport) : &default_transport("cuda")};
  std::vector<int64_t> shares;
  for (const Host& host : hosts) {
    require(!host.facts.gpus.empty(), host.name, " lacks CUDA: ", host.facts.lacks_cuda);
    const int64_t sharers = sharers_of(host, hosts);
    shares.push_back(std::ssize(host.facts.gpus) / sharers);
    const int64_t wanted = config.devices_per_node.value_or(1);
    require(shares.back() >= wanted, host.name, " has ", counted(std::ssize(host.facts.gpus), "GPU"), " for ",
            counted(wanted * sharers, "worker"), sharers > 1 ? concat(" of ", sharers, " daemons") : "",
            ", and each needs its own");
  }
  const auto fewest = std::ranges::min_element(shares);
  worker_spec.devices_per_node = config.devices_per_node.value_or(static_cast<int>(*fewest));
  if (!config.devices_per_node && std::ranges::max(shares) > *fewest) {
    worker_spec.notices.push_back(
        concat(hosts[fewest - shares.begin()].name, " has only ", counted(*fewest, "GPU"), ", so no node uses more."));
  }

  std::set<std::string> taken;
  for (const Host& host : hosts) {
    std::vector<int>& own = worker_spec.gpus.emplace_back();
    for (int index = 0; index < std::ssize(host.facts.gpus) && std::ssize(own) < worker_spec.devices_per_node;
         ++index) {
      const wire::GpuT& gpu = *host.facts.gpus[index];
      if (!taken.insert(gpu.id).second) continue;
      if (taken.size() == 1) worker_spec.gpu = gpu;
      // Other kernels would round in other ways, and the copies of a weight would drift apart.
      require(gpu.name == worker_spec.gpu.name, "the GPUs differ: ", hosts[0].name, " has ", worker_spec.gpu.name,
              ", but GPU ", index, " of ", host.name, " is ", gpu.name, ". Choose like ones with CUDA_VISIBLE_DEVICES");
      require(gpu.free_bytes > kCudaBytes, "GPU ", index, " of ", host.name, " has only ", gpu.free_bytes >> 20,
              " MiB free, and a worker needs more than ", kCudaBytes >> 20);
      worker_spec.free_bytes = std::min(worker_spec.free_bytes, gpu.free_bytes - kCudaBytes);
      own.push_back(index);
    }
    require(std::ssize(own) == worker_spec.devices_per_node, "other daemons of the job have taken the GPUs of ",
            host.name);
    if (host.facts.driver == hosts[0].facts.driver) continue;
    auto version = [](const Host& of) { return concat(of.facts.driver / 1000, '.', of.facts.driver % 1000 / 10); };
    worker_spec.notices.push_back(concat("the NVIDIA drivers differ: ", hosts[0].name, " has one for CUDA ",
                                         version(hosts[0]), ", and ", host.name, " for ", version(host), '.'));
  }
  return worker_spec;
}

// Empty if there is no reason. A worker's tensors are `bytes` at most.
std::string reason_against(const TransportInfo& transport, const std::vector<Host>& hosts, int64_t bytes) {
  const std::string fabric = state_of(hosts[0].facts, transport).fabric;
  for (const Host& host : hosts) {
    const wire::TransportStateT state = state_of(host.facts, transport);
    if (!state.lack.empty()) return concat(host.name, " lacks ", transport.title, ": ", state.lack);
    if (bytes > 0 && state.fabric != fabric)
      return concat(hosts[0].name, " is on ", fabric, ", but ", host.name, " on ", state.fabric);
    if (state.lockable_bytes >= 0 && state.lockable_bytes < bytes) {
      return concat("the memlock limit of ", host.name, " is ", state.lockable_bytes >> 10,
                    " KiB, and a worker may need ", bytes >> 10);
    }
  }
  return {};
}

WorkerSpec cpu_worker_spec(const JobConfig& config, const std::vector<Host>& hosts) {
  WorkerSpec worker_spec{.devices_per_node = config.devices_per_node.value_or(1)};
  auto beside = [&](const Host& host) {
    return std::ranges::count(hosts, host.facts.machine, [](const Host& each) { return each.facts.machine; });
  };
  for (const Host& host : hosts) {
    worker_spec.free_bytes =
        std::min(worker_spec.free_bytes, host.facts.free_bytes / (beside(host) * worker_spec.devices_per_node));
  }
  if (config.transport) {
    worker_spec.transport = &find_transport(*config.transport);
    // The workers know better how much they pin, and which fabrics they share.
    const std::string reason =
        worker_spec.transport->is_default ? "" : reason_against(*worker_spec.transport, hosts, 0);
    require(reason.empty(), config.place_of("cluster.transport"), "cluster.transport is ", *config.transport, ", but ",
            reason);
    return worker_spec;
  }
  if (beside(hosts[0]) == std::ssize(hosts)) return worker_spec;  // On one machine, shared memory is faster.
  const int64_t bytes = std::min(worker_spec.free_bytes, config.pins.memory_limit.value_or(INT64_MAX));
  for (const TransportInfo& other : all_transports()) {
    if (other.is_default || other.backend != std::string_view(worker_spec.transport->backend)) continue;
    const std::string reason = reason_against(other, hosts, bytes);
    if (reason.empty()) {
      worker_spec.transport = &other;
      break;
    }
    auto has_it = [&](const Host& host) { return state_of(host.facts, other).lack.empty(); };
    if (std::ranges::any_of(hosts, has_it))
      worker_spec.notices.push_back(concat(other.title, " is not used, as ", reason, '.'));
  }
  return worker_spec;
}

WorkerSpec settle(const JobConfig& config, const std::vector<Host>& hosts) {
  auto has_hardware = [](const Host& host) { return host.facts.driver > 0; };
  const std::optional<DeviceKind> wanted = config.wanted_device();
  if (wanted == DeviceKind::kCpu || (!wanted && std::ranges::none_of(hosts, has_hardware)))
    return cpu_worker_spec(config, hosts);
  try {
    return gpu_worker_spec(config, hosts);
  } catch (const Error& error) {
    const std::string key = config.device ? "cluster.device" : "cluster.transport";
    require(!wanted, config.place_of(key), key, " is ", config.device ? "cuda" : config.transport.value_or(""),
            ", but ", error.what());
    WorkerSpec worker_spec = cpu_worker_spec(config, hosts);
    worker_spec.notices.push_back(concat("the job runs on CPUs, as ", error.what(), '.'));
    return worker_spec;
  }
}

}  // namespace

WorkerSpec choose_worker_spec(const JobConfig& config, const std::vector<Host>& hosts) {
  WorkerSpec worker_spec = settle(config, hosts);
  const int64_t ranks = std::ssize(hosts) * worker_spec.devices_per_node;
  for (const Host& host : hosts) {
    const std::string lack = state_of(host.facts, *worker_spec.transport).lack;
    require(ranks == 1 || lack.empty(), host.name, " lacks ", worker_spec.transport->title, ", which joins ",
            worker_spec.has_gpus() ? "GPU" : "CPU", " workers: ", lack);
  }
  // CPU workers that the launcher starts here have no choice worth a line.
  const bool chose = ranks > 1 ? !config.transport : !config.wanted_device();
  if (chose && (worker_spec.has_gpus() || (ranks > 1 && !(config.hosts.empty() && config.slurm_hosts.empty())))) {
    worker_spec.notices.push_back(
        concat(counted(ranks, "worker"), " on ", worker_spec.has_gpus() ? worker_spec.gpu.name : "cpu",
               ranks > 1 ? concat(", with the transport ", worker_spec.transport->name) : ""));
  }
  return worker_spec;
}

}  // namespace meshwright
