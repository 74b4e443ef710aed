#include "launch/supervise/script_environment.h"

#include <unistd.h>

#include <sys/mman.h>
#include <nlohmann/json.hpp>
#include <set>
#include "base/text.h"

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

// Those of a world of one rank. Nothing listens on that port.
Environment torchrun_variables() {
  Environment variables = {{"MASTER_ADDR", "127.0.0.1"},
                           {"MASTER_PORT", "29500"},
                           {"ROLE_NAME", "default"},
                           {"TORCHELASTIC_RUN_ID", "none"}};
  for (const char* name :
       {"RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"})
    variables[name] = "0";
  for (const char* name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"})
    variables[name] = "1";
  return variables;
}

// What shim/meshwright/_job_pins.py reads.
std::string module_pins_text(const JobConfig& config, int ranks) {
  const StageLimit limit = stage_limit(config, ranks);
  nlohmann::json pins = nlohmann::json::array();
  for (const ModulePin& pin : config.modules) {
    pins.push_back({{"glob", pin.glob},
                    {"stage", pin.stage},
                    {"recompute", static_cast<int>(pin.recompute)},
                    {"key", printable(pin.describe())}});
  }
  return json_text({{"pins", pins}, {"stages", limit.count}, {"reason", limit.reason}, {"launcher", getpid()}});
}

}  // namespace

ScriptEnvironment::ScriptEnvironment(const LaunchRequest& request, const Ticket& ticket, int devices_per_node)
    : module_pins(memfd_create("meshwright-modules", MFD_CLOEXEC)) {
  std::erase_if(variables, [](const auto& entry) { return is_rank_variable(entry.first); });
  for (const auto& [name, value] : request.config.torchrun ? torchrun_variables() : Environment())
    variables[name] = value;
  variables.try_emplace("GOMP_SPINCOUNT", "1000");  // Its idle threads would take the cores from local workers.
  for (const auto& [name, value] : request.config.env) variables[name] = value;
  variables[kTicketVariable] = ticket.text();
  const std::string pins = module_pins_text(request.config, ticket.ranks);
  module_pins.write_at(0, std::as_bytes(std::span(pins)));
  variables["MESHWRIGHT_MODULES"] = concat("/proc/", getpid(), "/fd/", module_pins.get());
  auto options = request.options;
  options.emplace_back("--devices-per-node", concat(devices_per_node));
  variables["MESHWRIGHT_OPTIONS"] = json_text(options);
}

}  // namespace meshwright
