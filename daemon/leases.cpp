#include "daemon/leases.h"

#include <algorithm>
#include <set>

namespace meshwright {

std::vector<std::string> Lease::names() const {
  std::vector<std::string> all(cpu ? 1 : 0, "cpu");
  for (const int gpu : gpus) all.push_back("cuda:" + std::to_string(gpu));
  return all;
}

void Leases::ask(const std::string& job, int gpus) { requests_.push_back({job, gpus}); }

void Leases::leave(const std::string& job) {
  requests_.remove_if([&](const Request& request) { return request.job == job; });
}

std::optional<std::pair<std::string, Lease>> Leases::grant() {
  bool cpu_taken = false;
  std::set<int> taken;
  for (Request& request : requests_) {
    if (request.lease) {
      cpu_taken = cpu_taken || request.lease->cpu;
      taken.insert(request.lease->gpus.begin(), request.lease->gpus.end());
      continue;
    }
    const int wanted = request.gpus < 0 ? gpus_ : std::min(request.gpus, gpus_);
    Lease lease{request.gpus < 0 || wanted == 0};
    for (int gpu = 0; gpu < gpus_ && std::ssize(lease.gpus) < wanted; ++gpu) {
      if (!taken.contains(gpu)) lease.gpus.push_back(gpu);
    }
    if ((lease.cpu && cpu_taken) || std::ssize(lease.gpus) < wanted) break;
    request.lease = lease;
    return std::pair(request.job, lease);
  }
  return std::nullopt;
}

std::vector<std::string> Leases::ahead_of(const std::string& job) const {
  std::vector<std::string> jobs;
  for (auto request = requests_.begin(); request != requests_.end() && request->job != job; ++request)
    jobs.push_back(request->job);
  return jobs;
}

}  // namespace meshwright
