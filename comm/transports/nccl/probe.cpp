
#include "comm/collectives/transport_info.h"

namespace meshwright {
namespace {

// A site's own choice may stand in a file, which any variable would override.
void prepare_workers(Environment& environment, const WorkerNetwork& network) {
  const std::string variable = "NCCL_SOCKET_IFNAME";
  if (network.user_chose_interface && !network.job_variables.contains(variable))
    environment[variable] = '=' + network.interface;
  if (network.interface == "lo") environment.try_emplace(variable, "=lo");
}

}  // namespace

// It comes with PyTorch, so a node has it whenever it has the CUDA back end.
TransportInfo nccl_transport() {
  return {.name = "nccl",
          .title = "NCCL",
          .backend = "cuda",
          .is_default = true,
          .has_collectives = true,
          .probe = [](wire::TransportStateT&) {},
          .prepare_workers = prepare_workers};
}

}  // namespace meshwright
