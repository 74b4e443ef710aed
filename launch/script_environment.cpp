#include "launch/script_environment.h"

#include <unistd.h>

#include <nlohmann/json.hpp>
#include <set>

namespace meshwright {
namespace {

std::string json_text(const nlohmann::json& value) {
  return value.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

// These make many scripts and libraries start a process group of their own.
bool is_rank_variable(const std::string& name) {
  static const std::set<std::string> names = {"RANK",         "LOCAL_RANK",    "WORLD_SIZE",   "LOCAL_WORLD_SIZE",
                                              "GROUP_RANK",   "NODE_RANK",     "MASTER_ADDR",  "MASTER_PORT",
                                              "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS"};
  return names.contains(name) || name.starts_with("PMI_") || name.starts_with("PMIX_") ||
         name.starts_with("OMPI_COMM_WORLD_") || name.starts_with("TORCHELASTIC_");
}

// What shim/meshwright/_job_pins.py reads.
std::string module_pins_text(const JobConfig& config, int ranks) {
  const StageLimit limit = stage_limit(config, ranks);
  nlohmann::json pins = nlohmann::json::array();
  for (const ModulePin& pin : config.modules) {
    pins.push_back({{"glob", pin.glob},
                    {"stage", pin.stage},
                    {"recompute", static_cast<int>(pin.recompute)},
                    {"key", pin.describe()}});
  }
  return json_text({{"pins", pins}, {"stages", limit.count}, {"reason", limit.reason}, {"launcher", getpid()}});
}

}  // namespace

Environment script_environment(const LaunchRequest& request, const Ticket& ticket, int devices_per_node) {
  Environment environment = current_environment();
  std::erase_if(environment, [](const auto& entry) { return is_rank_variable(entry.first); });
  for (const auto& [name, value] : request.config.env) environment[name] = value;
  environment[kTicketVariable] = ticket.text();
  environment["MESHWRIGHT_MODULES"] = module_pins_text(request.config, ticket.ranks);
  auto options = request.options;
  options.emplace_back("--devices-per-node", concat(devices_per_node));
  environment["MESHWRIGHT_OPTIONS"] = json_text(options);
  return environment;
}

}  // namespace meshwright
