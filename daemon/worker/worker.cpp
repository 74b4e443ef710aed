#include "daemon/worker/worker.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <sys/resource.h>

#include <fstream>
#include <thread>

#include "comm/control/message_parts.h"
#include "daemon/worker/calibration.h"
#include "daemon/worker/gauge.h"

namespace meshwright {
namespace {

Blob blob_of(at::Tensor tensor) {
  const auto owner = std::make_shared<const at::Tensor>(std::move(tensor));
  return {owner, {static_cast<std::byte*>(owner->data_ptr()), owner->nbytes()}};
}

int64_t peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return int64_t{usage.ru_maxrss} * 1024;
}

}  // namespace

Worker::Worker(const WorkerLink& link, std::unique_ptr<Backend> backend, int rank, const wire::ConfigureT& settings)
    : link_(link),
      backend_(std::move(backend)),
      pool_(backend_->pool()),
      rank_(rank),
      ranks_(settings.ranks),
      op_libraries_(settings.op_libraries),
      store_(*backend_),
      shared_inputs_([this](std::span<std::byte> memory) { backend_->pin(memory); }) {
  at::set_num_threads(settings.threads);
  link.send(Message(wire::WorkerReadyT(), rank));
}

Blob Worker::allocate_payload(const Message& message, size_t size) {
  const auto* upload = message.as<wire::UploadT>();
  if (upload == nullptr) return Blob::allocate(size);
  arriving_ = store_.allocate({static_cast<DType>(upload->dtype), upload->shape});
  Blob blob = upload->shared ? Blob() : blob_of(backend_->staging_for(arriving_));
  require(blob.bytes.size() == size, "an upload's size does not match its shape");
  return blob;
}

void Worker::handle(const Message& message) {
  if (const auto* upload = message.as<wire::UploadT>()) {
    take_upload(*upload, message.payload);
  } else if (const auto* load = message.as<wire::LoadT>()) {
    executors_.try_emplace(load->plan, decode_plan(message.payload.bytes), rank_, backend_->target(),
                           backend_->queues());
    store_.set_limit(memory_limit_ = load->memory_limit);
  } else if (const auto* unload = message.as<wire::UnloadT>()) {
    for (const int plan : unload->plans) executors_.erase(plan);
  } else if (const auto* lookup = message.as<wire::LookupT>()) {
    wire::FoundT answer;
    answer.found = op_libraries_.provide(lookup->op, backend_->target());
    link_.send(Message(answer, rank_));
  } else if (const auto* gauging = message.as<wire::GaugeT>()) {
    gauge(*gauging, decode_plan(message.payload.bytes));
  } else if (const auto* measuring = message.as<wire::MeasureT>()) {
    measure(*measuring);
  } else if (const auto* order = message.as<wire::RunT>()) {
    run(*order);
  } else if (const auto* wanted = message.as<wire::FetchT>()) {
    link_.send(Message(wire::PieceT(), rank_, blob_of(store_.download(wanted->handle))));
  } else if (const auto* release = message.as<wire::ReleaseT>()) {
    for (const int64_t handle : release->handles) store_.release(handle);
  } else {
    fail("a worker takes no ", message.name());
  }
}

void Worker::take_upload(const wire::UploadT& upload, const Blob& payload) {
  const at::Tensor source = upload.shared ? at::from_blob(shared_inputs_.find(*upload.shared, arriving_.nbytes()),
                                                          arriving_.sizes(), arriving_.scalar_type())
                                          : *std::static_pointer_cast<const at::Tensor>(payload.owner);
  if (!source.is_same(arriving_)) arriving_.copy_(source, /*non_blocking=*/true);
  store_.put(upload.handle, std::move(arriving_));
}

void Worker::gauge(const wire::GaugeT& order, const Plan& plan) {
  store_.shrink();
  pool_.set_limit(order.memory_limit);
  wire::GaugedT answer;
  answer.scratch_bytes = gauge_scratch(plan, backend_->target(), pool_);
  pool_.set_limit(memory_limit_);
  link_.send(Message(std::move(answer), rank_));
}

void Worker::measure(const wire::MeasureT& order) {
  const Mesh cluster{{order.nodes, ranks_ / order.nodes}};
  const Measurement measured = calibrate(cluster, rank_, order.links_only, *backend_);
  // The probes' memory is no part of the job's.
  pool_.set_peak(0);
  backend_->trim();
  std::ofstream("/proc/self/clear_refs") << "5";
  wire::MeasuredT answer;
  answer.hardware = std::make_unique<wire::HardwareT>(to_wire(measured.hardware));
  answer.core_share = measured.core_share;
  link_.send(Message(std::move(answer), rank_));
}

void Worker::run(const wire::RunT& run) {
  Executor& executor = executors_.at(run.plan);
  const Plan& plan = executor.plan();
  backend_->begin_run(run.math ? from_wire(*run.math) : MathMode());
  // Loading a kernel can wait for all of a GPU's streams. A stage's early receive would then wait for the next stage,
  // and that for a send which this rank has yet to make.
  if (!executor.has_run() && backend_->target().gpu != nullptr && executor.joins_stages()) {
    store_.shrink();
    load_kernels(plan, executor.stage(), rank_, backend_->target(), pool_);
  }
  store_.run(executor, run.inputs, run.outputs, from_wire(run.scalars));

  // The last figure should outlive the model.
  if (std::ranges::any_of(plan.inputs, &Binding::weight) || std::ranges::any_of(plan.outputs, &Binding::weight)) {
    totals_.weight_bytes = store_.weight_bytes();
  }
  totals_.run = run.run;
  totals_.plan = run.plan;
  totals_.flops += executor.flops();
  totals_.sent_bytes += executor.sent_bytes();
  totals_.peak_bytes = static_cast<int64_t>(pool_.usage().peak);
  totals_.reserved_bytes = static_cast<int64_t>(pool_.usage().reserved);
  totals_.peak_rss_bytes = peak_resident_bytes();
  if (backend_->target().gpu != nullptr) {
    wire::IssuedT issued;
    issued.run = run.run;
    link_.send(Message(issued, rank_));
  }
  auto done = [this, totals = totals_](double seconds) mutable {
    totals.seconds = seconds;
    link_.send(Message(totals, rank_));
  };
  auto failed = [this](const std::string& reason) {
    std::this_thread::sleep_for(kNewsOfPeers);
    link_.send(Message(failure_of(reason), rank_));
  };
  backend_->end_run({done, failed});
}

}  // namespace meshwright
