#include <iostream>
#include <nlohmann/json.hpp>

#include "launch/admin.h"
#include "launch/crew.h"
#include "launch/daemons.h"
#include "launch/figures.h"
#include "launch/links.h"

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

void examine_nodes(const Fleet& fleet, const JobConfig& config, Findings& findings) {
  for (const auto& entry : fleet.refusals()) findings.problems.push_back(entry.second);
  std::vector<Host> hosts;
  for (const int node : fleet.alive()) {
    const wire::WelcomeT& facts = fleet.facts(node);
    hosts.push_back({fleet.name(node), facts});
    std::vector<std::string> gpus;
    for (const auto& gpu : facts.gpus) gpus.push_back(gpu->name);
    const bool has_rdma = facts.lacks_rdma.empty();
    findings.lines.push_back(concat(fleet.name(node), ": ", facts.build, ", ", facts.cores, " cores, ",
                                    bytes_text(static_cast<double>(facts.free_bytes)), " free, ",
                                    gpus.empty() ? "no GPU" : concat(gpus.size(), " x ", gpus[0]), ", ",
                                    has_rdma ? "RDMA on " + facts.rdma_link : "no RDMA"));
    findings.nodes.push_back({{"node", concat(fleet.endpoint(node))},
                              {"build", facts.build},
                              {"protocol", facts.protocol},
                              {"cores", facts.cores},
                              {"free_bytes", facts.free_bytes},
                              {"gpus", gpus},
                              {"rdma", has_rdma}});
    if (facts.build != build_name())
      findings.problems.push_back(concat(fleet.name(node), " runs ", facts.build, ", but this is ", build_name()));
  }
  if (hosts.empty()) return;
  try {
    for (const std::string& notice : choose_crew(config, hosts).notices)
      findings.lines.push_back("For a job here: " + notice);
  } catch (const Error& error) {
    findings.problems.emplace_back(error.what());
  }
}

void examine_links(Fleet& fleet, const JobConfig& config, Findings& findings) {
  for (const auto& [ends, state] : survey_links(fleet, config.interface.value_or(""), true)) {
    const std::string from = concat(fleet.endpoint(ends.first));
    const std::string to = concat(fleet.endpoint(ends.second));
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

}  // namespace

int examine_cluster(const AdminRequest& request) {
  Findings findings;
  try {
    EventLoop loop;
    const Daemons daemons(loop, request.config, request.secret_file);
    Fleet fleet(loop, daemons.nodes(), {request.config.recovery.timeout, request.config.recovery.timeout});
    fleet.listen(
        {[](int, const Message&) {}, [&](int, const std::string& text) { findings.problems.push_back(text); }});
    examine_nodes(fleet, request.config, findings);
    examine_links(fleet, request.config, findings);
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
