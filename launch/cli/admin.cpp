#include "launch/cli/admin.h"

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

#include "launch/provision/node_connections.h"

namespace meshwright {
namespace {

using AdminJson = nlohmann::ordered_json;

constexpr std::chrono::seconds kListingLimit{10};

std::vector<NodeAccess> standing_nodes(const AdminRequest& request) {
  const Secret secret = Secret::read(request.secret_file.empty() ? default_secret_file() : request.secret_file);
  std::vector<NodeAccess> nodes;
  for (const std::string& host : request.config.hosts)
    nodes.push_back({Endpoint::parse(host.substr(host.find('@') + 1)), secret});
  if (nodes.empty()) nodes.push_back({{"127.0.0.1"}, secret});
  return nodes;
}

bool is_live(const wire::JobFactsT& job) { return job.state == "running" || job.state == "queued"; }

// The jobs that the reachable nodes list in answer to a question.
class Listing {
 public:
  explicit Listing(const AdminRequest& request)
      : nodes_(standing_nodes(request)), connections_(loop_, nodes_, {}), problems_(connections_.refusals()) {
    ask(Message(wire::ListJobsT()));
  }

  void ask(const Message& question) {
    const std::vector<int> asked = connections_.alive();
    answers_ = connections_.ask_all(question, wire::Body::JobList, kListingLimit);
    for (const int node : asked) {
      if (!answers_.contains(node)) problems_[node] = connections_.name(node) + " did not answer";
    }
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto& [node, answer] : answers_) {
      for (const auto& job : answer.template as<wire::JobListT>()->jobs) visit(node, *job);
    }
  }

  // Throws unless exactly one job's id begins so. Without a beginning it is the newest.
  std::string resolve(const std::string& beginning) const {
    std::set<std::string> matches;
    std::pair<double, std::string> newest;
    for_each([&](int, const wire::JobFactsT& job) {
      if (job.job.starts_with(beginning)) matches.insert(job.job);
      newest = std::max(newest, {job.submitted, job.job});
    });
    if (matches.empty()) connections_.require_all();
    require(!matches.empty(),
            beginning.empty() ? "these nodes have had no job" : concat("these nodes know no job '", beginning, "'"));
    require(beginning.empty() || matches.size() == 1, "'", beginning, "' begins several jobs' ids: ", join(matches));
    return beginning.empty() ? newest.second : *matches.begin();
  }

  std::string name(int node) const { return concat(nodes_[node].endpoint); }

  void print_json() const {
    AdminJson nodes = AdminJson::array();
    for (int node = 0; node < std::ssize(nodes_); ++node) {
      nodes.push_back({{"node", name(node)},
                       {"error", problems_.contains(node) ? AdminJson(problems_.at(node)) : AdminJson()},
                       {"jobs", AdminJson::array()}});
    }
    for_each([&](int node, const wire::JobFactsT& job) {
      AdminJson& entry = nodes[node]["jobs"].emplace_back(AdminJson{{"id", job.job},
                                                                    {"state", job.state},
                                                                    {"title", job.title},
                                                                    {"submitted", job.submitted},
                                                                    {"devices", job.devices},
                                                                    {"pids", job.pids},
                                                                    {"steps", job.steps},
                                                                    {"restarts", job.restarts}});
      if (!job.log.empty()) entry["log"] = job.log;
    });
    std::cout << AdminJson{{"version", 1}, {"nodes", nodes}}.dump(2, ' ', false, AdminJson::error_handler_t::replace)
              << '\n';
  }

  int conclude() const {
    for (const auto& entry : problems_) std::cerr << "meshwright: " << entry.second << '\n';
    return problems_.empty() ? 0 : 1;
  }

  const std::map<int, Message>& answers() const { return answers_; }

 private:
  EventLoop loop_;
  std::vector<NodeAccess> nodes_;
  NodeConnections connections_;
  std::map<int, std::string> problems_;
  std::map<int, Message> answers_;
};

void print_jobs(const std::string& node, const wire::JobListT& list) {
  constexpr int64_t kEndedJobsShown = 5;
  const int64_t live = std::ranges::count_if(list.jobs, [](const auto& job) { return is_live(*job); });
  std::cout << node << (live == 0 ? ": free\n" : ":\n");
  int64_t ended_left = std::ssize(list.jobs) - live;
  for (const auto& job : list.jobs) {
    if (!is_live(*job) && ended_left-- > kEndedJobsShown) continue;
    const auto submitted = static_cast<std::time_t>(job->submitted);
    std::tm parts{};
    std::cout << "  " << job->job << "  " << std::left << std::setw(9) << job->state << "  "
              << std::put_time(localtime_r(&submitted, &parts), "%F %T") << "  " << job->title;
    if (!job->devices.empty())
      std::cout << "  (" << join(job->devices, " ") << ", " << job->steps << " steps, " << job->restarts
                << " restarts)";
    std::cout << '\n';
  }
}

}  // namespace

int show_status(const AdminRequest& request) {
  const Listing listing(request);
  if (request.json) listing.print_json();
  for (const auto& [node, answer] : listing.answers()) {
    if (!request.json) print_jobs(listing.name(node), *answer.as<wire::JobListT>());
  }
  return listing.conclude();
}

int show_logs(const AdminRequest& request) {
  Listing listing(request);
  wire::ReadLogT question;
  question.job = listing.resolve(request.job);
  listing.ask(Message(question));
  if (request.json) listing.print_json();
  listing.for_each([&](int node, const wire::JobFactsT& job) {
    if (!request.json) std::cout << "job " << job.job << " on " << listing.name(node) << ":\n" << job.log;
  });
  return listing.conclude();
}

int cancel_job(const AdminRequest& request) {
  require(!request.job.empty(), "name the job to cancel. `meshwright status` lists them.");
  Listing listing(request);
  wire::CancelT order;
  order.job = listing.resolve(request.job);
  bool lives = false;
  listing.for_each([&](int, const wire::JobFactsT& job) { lives = lives || (job.job == order.job && is_live(job)); });
  require(lives, "job ", order.job, " has ended already");
  listing.ask(Message(order));
  if (request.json) {
    listing.print_json();
  } else {
    std::cout << "job " << order.job << " is cancelled\n";
  }
  return listing.conclude();
}

}  // namespace meshwright
