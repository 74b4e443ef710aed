#include "launch/provision/worker_spec.h"

#include "tests/support.h"

namespace meshwright {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

wire::TransportStateT& transport_of(Host& host, const char* name) {
  return *host.facts.transports.at(&find_transport(name) - all_transports().data());
}

Host host_with(const std::string& name, int gpus, const std::string& rdma_link = "") {
  Host host{"node " + name};
  host.facts.machine = name;
  host.facts.free_bytes = int64_t{1} << 34;
  host.facts.driver = gpus > 0 ? 13000 : 0;
  host.facts.lacks_cuda = gpus > 0 ? "" : "it has no GPU";
  for (const TransportInfo& each : all_transports())
    host.facts.transports.emplace_back(std::make_unique<wire::TransportStateT>())->name = each.name;
  transport_of(host, "rdma").lack = rdma_link.empty() ? "it has no verbs device" : "";
  transport_of(host, "rdma").fabric = rdma_link;
  for (int index = 0; index < gpus; ++index) {
    wire::GpuT& gpu = *host.facts.gpus.emplace_back(std::make_unique<wire::GpuT>());
    gpu.id = concat(name, index);
    gpu.name = "H100";
    gpu.free_bytes = int64_t{80 - index} << 30;
  }
  return host;
}

JobConfig job_on_two_nodes() { return {.nodes = 2, .hosts = {"a", "b"}}; }

TEST(WorkerSpec, EachNodeUsesAsManyGpusAsThePoorestHas) {
  const WorkerSpec worker_spec = choose_worker_spec(job_on_two_nodes(), {host_with("a", 4), host_with("b", 2)});
  EXPECT_THAT(worker_spec.gpus, ElementsAre(ElementsAre(0, 1), ElementsAre(0, 1)));
  EXPECT_THAT(worker_spec.notices,
              ElementsAre(HasSubstr("node b has only 2 GPUs"), "4 workers on H100, with the transport nccl"));
  EXPECT_LT(worker_spec.free_bytes, int64_t{79} << 30);
}

TEST(WorkerSpec, DaemonsOfOneMachineDivideItsGpus) {
  const WorkerSpec worker_spec = choose_worker_spec({.nodes = 2}, {host_with("a", 4), host_with("a", 4)});
  EXPECT_THAT(worker_spec.gpus, ElementsAre(ElementsAre(0, 1), ElementsAre(2, 3)));
}

TEST(WorkerSpec, OnlySeveralCpuWorkersNeedMpi) {
  std::vector<Host> hosts = {host_with("a", 1), host_with("b", 1)};
  transport_of(hosts[1], "mpi").lack = "libmpi.so.40 is missing";
  EXPECT_TRUE(choose_worker_spec(job_on_two_nodes(), hosts).has_gpus());
  EXPECT_NO_THROW(choose_worker_spec({.device = DeviceKind::kCpu}, {hosts[1]}));
  JobConfig on_cpus = job_on_two_nodes();
  on_cpus.device = DeviceKind::kCpu;
  EXPECT_THAT([&] { choose_worker_spec(on_cpus, hosts); },
              fails_with("node b lacks MPI, which joins CPU workers: libmpi"));
}

TEST(WorkerSpec, DriversThatDifferAreReported) {
  std::vector<Host> hosts = {host_with("a", 1), host_with("b", 1)};
  hosts[1].facts.driver = 13020;
  EXPECT_THAT(choose_worker_spec(job_on_two_nodes(), hosts).notices,
              Contains(HasSubstr("CUDA 13.0, and node b for 13.2")));
}

TEST(WorkerSpec, ANodeWithoutGpusPutsTheJobOnCpusUnlessGpusAreAskedFor) {
  JobConfig config = job_on_two_nodes();
  const std::vector<Host> hosts = {host_with("a", 2), host_with("b", 0)};
  EXPECT_THAT(choose_worker_spec(config, hosts).notices,
              Contains(HasSubstr("on CPUs, as node b lacks CUDA: it has no GPU")));
  config.device = DeviceKind::kCuda;
  EXPECT_THAT([&] { choose_worker_spec(config, hosts); }, fails_with("cluster.device is cuda, but node b lacks CUDA"));
  config.device = DeviceKind::kCpu;
  EXPECT_FALSE(choose_worker_spec(config, {host_with("a", 2), host_with("b", 2)}).has_gpus());
}

TEST(WorkerSpec, RdmaIsChosenOnlyWhereEveryNodeCanUseIt) {
  auto notices_with = [](const Host& second) {
    return choose_worker_spec(job_on_two_nodes(), {host_with("a", 0, "InfiniBand"), second}).notices;
  };
  const std::string mpi = "2 workers on cpu, with the transport mpi";
  Host cramped = host_with("b", 0, "InfiniBand");
  EXPECT_THAT(notices_with(cramped), ElementsAre("2 workers on cpu, with the transport rdma"));
  transport_of(cramped, "rdma").lockable_bytes = 8 << 20;
  EXPECT_THAT(notices_with(cramped), ElementsAre(HasSubstr("memlock limit of node b is 8192 KiB"), mpi));
  EXPECT_THAT(notices_with(host_with("b", 0)), ElementsAre(HasSubstr("node b lacks RDMA"), mpi));
  EXPECT_THAT(notices_with(host_with("b", 0, "Ethernet")), ElementsAre(HasSubstr("but node b on Ethernet"), mpi));
  EXPECT_THAT(notices_with(host_with("a", 0, "InfiniBand")), ElementsAre(mpi));
}

}  // namespace
}  // namespace meshwright
