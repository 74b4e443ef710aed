#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "client/dispatch/roster.h"
#include "comm/control/dialing.h"

namespace meshwright {

// A script's connections: one to its launcher, and one to each node of the attempt that it has joined. Its own thread
// does the sending and receiving. One other thread at a time may use it, except where noted.
//
// The launcher alone decides whether a failure ends the job. So each wait ends in one of three ways: with its result,
// with an Error once the job has failed, or with Interrupted once there are new workers, which know nothing.
class Uplink {
 public:
  struct Interrupted {};
  // The workers are too busy to answer a read at once. Wait until it is ready, and read again.
  struct Overdue {};
  // Gives the script's line for the `origin` of one of a run's ops.
  using Locate = std::function<std::string(int origin)>;
  struct Answer {
    Message reply;
    std::vector<Message> loads;
  };

  // They are called on the uplink's thread.
  struct Listeners {
    std::function<void()> on_roster;
    std::function<void()> on_second;
    std::function<void(const std::string& notice)> on_hunger;  // The workers keep waiting for the script.
    std::function<void(int attempt, const Message&)> on_shards_written;
  };

  Uplink() = default;
  Uplink(const Uplink&) = delete;
  Uplink& operator=(const Uplink&) = delete;
  ~Uplink() { close(); }

  void open(const std::string& link, Listeners listeners);
  void close();

  // Leaves the old workers, and takes the newest roster.
  const Roster& take_roster();
  // Connects to its nodes. `first_plan` is as in an Attach.
  void attach(int first_plan);
  // The workers have caught up with the script.
  void settle();
  bool is_settled();
  const Roster& roster() const { return roster_; }

  // Any thread may call it. The launcher's latest, which may not have been taken yet.
  wire::RosterT newest_roster();
  // The cluster's figures, if the launcher has corrected them since the last call.
  std::optional<Message> take_correction();

  // Any thread may call these.
  void send(size_t node, Message message);
  void send_to_nodes(Message message);
  void tell_launcher(Message message);

  void send_to_rank(Message message);
  void report_traffic();
  void report(wire::Milestone milestone);
  // Ends the job.
  void fail_job(const std::string& text);

  Answer ask(const Message& request);
  // Those to the questions that have been sent, in any order. It also waits until every run has been issued, so that a
  // read never succeeds after an error that it should have shown.
  std::vector<Message> await_answers(size_t count);
  // The same for a read, which may throw Overdue.
  std::vector<Message> await_pieces(int64_t handle, size_t count);
  // Nothing else may be asked until the answers to such a read have come.
  void await_overdue_pieces();
  // Those answers, if they are about this handle, and no order has been sent since that could have changed its value.
  std::optional<std::vector<Message>> take_overdue_pieces(int64_t handle);
  // The pieces of so many bytes, by rank.
  std::map<int, Blob> fetch(int64_t handle, std::map<int, int64_t> sizes);
  // Whether every worker has the op. They have then done all that they were sent before.
  bool look_up(const std::string& op);
  // Counts bytes that have just been sent. A daemon keeps them until its worker is free, and a model's pieces may be
  // copies, which are cut faster than they travel. So now and then this waits until the workers have them all. A lost
  // worker ends the wait, and is left to the next.
  void pace(size_t node, int64_t bytes, bool of_model);
  // `lent` is held until the run is done. `advances` is for a run of the script's own.
  void note_run(int64_t run, int plan, bool advances, std::vector<Blob> lent);
  void note_lines(int64_t run, Locate locate);
  // From note_lines until it has finished, or has been declared void with all later runs.
  bool may_fail(int64_t run);
  void void_runs_from(int64_t run);
  // The earliest op that the launcher has reported since the last call. Its text has its line.
  std::optional<wire::FailureT> take_failed_op();
  bool has_failed();
  void await_runs(size_t unfinished);
  // A snapshot begins. It counts only once the runs before it have finished, as they may yet fail.
  void note_save();
  // By rank, once so many have answered. Without `waits`, nothing until then.
  std::optional<std::map<int, wire::SavedT>> take_saved(size_t count, bool waits);

  // Any thread may call these, and they are never interrupted. They say whether it holds by the end of `patience`.
  bool has_at_most(size_t unfinished_runs, std::chrono::milliseconds patience);
  bool is_ready_for_read(std::chrono::milliseconds patience);

 private:
  struct Running {
    size_t nodes_left = 0;
    bool advances = false;
    std::set<int> issued;  // The nodes, by their first ranks.
    std::vector<Blob> lent;
    int plan = 0;
    std::chrono::steady_clock::time_point sent_at;
    bool precedes_save = false;
  };
  struct OverdueRead {
    int64_t handle = -1;
    int64_t orders_sent = 0;
    size_t missing = 0;
    std::vector<Message> pieces;
  };
  // What one attempt's nodes have said.
  struct Inbox {
    size_t connections = 0;
    std::map<int64_t, Running> running;
    std::vector<Message> loads;
    std::optional<Message> reply;
    std::vector<Message> answers;
    OverdueRead overdue;
    std::map<int, wire::SavedT> saved;
  };

  void from_launcher(const Message& message);
  Dial dial_for(const Roster& roster, size_t node, const wire::RosterT& terms, const wire::AttachT& request);
  void from_node(int attempt, Message message);
  void take_failure(wire::FailureT failure);
  void finish_run(int64_t run, int rank);
  void record_failure(const std::string& text);
  void wait(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done);
  bool wait_at_most(std::chrono::milliseconds patience, const std::function<bool()>& done);
  bool all_issued() const;

  Roster roster_;
  wire::RosterT terms_;
  Listeners listeners_;
  int64_t unconfirmed_model_bytes_ = 0;
  std::map<size_t, int64_t> unconfirmed_bytes_;  // By node, for the next run.

  std::atomic<int64_t> orders_sent_ = 0;  // But for releases.

  EventLoop loop_;
  OwnedChannel launcher_;
  std::vector<OwnedChannel> channels_;
  int dialled_attempt_ = -1;
  Subscription ticks_;
  int64_t reported_bytes_ = 0;

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable changed_;
  std::optional<wire::RosterT> offered_;  // It has not been taken yet.
  std::optional<wire::RosterT> newest_;
  std::optional<Message> correction_;
  int attempt_ = -1;
  size_t nodes_ = 0;
  bool settled_ = false;
  Inbox inbox_;
  std::map<int64_t, Locate> lines_;  // Of the runs that no attempt has finished.
  std::set<int> brief_plans_;
  int64_t newest_finished_ = -1;
  bool has_advanced_ = false;  // In this attempt.
  std::optional<std::string> failure_;
  std::optional<wire::FailureT> failed_op_;

  std::thread thread_;
};

}  // namespace meshwright
