#pragma once

#include "comm/control/worker_link.h"
#include "daemon/worker/op_libraries.h"
#include "daemon/worker/store.h"

namespace meshwright {

// One rank: holds its pieces of the script's values, and does what its daemon passes on, in order.
class Worker {
 public:
  Worker(const WorkerLink& link, Pool& pool, int rank, const wire::ConfigureT& settings);

  // Puts an upload straight into its tensor.
  Blob allocate_payload(const Message& message, size_t size);
  void handle(const Message& message);

 private:
  void measure(const wire::MeasureT& order);
  void run(const wire::RunT& run);
  void gauge(const wire::GaugeT& order, const Plan& plan);

  const WorkerLink& link_;
  Pool& pool_;
  int rank_;
  int ranks_;
  bool tuned_kernels_;
  OpLibraries op_libraries_;
  std::unique_ptr<Transport> transport_;
  Queues queues_;
  std::map<int, Executor> executors_;
  Store store_;
  int64_t memory_limit_ = INT64_MAX;
  wire::DoneT totals_;
};

}  // namespace meshwright
