
#include "comm/collectives/transport_info.h"
#include "comm/transports/mpi/pmix_server.h"

namespace meshwright {
namespace {

void probe(wire::TransportStateT&) {
  const std::string lack = lack_of_mpi();
  require(lack.empty(), lack, ". Install OpenMPI 4.1 or 5, whose package on Debian and Ubuntu is openmpi-bin.");
}

void prepare_workers(Environment& environment, const WorkerNetwork& network) {
  environment.try_emplace("OMPI_MCA_pml", "ob1");
  environment.try_emplace("OMPI_MCA_btl", network.nodes == 1 ? "self,vader" : "self,vader,tcp");
  environment.try_emplace("OMPI_MCA_osc", "^ucx");

  // A worker listens on that interface alone.
  environment.erase("OMPI_MCA_btl_tcp_if_exclude");
  environment["OMPI_MCA_btl_tcp_if_include"] = network.interface;
}

}  // namespace

TransportInfo mpi_transport() {
  return {.name = "mpi",
          .title = "MPI",
          .backend = "cpu",
          .module = kMpiModule,
          .is_default = true,
          .needs_pmix = true,
          .probe = probe,
          .prepare_workers = prepare_workers};
}

}  // namespace meshwright
