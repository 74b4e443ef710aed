#include "configs/schema.h"

#include <algorithm>
#include <iterator>
#include <regex>
#include <utility>

#include <functional>
#include "base/error.h"
#include "comm/transports/table.h"

namespace meshwright {
namespace {

constexpr std::string_view kEnvPrefix = "env.";
constexpr std::string_view kModulePrefix = "modules.";

void set_nodes(JobConfig& config, const Reading& value) {
  config.hosts.clear();
  if (value.is_list()) {
    config.hosts = value.list();
  } else if (value.text().find_first_not_of("-0123456789") == std::string::npos) {
    config.nodes = value.count();
    return;
  } else {
    std::istringstream names(std::regex_replace(value.text(), std::regex(","), " "));
    for (std::string name; names >> name;) config.hosts.push_back(name);
  }
  require(!config.hosts.empty(), "cluster.nodes names no host");
  require(config.hosts.size() <= kLargestCount, "cluster.nodes names more than ", kLargestCount, " hosts");
  for (const std::string& host : config.hosts) {
    check_host(host);
    require(std::ranges::count(config.hosts, host) == 1, "cluster.nodes names ", host, " twice");
  }
  config.nodes = static_cast<int>(config.hosts.size());
}

void set_ssh(JobConfig& config, const Reading& value) {
  std::istringstream words(value.is_list() ? "" : value.text());
  config.ssh = value.is_list() ? value.list() : std::vector<std::string>(std::istream_iterator<std::string>(words), {});
  require(!config.ssh.empty(), "cluster.ssh names no program");
}

void set_device(JobConfig& config, const Reading& value) {
  config.device = value.kind_or_auto<DeviceKind>({"cpu", "cuda"});
}

// "mpi or rdma"
std::string transports_of(std::string_view backend) {
  std::vector<std::string> names;
  for (const TransportInfo& each : all_transports()) {
    if (each.backend == backend) names.emplace_back(each.name);
  }
  return join(names, " or ");
}

void set_transport(JobConfig& config, const Reading& value) {
  std::vector<std::string> names;
  for (const TransportInfo& each : all_transports()) names.emplace_back(each.name);
  config.transport = value.name_or_auto(names);
}

DeviceKind device_of(const std::string& transport) {
  return find_transport(transport).backend == std::string_view("cuda") ? DeviceKind::kCuda : DeviceKind::kCpu;
}

using Setter = std::function<void(JobConfig&, const Reading&)>;

const std::map<std::string, Setter>& setters() {
  using C = JobConfig;
  using R = const Reading;
  static const auto all = [] {
    std::map<std::string, Setter> table = {
        {"script", [](C& c, R& value) { c.script = value.text(); }},
        {"args", [](C& c, R& value) { c.args = value.list(); }},
        {"torchrun", [](C& c, R& value) { c.torchrun = value.flag(); }},
        {"cluster.nodes", set_nodes},
        {"cluster.devices_per_node", [](C& c, R& value) { c.devices_per_node = value.count_or_auto(); }},
        {"cluster.device", set_device},
        {"cluster.threads_per_device", [](C& c, R& value) { c.threads_per_device = value.count_or_auto(); }},
        {"cluster.interface", [](C& c, R& value) { c.interface = value.text_or_auto(); }},
        {"cluster.op_libraries", [](C& c, R& value) { c.op_libraries = value.list(); }},
        {"cluster.transport", set_transport},
        {"cluster.ssh", set_ssh},
        {"cluster.daemon_command", [](C& c, R& value) { c.daemon_command = value.text_or_auto(); }},
        {"cluster.state_dir", [](C& c, R& value) { c.state_dir = value.text_or_auto(); }},
    };
    for (const std::string& key : Settings::keys()) table[key] = [key](C& c, R& value) { c.set(key, value); };
    return table;
  }();
  return all;
}

std::vector<std::string> known_keys() {
  std::vector<std::string> known = {"env", "modules"};
  for (const auto& entry : setters()) {
    known.push_back(entry.first);
    known.push_back(entry.first.substr(0, entry.first.find('.')));
  }
  return known;
}

void set_module_key(JobConfig& config, const std::string& key, const Reading& value, const std::string& origin) {
  const bool is_stage = key.ends_with(".stage");
  require(is_stage || key.ends_with(".recompute"), "unknown key '", key,
          "'. The keys of a module are 'stage' and 'recompute', as in \"layers.[0-5]\": {stage: 0, recompute: true}.");
  const size_t end = std::max(key.rfind('.'), kModulePrefix.size());
  std::string glob = key.substr(kModulePrefix.size(), end - kModulePrefix.size());
  if (glob.size() > 1 && glob.starts_with('"') && glob.ends_with('"')) glob = glob.substr(1, glob.size() - 2);
  require(!glob.empty(), "'", key, "' names no module. Give a path or a glob, in quotes if it has brackets.");
  std::erase_if(config.modules, [&](const ModulePin& pin) { return pin.glob == glob && (pin.stage >= 0) == is_stage; });
  if (!value.text_or_auto()) return;
  if (is_stage) return config.modules.push_back({glob, value.index_or_auto(kLargestCount - 1).value(), origin});
  config.modules.push_back({glob, -1, origin, value.flag() ? Recompute::kAlways : Recompute::kNever});
}

// Those of the mesh's degrees that are pinned.
struct Degrees {
  explicit Degrees(const JobConfig& config)
      : all_pinned(config.pins.data && config.pins.tensor && config.pins.pipeline) {
    const Pins& pins = config.pins;
    for (const auto& [key, degree] :
         {std::pair("parallel.pipeline", pins.pipeline), std::pair("parallel.tensor", pins.tensor),
          std::pair("parallel.context", pins.context),
          pins.data ? std::pair("parallel.data", pins.data) : std::pair("parallel.expert", pins.expert)}) {
      if (!degree) continue;
      if (terms.empty()) place = config.place_of(key);
      terms.push_back(concat(key, " (", *degree, ')'));
      product *= *degree;
    }
  }

