#include "planner/lowering/send_order.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "utility"

namespace meshwright {
namespace {

// A stage waits only for sends that already have their time, and its clock then passes that. Whatever it begins
// afterwards comes later in the order, so no send that it waits for is held back by one that it has yet to begin.
class SendOrderer {
 public:
  explicit SendOrderer(Plan& plan) : plan_(plan) {}

  void run() {
    std::vector<Walker> walkers;
    for (Stage& stage : plan_.stages) walkers.push_back({&stage, Cursor(stage, plan_.micro_batches)});
    for (bool moved = true; std::exchange(moved, false);) {
      for (Walker& walker : walkers) {
        for (; !walker.at.done() && step(walker); walker.at.advance()) moved = true;
      }
    }
    std::ranges::stable_sort(matched_, {}, &Meeting::seconds);
    for (const Meeting* meeting : matched_) {
      for (Stage* end : meeting->ends) end->send_order.push_back(meeting->lane);
    }
  }

 private:
  struct Walker {
    Stage* stage;
    Cursor at;
    double clock = 0;
  };
  struct Meeting {
    int lane = 0;
    double seconds = 0;
    std::vector<Stage*> ends;  // Those that have begun it.
  };

  Meeting& meeting_of(const Boxing& boxing, int micro_batch) {
    return meetings_[{boxing.lane, plan_.buffers[boxing.conversions[0].to].micro_batch ? micro_batch : 0}];
  }

  static bool await(Walker& walker, const Meeting& meeting) {
    if (std::ranges::count(meeting.ends, walker.stage) == 0) return true;
    if (meeting.ends.size() < 2) return false;
    walker.clock = std::max(walker.clock, meeting.seconds);
    return true;
  }

  // False if the stage must wait for another.
  bool step(Walker& walker) {
    const auto& action = walker.at.instruction().action;
    const int micro_batch = walker.at.micro_batch();
    if (const auto* compute = std::get_if<Compute>(&action)) {
      walker.clock += compute->seconds;
      return true;
    }
    const auto* wait = std::get_if<Wait>(&action);
    const auto& boxing =
        std::get<Boxing>(wait == nullptr ? action : walker.stage->instructions[wait->instruction].action);
    if (!boxing.joins_stages()) return true;
    if (wait != nullptr) return await(walker, meeting_of(boxing, micro_batch));
    const bool sends = walker.stage->mesh.contains(plan_.buffers[boxing.conversions[0].from].mesh.first);
    if (sends && boxing.window > 0 && micro_batch >= boxing.window &&
        !await(walker, meeting_of(boxing, micro_batch - boxing.window)))
      return false;
    Meeting& meeting = meeting_of(boxing, micro_batch);
    meeting.lane = boxing.lane;
    meeting.seconds = std::max(meeting.seconds, walker.clock);
    meeting.ends.push_back(walker.stage);
    if (meeting.ends.size() == 2) matched_.push_back(&meeting);
    return true;
  }

  Plan& plan_;
  std::map<std::pair<int, int>, Meeting> meetings_;  // By lane and micro-batch.
  std::vector<const Meeting*> matched_;
};

}  // namespace

void order_sends(Plan& plan) {
  for (Stage& stage : plan.stages) stage.send_order.clear();
  if (plan.stages.size() > 1) SendOrderer(plan).run();
}

}  // namespace meshwright
