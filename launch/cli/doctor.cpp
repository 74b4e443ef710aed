#include <iostream>
#include <nlohmann/json.hpp>

#include <unistd.h>
#include <cstring>
#include "launch/cli/admin.h"
#include "launch/provision/daemons.h"
#include "launch/provision/links.h"
#include "launch/provision/worker_spec.h"
#include "launch/report/figures.h"

namespace meshwright {
namespace {

// What has been found, both as lines and as JSON.
struct Findings {
  using Json = nlohmann::ordered_json;

  std::vector<std::string> lines;
  std::vector<std::string> problems;
  Json nodes = Json::array();
  Json links = Json::array();
};

void examine_nodes(const NodeConnections& connections, const JobConfig& config, Findings& findings) {
  for (const auto& entry : connections.refusals()) findings.problems.push_back(entry.second);
  std::vector<Host> hosts;
  for (const int node : connections.alive()) {
    const wire::WelcomeT& facts = connections.facts(node);
    hosts.push_back({connections.name(node), facts});
    std::vector<std::string> gpus;
    for (const auto& gpu : facts.gpus) gpus.push_back(gpu->name);
    const wire::TransportStateT rdma = state_of(facts, find_transport("rdma"));
    const bool has_rdma = rdma.lack.empty();
    findings.lines.push_back(concat(connections.name(node), ": ", facts.build, ", ", facts.cores, " cores, ",
                                    bytes_text(static_cast<double>(facts.free_bytes)), " free, ",
                                    gpus.empty() ? "no GPU" : concat(gpus.size(), " x ", gpus[0]), ", ",
                                    has_rdma ? "RDMA on " + rdma.fabric : "no RDMA"));
    findings.nodes.push_back({{"node", concat(connections.endpoint(node))},
                              {"build", facts.build},
                              {"protocol", facts.protocol},
                              {"cores", facts.cores},
                              {"free_bytes", facts.free_bytes},
                              {"gpus", gpus},
                              {"rdma", has_rdma}});
    if (facts.build != build_name())
      findings.problems.push_back(
          concat(connections.name(node), " runs ", facts.build, ", but this is ", build_name()));
  }
  if (hosts.empty()) return;
  try {
    for (const std::string& notice : choose_worker_spec(config, hosts).notices)
      findings.lines.push_back("For a job here: " + notice);
  } catch (const Error& error) {
    findings.problems.emplace_back(error.what());
  }
}

void examine_links(NodeConnections& connections, const JobConfig& config, Findings& findings) {
  for (const auto& [ends, state] : survey_links(connections, config.interface.value_or(""), true)) {
    const std::string from = concat(connections.endpoint(ends.first));
    const std::string to = concat(connections.endpoint(ends.second));
    findings.links.push_back({{"from", from},
                              {"to", to},
                              {"error", state.problem.empty() ? Findings::Json() : Findings::Json(state.problem)},
                              {"round_trip_seconds", state.round_trip},
                              {"bytes_per_second", state.bytes_per_second}});
    if (state.problem.empty()) {
      findings.lines.push_back(concat(from, " to ", to, ": ", three_digits(state.bytes_per_second * 8 / 1e9),
                                      " Gbit/s, round trip ", seconds_text(state.round_trip)));
    } else {
      findings.problems.push_back(concat(from, " cannot reach ", to, ": ", state.problem));
    }
  }
}

[[noreturn]] void list_patches(bool as_json) {
  const char* python = std::getenv("MESHWRIGHT_PYTHON");
  require(python != nullptr, "--patches needs the `meshwright` command that pip installs");
  execl(python, python, "-m", "meshwright._patches", as_json ? "--json" : nullptr, nullptr);
  fail("cannot run ", python, ": ", std::strerror(errno));
}

}  // namespace

int examine_cluster(const AdminRequest& request) {
  if (request.patches) list_patches(request.json);
  Findings findings;
  try {
    EventLoop loop;
    const Daemons daemons(loop, request.config, request.secret_file);
    NodeConnections connections(loop, daemons.nodes(),
                                {request.config.recovery.timeout, request.config.recovery.timeout});
    connections.listen(
        {[](int, const Message&) {}, [&](int, const std::string& text) { findings.problems.push_back(text); }});
    examine_nodes(connections, request.config, findings);
    examine_links(connections, request.config, findings);
  } catch (const Error& error) {
    findings.problems.emplace_back(error.what());
  }
  if (request.json) {
    const Findings::Json all = {
        {"version", 1}, {"nodes", findings.nodes}, {"links", findings.links}, {"problems", findings.problems}};
    std::cout << all.dump(2, ' ', false, Findings::Json::error_handler_t::replace) << '\n';
  } else {
    for (const std::string& line : findings.lines) std::cout << line << '\n';
    for (const std::string& problem : findings.problems) std::cout << "PROBLEM: " << problem << '\n';
    if (findings.problems.empty()) std::cout << "No problem found.\n";
  }
  return findings.problems.empty() ? 0 : 1;
}

}  // namespace meshwright
