#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

namespace meshwright {

// The devices of a node that one job holds. All of the CPU is one device.
struct Lease {
  bool cpu = false;
  std::vector<int> gpus;

  std::vector<std::string> names() const;
};

// Gives each device to one job at a time. Jobs are served strictly in order, so a large one is never starved.
class Leases {
 public:
  explicit Leases(int gpus) : gpus_(gpus) {}

  // `gpus` is as in a Reserve. A job that asks for more than there are gets them all, and finds out by itself.
  void ask(const std::string& job, int gpus);
  // Whether it held devices or only waited.
  void leave(const std::string& job);
  // The next job whose turn has come.
  std::optional<std::pair<std::string, Lease>> grant();
  std::vector<std::string> ahead_of(const std::string& job) const;

 private:
  struct Request {
    std::string job;
    int gpus = 0;
    std::optional<Lease> lease;
  };

  int gpus_;
  std::list<Request> requests_;
};

}  // namespace meshwright
