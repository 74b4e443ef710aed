#include "launch/crew.h"

#include <algorithm>
#include <array>
#include <set>

#include "ir/error.h"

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
Crew gpu_crew(const JobConfig& config, const std::vector<Host>& hosts) {
  Crew crew{.transport = wire::Carrier::Nccl};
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
  crew.devices_per_node = config.devices_per_node.value_or(static_cast<int>(*fewest));
  if (!config.devices_per_node && std::ranges::max(shares) > *fewest) {
    crew.notices.push_back(
        concat(hosts[fewest - shares.begin()].name, " has only ", counted(*fewest, "GPU"), ", so no node uses more."));
  }

  std::set<std::string> taken;
  for (const Host& host : hosts) {
    std::vector<int>& own = crew.gpus.emplace_back();
    for (int index = 0; index < std::ssize(host.facts.gpus) && std::ssize(own) < crew.devices_per_node; ++index) {
      const wire::GpuT& gpu = *host.facts.gpus[index];
      if (!taken.insert(gpu.id).second) continue;
      if (taken.size() == 1) crew.gpu = gpu;
      // Other kernels would round in other ways, and the copies of a weight would drift apart.
      require(gpu.name == crew.gpu.name, "the GPUs differ: ", hosts[0].name, " has ", crew.gpu.name, ", but GPU ",
              index, " of ", host.name, " is ", gpu.name, ". Choose like ones with CUDA_VISIBLE_DEVICES");
      require(gpu.free_bytes > kCudaBytes, "GPU ", index, " of ", host.name, " has only ", gpu.free_bytes >> 20,
              " MiB free, and a worker needs more than ", kCudaBytes >> 20);
      crew.free_bytes = std::min(crew.free_bytes, gpu.free_bytes - kCudaBytes);
      own.push_back(index);
    }
    require(std::ssize(own) == crew.devices_per_node, "other daemons of the job have taken the GPUs of ", host.name);
    if (host.facts.driver == hosts[0].facts.driver) continue;
    auto version = [](const Host& of) { return concat(of.facts.driver / 1000, '.', of.facts.driver % 1000 / 10); };
    crew.notices.push_back(concat("the NVIDIA drivers differ: ", hosts[0].name, " has one for CUDA ", version(hosts[0]),
                                  ", and ", host.name, " for ", version(host), '.'));
  }
  return crew;
}

// Empty if there is no reason. A worker pins all its tensors, which are `bytes` at most.
std::string reason_against_rdma(const std::vector<Host>& hosts, int64_t bytes) {
  for (const Host& host : hosts) {
    if (!host.facts.lacks_rdma.empty()) return concat(host.name, " lacks RDMA: ", host.facts.lacks_rdma);
    if (bytes > 0 && host.facts.rdma_link != hosts[0].facts.rdma_link) {
      return concat(hosts[0].name, " is on ", hosts[0].facts.rdma_link, ", but ", host.name, " on ",
                    host.facts.rdma_link);
    }
    if (host.facts.lockable_bytes < bytes) {
      return concat("the memlock limit of ", host.name, " is ", host.facts.lockable_bytes >> 10,
                    " KiB, and a worker may need ", bytes >> 10);
    }
  }
  return {};
}

Crew cpu_crew(const JobConfig& config, const std::vector<Host>& hosts) {
  Crew crew{.devices_per_node = config.devices_per_node.value_or(1)};
  auto beside = [&](const Host& host) {
    return std::ranges::count(hosts, host.facts.machine, [](const Host& each) { return each.facts.machine; });
  };
  for (const Host& host : hosts) {
    crew.free_bytes = std::min(crew.free_bytes, host.facts.free_bytes / (beside(host) * crew.devices_per_node));
  }
  if (config.transport == TransportKind::kRdma) {
    // The workers know better how much they pin, and which fabrics they share.
    const std::string reason = reason_against_rdma(hosts, 0);
    require(reason.empty(), config.place_of("cluster.transport"), "cluster.transport is rdma, but ", reason);
    crew.transport = wire::Carrier::Rdma;
  } else if (!config.transport && beside(hosts[0]) < std::ssize(hosts)) {  // On one machine, shared memory is faster.
    const std::string reason =
        reason_against_rdma(hosts, std::min(crew.free_bytes, config.pins.memory_limit.value_or(INT64_MAX)));
    auto has_port = [](const Host& host) { return host.facts.lacks_rdma.empty(); };
    if (reason.empty()) {
      crew.transport = wire::Carrier::Rdma;
    } else if (std::ranges::any_of(hosts, has_port)) {
      crew.notices.push_back(concat("RDMA is not used, as ", reason, '.'));
    }
  }
  return crew;
}

Crew settle(const JobConfig& config, const std::vector<Host>& hosts) {
  auto has_hardware = [](const Host& host) { return host.facts.driver > 0; };
  const std::optional<DeviceKind> wanted = config.wanted_device();
  if (wanted == DeviceKind::kCpu || (!wanted && std::ranges::none_of(hosts, has_hardware)))
    return cpu_crew(config, hosts);
  try {
    return gpu_crew(config, hosts);
  } catch (const Error& error) {
    const std::string key = config.device ? "cluster.device" : "cluster.transport";
    require(!wanted, config.place_of(key), key, " is ", config.device ? "cuda" : "nccl", ", but ", error.what());
    Crew crew = cpu_crew(config, hosts);
    crew.notices.push_back(concat("the job runs on CPUs, as ", error.what(), '.'));
    return crew;
  }
}

}  // namespace

const char* Crew::transport_name() const {
  return std::array{"mpi", "nccl", "rdma"}.at(static_cast<size_t>(transport));
}

Crew choose_crew(const JobConfig& config, const std::vector<Host>& hosts) {
  Crew crew = settle(config, hosts);
  const int64_t ranks = std::ssize(hosts) * crew.devices_per_node;
  for (const Host& host : hosts) {
    require(crew.transport != wire::Carrier::Mpi || ranks == 1 || host.facts.lacks_mpi.empty(), host.name,
            " lacks MPI, which joins CPU workers: ", host.facts.lacks_mpi,
            ". Install OpenMPI 4.1 or 5, whose package on Debian and Ubuntu is openmpi-bin.");
  }
  // CPU workers that the launcher starts here have no choice worth a line.
  const bool chose = ranks > 1 ? !config.transport : !config.wanted_device();
  if (chose && (crew.has_gpus() || (ranks > 1 && !(config.hosts.empty() && config.slurm_hosts.empty())))) {
    crew.notices.push_back(concat(counted(ranks, "worker"), " on ", crew.has_gpus() ? crew.gpu.name : "cpu",
                                  ranks > 1 ? concat(", with the transport ", crew.transport_name()) : ""));
  }
  return crew;
}

}  // namespace meshwright
