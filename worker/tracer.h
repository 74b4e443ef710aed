#pragma once

#include <chrono>
#include <deque>

#include "worker/backend.h"

namespace meshwright {

// Times each instruction and transfer of one run, for `--trace`.
class Tracer {
 public:
  Tracer(Backend& backend, const Stage& stage) : backend_(backend), stage_(stage) {}

  // As for an RunObserver.
  void begin(const Instruction* instruction, int position);
  std::function<void()> on_transfer_end();
  int64_t span_count() const { return std::ssize(steps_) + std::ssize(transfers_); }
  // Once the device has ended the run. The stage may be gone by then.
  wire::SpansT spans(int64_t run, double seconds, bool last) const;

 private:
  struct Step {
    int name = 0;
    wire::Doing doing = wire::Doing::Computing;
    Backend::Stamp start;
  };
  // A GPU's queues do not say when it ends, so there it lasts until the end of its Wait.
  struct Transfer {
    size_t step = 0;
    int lane = 0;
    std::optional<size_t> wait;
    Backend::Stamp end;
  };

  int number_of(const std::string& name);

  Backend& backend_;
  const Stage& stage_;
  std::map<std::string, int> names_;
  std::vector<Step> steps_;
  std::deque<Transfer> transfers_;
  std::map<int, std::deque<size_t>> unawaited_;  // Transfers, by the position of their Boxing.
  int position_ = 0;
};

}  // namespace meshwright
