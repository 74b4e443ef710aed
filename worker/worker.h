#pragma once

#include "comm/control/shared_inputs.h"
#include "comm/control/worker_link.h"
#include "worker/activity.h"
#include "worker/file_reader.h"
#include "worker/file_writer.h"
#include "worker/inbox.h"
#include "worker/loaded_plans.h"
#include "worker/op_libraries.h"
#include "worker/store.h"

namespace meshwright {

// Returns late, as a peer's death may be the cause, and that news should come first.
wire::FailureT failure_after_news(const std::exception& error);

// One rank: holds its pieces of the script's values, and does what its daemon passes on, in order.
class Worker {
 public:
  Worker(const WorkerLink& link, Inbox& inbox, Activity& activity, std::unique_ptr<Backend> backend, int rank,
         const wire::ConfigureT& setup);

  // Puts an upload straight into its tensor, or into the staging for that.
  Blob allocate_payload(const Message& message, size_t size);
  void handle(const Message& message);

 private:
  std::unique_ptr<Offloader> open_offloader(const wire::ConfigureT& setup);
  void take_upload(const wire::UploadT& upload, const Blob& payload);
  Plan checked(Plan plan);
  void fill(const wire::FillT& order);
  void measure(const wire::MeasureT& order);
  void run(const wire::RunT& run, Executor& executor, bool is_first);
  void measure_scratch(const wire::MeasureScratchT& order, const Plan& plan);

  const WorkerLink& link_;
  Inbox& inbox_;
  Activity& activity_;
  std::unique_ptr<Backend> backend_;
  Pool& pool_;
  int rank_;
  int ranks_;
  OpLibraries op_libraries_;
  std::unique_ptr<Offloader> offloader_;  // Unless memory.offload is never.
  LoadedPlans plans_;
  int64_t spans_left_;  // For the trace.
  Saver saver_;
  Store store_;
  FileReader reader_;
  FileWriter writer_;
  SharedInputs shared_inputs_;
  // The upload that is being received, and where its bytes go first.
  at::Tensor arriving_;
  at::Tensor staging_;
  int64_t memory_limit_ = INT64_MAX;
  wire::DoneT totals_;
};

}  // namespace meshwright
