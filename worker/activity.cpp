#include "worker/activity.h"

#include <pthread.h>

#include "base/event_loop.h"
#include "worker/routing/peer_wait.h"

namespace meshwright {
namespace {

// For work whose use of the processor may as well be a wait for a stuck peer.
constexpr int64_t kMostTicksInDoubt = std::chrono::seconds(30) / kTick;

// The heartbeat and the polling of transfers take less of the processor than this, and an op's threads more.
constexpr int64_t kLeastWorkInTick = std::chrono::nanoseconds(kTick).count() / 4;

int64_t nanoseconds_on(clockid_t clock) {
  timespec used{};
  clock_gettime(clock, &used);
  return used.tv_sec * 1'000'000'000 + used.tv_nsec;
}

clockid_t own_thread_clock() {
  clockid_t clock{};
  pthread_getcpuclockid(pthread_self(), &clock);
  return clock;
}

}  // namespace

std::string name_in(const Stage& stage, const Instruction& instruction) {
  if (const auto* compute = std::get_if<Compute>(&instruction.action)) return compute->op.name.text();
  const auto* wait = std::get_if<Wait>(&instruction.action);
  return name_of(std::get<Boxing>((wait == nullptr ? instruction : stage.instructions[wait->instruction]).action).kind);
}

bool waits_for_peers(const Instruction* instruction, bool runs_transfers) {
  if (instruction == nullptr || std::holds_alternative<Wait>(instruction->action)) return true;
  const auto* boxing = std::get_if<Boxing>(&instruction->action);
  return runs_transfers && boxing != nullptr && communicates(boxing->kind);
}

Activity::Activity(const WorkerLink& link)
    : worker_clock_(own_thread_clock()), heart_([this, &link](const std::stop_token& stop) {
        try {
          for (; !stop.stop_requested(); std::this_thread::sleep_for(kTick)) link.send(Message(state()));
        } catch (const Error&) {  // The daemon has gone.
          std::_Exit(0);
        }
      }) {}

void Activity::take(wire::Body kind) {
  const std::lock_guard lock(mutex_);
  message_ = kind;
  messages_ += kind == wire::Body::NONE ? 0 : 1;
  ++progress_;
}

void Activity::count_message() {
  const std::lock_guard lock(mutex_);
  ++messages_;
}

void Activity::advance() {
  const std::lock_guard lock(mutex_);
  ticks_in_op_ = 0;
  ++progress_;
}

void Activity::set_saving(bool saving) {
  const std::lock_guard lock(mutex_);
  saves_ += saving ? 1 : -1;
}

void Activity::begin_run(bool is_asynchronous) {
  const std::lock_guard lock(mutex_);
  is_asynchronous_ = is_asynchronous;
  ++unfinished_runs_;
}

void Activity::reach(const Stage& stage, const Instruction* instruction, int micro_batch) {
  const std::lock_guard lock(mutex_);
  stage_ = &stage;
  instruction_ = instruction;
  micro_batch_ = micro_batch;
  ticks_in_op_ = 0;
  ++progress_;
}

void Activity::leave_run() {
  const std::lock_guard lock(mutex_);
  stage_ = nullptr;
}

void Activity::end_run() {
  const std::lock_guard lock(mutex_);
  --unfinished_runs_;
  ++progress_;
}

std::string Activity::place_in_run() const {
  if (instruction_ == nullptr) return "its last transfers";
  return concat(name_in(*stage_, *instruction_), ", instruction ", instruction_ - stage_->instructions.data(), " of ",
                stage_->instructions.size(), micro_batch_ > 0 ? concat(" in micro-batch ", micro_batch_) : "");
}

wire::RankStateT Activity::state() {
  const std::lock_guard lock(mutex_);
  const int64_t before = std::exchange(used_nanoseconds_, nanoseconds_on(worker_clock_));
  const int64_t all_before = std::exchange(all_used_nanoseconds_, nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID));
  const int64_t changes = PeerWait::changes();
  // A GPU's driver spins while an op waits for the device, or for room in its queue. Compiling looks the same, but
  // ends.
  const bool waits_for_device = is_asynchronous_ && ++ticks_in_op_ > kMostTicksInDoubt;
  const bool waits = stage_ != nullptr && (waits_for_peers(instruction_, true) || changes % 2 == 1 || waits_for_device);
  // An op may take any time, and gets further for as long as it takes the processor.
  const bool computes = stage_ != nullptr && !waits &&
                        (before != used_nanoseconds_ || all_used_nanoseconds_ - all_before > kLeastWorkInTick);
  progress_ += computes ? 1 : 0;
  wire::RankStateT state;
  state.progress = progress_ + changes;
  state.messages = messages_;
  state.doing = wire::Doing::Computing;
  if (stage_ != nullptr) {
    // A wait polls, so one that takes no processor time is stuck itself.
    const bool is_stuck = before == used_nanoseconds_ && !computes;
    if (waits && !is_stuck) state.doing = wire::Doing::Waiting;
    state.text = (is_stuck ? "is stuck in " : (waits ? "waits in " : "computes ")) + place_in_run();
  } else if (unfinished_runs_ > 0 || message_ == wire::Body::Measure || message_ == wire::Body::Configure) {
    state.doing = wire::Doing::Waiting;
    // Measuring has no instructions either, but a rank that waits in it for a stuck peer takes the processor too.
    if (message_ == wire::Body::Measure) state.progress += std::min(++measuring_ticks_, kMostTicksInDoubt);
    state.text = unfinished_runs_ > 0 ? "waits for its device or its peers" : "is meeting the other ranks";
  } else if (message_ != wire::Body::NONE) {
    // Such work has no instructions to count, so it progresses for as long as it takes the processor.
    state.progress += used_nanoseconds_;
    state.text = concat("handles a message: ", wire::EnumNameBody(message_));
  } else if (saves_ > 0) {
    state.text = "writes a snapshot or a checkpoint";
  } else {
    state.doing = wire::Doing::Idle;
    state.text = "has done all that it was given";
  }
  return state;
}

}  // namespace meshwright
