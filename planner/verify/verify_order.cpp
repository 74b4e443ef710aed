#include "planner/verify/verify_order.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/error.h"

namespace meshwright {
namespace {

// The ranks of a stage meet their own collectives at the same places among its sends, so only those can block it.
class SingleQueue {
 public:
  // By lane: how many sends the sender and the receiver have launched.
  using Launches = std::map<int, std::array<int, 2>>;

  SingleQueue(const Plan& plan, const Stage& stage) : plan_(plan), stage_(stage), at_(stage, plan.micro_batches) {}

  bool done() const { return at_.done() && next_ == stage_.send_order.size(); }

  bool play(Launches& launches) {
    bool moved = false;
    for (;; moved = true) {
      if (Lane* lane = next_ < stage_.send_order.size() ? &lanes_[stage_.send_order[next_]] : nullptr;
          lane != nullptr && lane->begun > lane->ended) {
        std::array<int, 2>& counts = launches[stage_.send_order[next_]];
        moved = std::exchange(counts.at(lane->sends ? 0 : 1), lane->ended + 1) == lane->ended || moved;
        if (std::ranges::min(counts) <= lane->ended) return moved;
        ++lane->ended;
        ++next_;
      } else if (at_.done()) {
        return moved;
      } else {
        step();
        at_.advance();
      }
    }
  }

  void finish() const {
    for (const auto& [number, lane] : lanes_) expect_ended(number, lane.begun);
  }

 private:
  struct Lane {
    bool sends = false;
    int begun = 0;
    int ended = 0;
  };

  void expect_ended(int lane, int count) const {
    require(lanes_.at(lane).ended >= count, "invalid plan: ", stage_.mesh, " waits for a send in lane ", lane,
            " that its order holds back");
  }

  void step() {
    const auto* wait = std::get_if<Wait>(&at_.instruction().action);
    const Instruction& begin = wait == nullptr ? at_.instruction() : stage_.instructions[wait->instruction];
    const auto* boxing = std::get_if<Boxing>(&begin.action);
    if (boxing == nullptr || !boxing->joins_stages()) return;
    const Buffer& source = plan_.buffers[boxing->conversions[0].from];
    Lane& lane = lanes_[boxing->lane];
    lane.sends = stage_.mesh.contains(source.mesh.first);
    if (wait != nullptr)
      return expect_ended(
          boxing->lane,
          std::min(lane.begun, plan_.buffers[boxing->conversions[0].to].micro_batch ? at_.micro_batch() + 1 : 1));
    ++lane.begun;
    if (lane.sends && boxing->window > 0) expect_ended(boxing->lane, lane.begun - boxing->window);
  }

  const Plan& plan_;
  const Stage& stage_;
  Cursor at_;
  size_t next_ = 0;  // In the order of sends.
  std::map<int, Lane> lanes_;
};

}  // namespace

void verify_order(const Plan& plan) {
  std::vector<SingleQueue> queues;
  for (const Stage& stage : plan.stages) queues.emplace_back(plan, stage);
  for (SingleQueue::Launches launches; !std::ranges::all_of(queues, &SingleQueue::done);) {
    bool moved = false;
    for (SingleQueue& queue : queues) moved = queue.play(launches) || moved;
    require(moved, "invalid plan: its stages launch their sends in different orders");
  }
  for (const SingleQueue& queue : queues) queue.finish();
}

}  // namespace meshwright