  std::string text() const { return join(terms, " x "); }

  bool all_pinned;
  std::string place;
  std::vector<std::string> terms;
  int64_t product = 1;
};

void validate_degrees(const Degrees& degrees, int ranks) {
  const bool divides = ranks % degrees.product == 0;
  if (degrees.terms.size() == 1) {
    require(divides, degrees.place, degrees.text(), " does not divide the cluster's ", ranks, " ranks");
  }
  const bool all_pinned = degrees.all_pinned;
  require(all_pinned ? degrees.product == ranks : divides, degrees.place, degrees.text(), " is ", degrees.product,
          " ranks, but the cluster has ", ranks,
          all_pinned || degrees.product > ranks ? "" : ", which is not a multiple of that");
}

void validate_random_plan(const JobConfig& config) {
  const Pins& pins = config.pins;
  const std::map<std::string, bool> pinned = {
      {"parallel.data", pins.data.has_value()},         {"parallel.tensor", pins.tensor.has_value()},
      {"parallel.pipeline", pins.pipeline.has_value()}, {"parallel.micro_batches", pins.micro_batches.has_value()},
      {"parallel.schedule", pins.schedule.has_value()}, {"parallel.zero", pins.zero.has_value()},
      {"parallel.expert", pins.expert.has_value()},     {"parallel.context", pins.context.has_value()}};
  for (const auto& [key, is_pinned] : pinned) {
    require(!is_pinned, config.place_of(key), key, " cannot be pinned together with parallel.random_plan");
  }
}

}  // namespace

std::optional<DeviceKind> JobConfig::wanted_device() const {
  if (device || !transport) return device;
  return device_of(*transport);
}

std::optional<int> JobConfig::ranks() const {
  if (!devices_per_node && wanted_device() != DeviceKind::kCpu) return std::nullopt;
  return (nodes - recovery.spare_nodes) * devices_per_node.value_or(1);
}

std::string JobConfig::place_of(const std::string& key) const {
  return origins.contains(key) ? origins.at(key) + ": " : "";
}

std::string ModulePin::describe() const {
  return concat(origin, ": modules.\"", glob, stage < 0 ? "\".recompute" : "\".stage");
}

void check_host(const std::string& host) {
  auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("._-:[]%@").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  require(!host.empty() && host.size() < 300 && std::ranges::all_of(host, is_plain) && !host.starts_with('-') &&
              host.find("@-") == std::string::npos,
          "'", host, "' is not HOST, HOST:PORT or [IPV6]:PORT");
}

bool is_section(const std::string& key) {
  return key == "env" || key == "modules" ||
         std::ranges::any_of(setters(), [&](auto& entry) { return entry.first.starts_with(key + "."); });
}

bool is_module_key(const std::string& key) { return key.starts_with(kModulePrefix); }

void check_key(const std::string& key) {
  if (key.starts_with(kEnvPrefix)) {
    require(key != kEnvPrefix && key.find('=') == std::string::npos, "'", key, "' names no environment variable");
  } else if (!is_section(key) && !is_module_key(key) && !setters().contains(key)) {
    refuse_key(key, known_keys());
  }
}

void apply(JobConfig& config, const std::string& key, const Setting& value, const std::string& origin) {
  check_key(key);
  require(!is_section(key), key, " is a section, which holds keys and no value of its own");
  if (key.starts_with(kEnvPrefix)) {
    config.env[key.substr(kEnvPrefix.size())] = Reading(key, value).text();
  } else if (is_module_key(key)) {
    set_module_key(config, key, Reading(key, value), origin);
  } else {
    setters().at(key)(config, Reading(key, value));
  }
  config.origins[key] = origin;
}

StageLimit stage_limit(const JobConfig& config, int ranks) {
  const Degrees degrees(config);
  const int count = config.pins.pipeline.value_or(static_cast<int>(ranks / degrees.product));
  std::string cause = concat("the cluster has ", ranks, ranks == 1 ? " rank" : " ranks");
  if (degrees.product > 1) cause += concat(" and each stage takes ", degrees.text());
  if (config.pins.pipeline) cause = concat("parallel.pipeline is ", count);
  return {count,
          count == 1 ? cause + ", so the only stage is 0" : concat(cause, ", so stages run from 0 to ", count - 1)};
}

void validate(const JobConfig& config, std::optional<int> ranks) {
  // A caller that gives the ranks has counted the nodes already.
  require(ranks || config.recovery.spare_nodes < config.nodes, config.place_of("recovery.spare_nodes"),
          "recovery.spare_nodes is ", config.recovery.spare_nodes, ", which leaves none of the ", config.nodes,
          " in cluster.nodes to train");
  if (!ranks) ranks = config.ranks();
  if (config.pins.random_plan) validate_random_plan(config);
  if (const Pins& pins = config.pins; pins.data && pins.expert) {
    require(*pins.data % *pins.expert == 0, config.place_of("parallel.expert"), "parallel.expert (", *pins.expert,
            ") does not divide parallel.data (", *pins.data,
            "). The ranks that divide the experts are among those that divide the batch.");
  }
  // Where a host has no port, that depends on whether a daemon answers.
  auto has_port = [](const std::string& host) { return host.find(':') != std::string::npos && !host.ends_with(']'); };
  require(config.op_libraries.empty() || std::ranges::none_of(config.hosts, has_port),
          config.place_of("cluster.op_libraries"),
          "cluster.op_libraries is for daemons that the launcher starts. Give running ones --op-library.");
  require(!config.transport || device_of(*config.transport) == config.wanted_device(),
          config.place_of("cluster.transport"), "cluster.transport does not suit cluster.device: ", "cuda workers use ",
          transports_of("cuda"), ", and cpu workers use ", transports_of("cpu"));
  if (!ranks) return;
  validate_degrees(Degrees(config), *ranks);
  const StageLimit limit = stage_limit(config, *ranks);
  for (const ModulePin& pin : config.modules) {
    require(pin.stage < limit.count, pin.describe(), " is ", pin.stage, ", but ", limit.reason);
  }
}

}  // namespace meshwright
