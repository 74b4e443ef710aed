#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "comm/control/channel.h"
#include "ir/math_mode.h"
#include "ir/step_trace.h"
#include "launch/holdings.h"
#include "launch/ticket.h"

namespace meshwright {

struct PlanInfo {
  int id = 0;
  bool has_work = false;  // Matmuls or their like.
  std::vector<Placement> inputs;
  std::vector<Placement> outputs;
  std::vector<int64_t> spare_bytes;  // By rank: what the script may hold there besides the inputs.

  bool leaves_room_for(const std::vector<int64_t>& held_bytes) const;
};

// What the script no longer keeps plans for.
struct Evicted {
  std::vector<int64_t> segments;
  std::vector<int> moves;  // Their plans.
};

struct PlanDescription {
  std::string summary;
  std::string details;
};

// A script's connection to a running job. One thread at a time may use it, except where noted. Its own thread does
// the sending and receiving. Once the job has failed, every call throws an Error that says how.
class Session {
 public:
  // Gives the script's line for the `origin` of one of a run's ops.
  using Locate = std::function<std::string(int origin)>;

  // One run computing and one waiting keeps the workers busy, and bounds the inputs that are on their way.
  static constexpr size_t kRunsAhead = 2;

  explicit Session(Ticket ticket);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  const Ticket& ticket() const { return ticket_; }
  // Otherwise uploads and runs only number their results, and nothing can be read.
  bool computes() const { return ticket_.purpose == Ticket::Purpose::kRun; }

  // `graph` is needed only the first time for each segment. An input that is not resident is an upload.
  PlanInfo plan(int64_t segment, const Graph* graph, const std::vector<Placement>& inputs,
                const std::vector<int64_t>& held_bytes);
  PlanInfo plan_moves(const std::vector<Move>& moves);
  // The first segment's new plan, if planning them together has given them new ones.
  std::optional<PlanInfo> plan_step(const StepTrace& trace);
  PlanDescription describe(int plan);
  // Frees the plans in every process. Runs that have been sent still finish.
  void forget(const Evicted& evicted);
  // Whether the job computes at all, and every worker has a kernel for the op.
  bool workers_have(const std::string& op);
  // `data` is the whole value, dense. Each rank is sent only its piece.
  Handle upload(const TensorType& type, const Placement& placement, const Blob& data);
  // For the runs from now on.
  void set_math(const MathMode& math) { math_ = math; }
  // Returns the outputs at once, unless too many earlier runs are unfinished.
  // The inputs in `consumed` are gone afterwards.
  std::vector<Handle> run(const PlanInfo& plan, std::vector<Handle> inputs, const std::vector<Handle>& consumed,
                          const std::vector<TensorType>& outputs, const std::vector<Scalar>& scalars, Locate locate);
  // By rank: the memory that the script's values take there, but for these.
  std::vector<int64_t> held_bytes(std::span<const Handle> except = {});
  // The whole value, dense, or for a partial one each of its terms.
  std::vector<Blob> read(Handle handle, const TensorType& type, const Placement& placement);
  // May be called from any thread. The workers hear of it before they next need memory.
  void release(Handle handle);
  void synchronize();
  // Whether at most so many runs are unfinished by the end of `patience`. May be called from any thread.
  bool await_runs(size_t unfinished, std::chrono::milliseconds patience);
  // The same for what a read waits for: every run has finished, or has at least been queued on every GPU.
  bool await_issue(std::chrono::milliseconds patience);
  // Tells the launcher of an op that no worker could run.
  void note_host_op(const std::string& name);

 private:
  void send(size_t node, Message message);
  Message ask(Message request);
  void send_to_rank(Message message);
  void send_releases();
  void receive(size_t node, Message message);
  void record_failure(const std::string& text);
  void wait(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done);
  bool wait_at_most(std::chrono::milliseconds patience, const std::function<bool()>& done);
  bool all_issued() const;

  const Ticket ticket_;
  EventLoop loop_;
  std::vector<OwnedChannel> channels_;
  Handle next_handle_ = 0;
  int64_t next_run_ = 0;
  MathMode math_;
  std::vector<Blob> lent_;  // Shared memory that has been uploaded since the last run.
  std::map<std::string, bool> workers_have_;

  std::mutex release_mutex_;  // Guards these two.
  std::vector<Handle> released_;
  Holdings holdings_;

  struct Running {
    int ranks_left = 0;
    Locate locate;
    std::set<int> issued;  // Ranks.
    std::vector<Blob> lent;
  };
  std::mutex mutex_;  // Guards what follows.
  std::condition_variable changed_;
  std::map<int64_t, Running> running_;
  std::optional<Message> answer_;
  std::map<int, Blob> pieces_;
  std::vector<bool> found_;
  std::optional<std::string> failure_;

  std::thread thread_;
};

}  // namespace meshwright
