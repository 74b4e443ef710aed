#pragma once

#include <atomic>

#include "base/task_thread.h"
#include "client/dispatch/dispatcher.h"
#include "client/files/checkpoint_writer.h"
#include "client/files/loader_links.h"
#include "client/recovery/history.h"
#include "comm/files/remote_files.h"

namespace meshwright {

// A script's use of a running job. Any thread may call it. When the job gets new workers, the session brings them to
// where the old ones were, and its callers only wait longer. Once the job has failed, every call throws an Error that
// says how. After an op has failed, one call throws a RunFailure instead of doing its work.
class Session : public std::enable_shared_from_this<Session> {
 public:
  static constexpr size_t kRunsAhead = Dispatcher::kRunsAhead;

  using Input = std::variant<Handle, Upload>;
  struct Ran : Dispatcher::Outcome {
    int planner = 0;  // It changes when all plans have been made anew.
  };

  Session(Ticket ticket, Arithmetic arithmetic);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { uplink_.close(); }

  // Otherwise runs only number their results, and nothing can be read.
  bool computes() const { return ticket_.settings.computes(); }
  int ranks() const { return ranks_; }

  // Returns at once, unless too many earlier runs are unfinished. The inputs that are not kept are gone afterwards.
  // `order` is from `prepare`.
  Ran run(const Order& order, const Uplink::Locate& locate);
  // Numbers a run, its uploads and its outputs.
  Order prepare(std::shared_ptr<const Program> program, std::vector<Input> inputs, std::vector<Scalar> scalars,
                const MathMode& math);
  bool may_fail(int64_t run) { return uplink_.may_fail(run); }
  // With `gives_shape`, the job fails if a recovery ever computes another value. It gives nothing if runs that
  // should have been brief are not: call `await_issue` again, which can be interrupted.
  std::optional<Terms> read(Handle handle, bool gives_shape);
  // It never waits. The workers hear of it before they next need memory.
  void release(Handle handle);
  // Right after a RunFailure: cancels the release of a value that a void run had used, be that made or still to come.
  void retain(Handle handle);
  void synchronize();
  // On all ranks.
  int64_t held_bytes();

  // The workers take the value from the user's files, and hold it until a plan wants it. Nothing if they have no room.
  std::optional<Handle> load(DType dtype, const StoredPtr& stored);
  // JPEG files, divided among the workers. Nothing if they have no room.
  std::optional<std::vector<Handle>> decode(const std::vector<std::pair<Shape, Blob>>& images);
  // Each file's SHA-256, or nothing for one that its worker does not see.
  std::vector<std::string> digest(const std::vector<std::shared_ptr<const UserFile>>& files);
  // It does not wait for the workers.
  std::shared_ptr<CheckpointWriter> save(CheckpointWriter::Request request, const std::vector<Handle>& handles);
  // These two never wait for another call.
  LoaderLinks& loaders();
  void fetch_batch(const Stored& stored, std::span<std::byte> into);

  // Whether the launcher had corrected the cluster's figures, which the planner now knows.
  bool pass_on_correction();
  std::shared_ptr<const KnownPlan> plan_step(const StepTrace& trace);
  std::optional<wire::DescriptionT> describe(int plan, bool with_page);
  // Frees their plans in every process. Runs that have been sent still finish.
  void forget(const std::vector<int64_t>& segments);
  // Whether the job computes at all, and every worker has a kernel for the op.
  bool workers_have(const std::string& op);
  // Tells the launcher of an op that no worker could run.
  void note_host_op(const std::string& name);

  // Waits for the launcher's first word, which is a refusal if another process has the job.
  bool has_joined();
  bool has_failed() { return uplink_.has_failed(); }
  // Asks the launcher never to stop the script.
  void spare_script();

  // Whether at most so many runs are unfinished by the end of `patience`.
  bool await_runs(size_t unfinished, std::chrono::milliseconds patience) {
    return uplink_.has_at_most(unfinished, patience);
  }
  // The same for what a read waits for: every run has finished, or has at least been queued on every GPU. Runs whose
  // plans were brief the last time need not have, so that the read follows them without a round trip.
  bool await_issue(std::chrono::milliseconds patience) { return uplink_.is_ready_for_read(patience); }

 private:
  void report_unsplit_ops(const KnownPlan& plan, const Uplink::Locate& locate);
  // Runs `work` on workers that are up to date, again from its start each time that it is interrupted.
  template <class Work>
  auto use(Work work);
  // Does what cannot wait for the script's next call.
  void attend();
  // Returns whether the plans and placements are still the same.
  bool catch_up();
  void join_attempt();
  void retract(const wire::FailureT& failure);
  void restore(bool exactly);
  std::shared_ptr<CheckpointWriter> find_writer(int64_t save);
  void replay(bool exactly);

  const Ticket ticket_;
  Arithmetic arithmetic_;
  std::atomic<int> ranks_;

  std::mutex release_mutex_;
  std::vector<Handle> released_;
  std::multiset<Handle> retained_;

  std::mutex writers_mutex_;  // It also guards the start of the loaders.
  std::map<int64_t, std::weak_ptr<CheckpointWriter>> writers_;

  std::mutex mutex_;  // Guards what follows, and is held while waiting.
  Uplink uplink_;
  History history_{uplink_, ticket_};
  Dispatcher dispatcher_;
  Handle next_handle_ = 0;
  std::map<std::string, bool> workers_have_;
  std::set<std::string> reported_ops_;
  int64_t next_save_ = 0;
  int planners_ = 0;
  int lead_ = -1;              // The id of the node that has the planner.
  std::vector<int> ids_;       // Of the nodes that last caught up.
  int first_generation_ = -1;  // The one in which the journal began.
  bool catching_up_ = false;
  std::optional<RunFailure> failed_run_;  // Until it has been thrown.

  std::mutex batches_mutex_;
  std::optional<LoaderLinks> loaders_;
  std::optional<RemoteFiles> batches_;

  TaskThread recovery_;  // For when the script is busy with other things.
};

}  // namespace meshwright
