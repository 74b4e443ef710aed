#include "worker/worker.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <sys/resource.h>

#include <fstream>
#include <thread>

#include "comm/collectives/link_error.h"
#include "comm/control/message_parts.h"
#include "configs/settings.h"
#include "ops/allowed_ops.h"
#include "worker/calibration.h"
#include "worker/look_ahead.h"
#include "worker/scratch_measurement.h"
#include "worker/tracer.h"
#include "worker/waiting_time.h"

namespace meshwright {
namespace {

constexpr std::chrono::seconds kNewsOfPeers{1};
// Perfetto opens some millions in all.
constexpr int64_t kMostSpans = 2'000'000;
// Of a GPU's share of the host's free memory. The rest is for the script, its loaders and the page cache.
constexpr double kPinnedShare = 0.75;

class WorkerObserver final : public RunObserver {
 public:
  WorkerObserver(Activity& activity, Backend& backend, const Stage& stage, Saver& saver, Tracer* tracer,
                 LookAhead& ahead)
      : activity_(activity), backend_(backend), saver_(saver), tracer_(tracer), stage_(stage), ahead_(ahead) {}

  WaitingTime take_waiting_time() { return std::move(waiting_); }

  void begin(const Instruction* instruction, int position, int micro_batch) override {
    activity_.reach(stage_, instruction, micro_batch);
    if (instruction != nullptr) ahead_.reach(*instruction, micro_batch);
    waiting_.reach(instruction, backend_);
    if (tracer_ != nullptr) tracer_->begin(instruction, position);
  }
  std::function<void()> on_transfer_end() override { return tracer_ == nullptr ? nullptr : tracer_->on_transfer_end(); }
  void claim(const void* input) override { saver_.await(input); }

 private:
  Activity& activity_;
  Backend& backend_;
  Saver& saver_;
  Tracer* tracer_;
  const Stage& stage_;
  LookAhead& ahead_;
  WaitingTime waiting_;
};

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

wire::FailureT failure_after_news(const std::exception& error) {
  std::this_thread::sleep_for(kNewsOfPeers);
  return failure_of(text_of(error),
                    dynamic_cast<const LinkError*>(&error) != nullptr ? wire::Fault::Link : wire::Fault::Fatal);
}

Worker::Worker(const WorkerLink& link, Inbox& inbox, Activity& activity, std::unique_ptr<Backend> backend, int rank,
               const wire::ConfigureT& setup)
    : link_(link),
      inbox_(inbox),
      activity_(activity),
      backend_(std::move(backend)),
      pool_(backend_->pool()),
      rank_(rank),
      ranks_(setup.ranks),
      op_libraries_(setup.op_libraries),
      offloader_(open_offloader(setup)),
      plans_([this](std::span<const std::byte> encoded, Sizing sizing) {
        return std::make_unique<Executor>(checked(decode_plan(encoded)), rank_, backend_->target(), backend_->queues(),
                                          std::move(sizing), offloader_.get());
      }),
      spans_left_(Settings::parse(setup.settings).traces ? kMostSpans / setup.ranks : 0),
      saver_(*backend_, offloader_ ? &offloader_->tiers() : nullptr, [&activity] { activity.advance(); }),
      store_(*backend_, saver_, offloader_.get(),
             std::min(Settings::parse(setup.settings).pins.memory_limit.value_or(INT64_MAX),
                      backend_->free_bytes().value_or(setup.host_bytes))),
      reader_(setup, rank, store_, activity),
      writer_(setup, rank, link, saver_, store_, activity),
      shared_inputs_([this](std::span<std::byte> memory) { backend_->pin(memory); }) {
  at::set_num_threads(setup.threads);
  wire::WorkerReadyT ready;
  ready.free_bytes = backend_->free_bytes().value_or(-1);
  link.send(Message(ready, rank));
}

std::unique_ptr<Offloader> Worker::open_offloader(const wire::ConfigureT& setup) {
  const Settings settings = Settings::parse(setup.settings);
  if (!settings.pins.may_offload()) return nullptr;
  const auto usual = static_cast<int64_t>(kPinnedShare * static_cast<double>(setup.host_bytes));
  return std::make_unique<Offloader>(
      setup.folder, std::min(settings.host_bytes.value_or(usual), setup.host_bytes),
      Offloader::Device{
          backend_->target(), backend_->queues(), [this](std::span<std::byte> memory) { backend_->pin(memory); },
          [this] { return backend_->open_link(); },
          [this](const TensorType& type) { return store_.allocate_cache(type); }, [this] { activity_.advance(); }});
}

Blob Worker::allocate_payload(const Message& message, size_t size) {
  const auto* upload = message.as<wire::UploadT>();
  if (upload == nullptr) return Blob::allocate(size);
  if (upload->offset == 0) {
    arriving_ = store_.allocate({static_cast<DType>(upload->dtype), upload->shape});
    if (!upload->shared) staging_ = store_.staging_for(arriving_);
  }
  const Blob whole = staging_.defined() ? blob_of(staging_) : Blob();
  require(upload->offset >= 0 && upload->offset + size <= whole.bytes.size(),
          "an upload's size does not match its shape");
  return whole.part(upload->offset, size);
}

void Worker::handle(const Message& message) {
  if (const auto* upload = message.as<wire::UploadT>()) {
    take_upload(*upload, message.payload);
  } else if (const auto* load = message.as<wire::LoadT>()) {
    plans_.load(load->plan, message.payload, Sizing::parse(load->sizing));
    store_.set_limit(memory_limit_ = load->memory_limit);
  } else if (const auto* unload = message.as<wire::UnloadT>()) {
    for (const int plan : unload->plans) plans_.unload(plan);
  } else if (const auto* lookup = message.as<wire::LookupT>()) {
    wire::FoundT answer;
    answer.found = !lookup->op.empty() && op_libraries_.provide(lookup->op, backend_->target());
    link_.send(Message(answer, rank_));
  } else if (const auto* scratch = message.as<wire::MeasureScratchT>()) {
    measure_scratch(*scratch, checked(decode_plan(message.payload.bytes)));
  } else if (const auto* measuring = message.as<wire::MeasureT>()) {
    measure(*measuring);
  } else if (const auto* order = message.as<wire::RunT>()) {
    plans_.run(order->plan, order->sizes, [&](Executor& executor, bool is_first) { run(*order, executor, is_first); });
  } else if (const auto* wanted = message.as<wire::FetchT>()) {
    link_.send(Message(wire::PieceT(), rank_, blob_of(store_.download(wanted->handle, wanted->offset, wanted->bytes))));
  } else if (const auto* release = message.as<wire::ReleaseT>()) {
    for (const int64_t handle : release->handles) store_.release(handle);
  } else if (const auto* saving = message.as<wire::SaveT>()) {
    writer_.write_snapshot(*saving);
  } else if (const auto* shards = message.as<wire::WriteShardsT>()) {
    writer_.write_shards(*shards);
  } else if (const auto* filling = message.as<wire::FillT>()) {
    fill(*filling);
  } else if (const auto* files = message.as<wire::DigestT>()) {
    link_.send(Message(reader_.digest(*files), rank_));
  } else if (const auto* image = message.as<wire::DecodeT>()) {
    link_.send(Message(reader_.decode(*image, message.payload), rank_));
  } else {
    fail("a worker takes no ", message.name());
  }
}

Plan Worker::checked(Plan plan) {
  auto from_library = [this](const std::string& name) { return op_libraries_.provide(name, backend_->target()); };
  for (const Stage& stage : plan.stages) {
    for (const Instruction& instruction : stage.instructions) {
      if (const auto* compute = std::get_if<Compute>(&instruction.action)) require_allowed(compute->op, from_library);
    }
  }
  return plan;
}

void Worker::fill(const wire::FillT& order) {
  wire::FilledT answer;
  try {
    totals_.input_bytes += reader_.fill(order);
  } catch (const Error&) {
    if (!order.may_refuse) throw;
    answer.refusing_ranks = {rank_};
  }
  if (order.may_refuse) link_.send(Message(std::move(answer), rank_));
}

void Worker::take_upload(const wire::UploadT& upload, const Blob& payload) {
  store_.note_progress(arriving_);
  if (!upload.shared && upload.offset + payload.bytes.size() < staging_.nbytes()) return;
  const at::Tensor source = upload.shared ? at::from_blob(shared_inputs_.find(*upload.shared, arriving_.nbytes()),
                                                          arriving_.sizes(), arriving_.scalar_type())
                                          : std::move(staging_);
  if (!source.is_same(arriving_)) arriving_.copy_(source, /*non_blocking=*/true);
  totals_.input_bytes += static_cast<int64_t>(arriving_.nbytes());
  store_.put(upload.handle, std::move(arriving_));
}

void Worker::measure_scratch(const wire::MeasureScratchT& order, const Plan& plan) {
  store_.shrink();
  wire::ScratchMeasuredT answer;
  answer.scratch_bytes = meshwright::measure_scratch(plan, backend_->target(), pool_, order.memory_limit);
  pool_.set_limit(memory_limit_);
  link_.send(Message(std::move(answer), rank_));
}

void Worker::measure(const wire::MeasureT& order) {
  const Mesh cluster{{order.nodes, ranks_ / order.nodes}};
  backend_->set_math(from_wire(order.math));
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

void Worker::run(const wire::RunT& run, Executor& executor, bool is_first) {
  const Plan& plan = executor.plan();
  backend_->set_math(from_wire(run.math));
  backend_->begin_run();
  if (is_first) executor.connect();
  const auto tracer = spans_left_ > 0 ? std::make_shared<Tracer>(*backend_, executor.stage()) : nullptr;
  const bool is_asynchronous = backend_->target().can.is_asynchronous;
  LookAhead ahead({rank_, link_, inbox_, activity_, shared_inputs_, offloader_.get(), is_asynchronous}, run, executor);
  WorkerObserver witness(activity_, *backend_, executor.stage(), saver_, tracer.get(), ahead);
  activity_.begin_run(is_asynchronous);
  store_.run(executor, run.inputs, run.outputs, from_wire(run.scalars), witness);
  if (tracer) spans_left_ -= tracer->span_count();

  // The last figure should outlive the model.
  if (std::ranges::any_of(plan.inputs, &Binding::weight) || std::ranges::any_of(plan.outputs, &Binding::weight)) {
    totals_.weight_bytes = store_.weight_bytes();
  }
  totals_.run = run.run;
  totals_.plan = run.plan;
  totals_.ends_step = run.ends_step;
  totals_.flops += executor.flops();
  totals_.sent_bytes += executor.sent_bytes();
  totals_.peak_bytes = static_cast<int64_t>(pool_.usage().peak);
  totals_.reserved_bytes = static_cast<int64_t>(pool_.usage().reserved);
  totals_.peak_rss_bytes = peak_resident_bytes();
  if (offloader_) {
    totals_.host_bytes = offloader_->tiers().host_bytes();
    totals_.disk_bytes = offloader_->tiers().disk_bytes();
    totals_.cache_lookups = offloader_->figures().lookups;
    totals_.cache_misses = offloader_->figures().misses;
    totals_.prefetched_rows = offloader_->figures().prefetched;
  }
  if (is_asynchronous) {
    activity_.leave_run();  // A read may sleep until the device has got there.
    ahead.allow_reads();
  }
  auto done = [this, tracer, last = spans_left_ <= 0, totals = totals_, waiting = witness.take_waiting_time()](
                  double seconds, double idle) mutable {
    activity_.end_run();
    if (tracer) link_.send(Message(tracer->spans(totals.run, seconds, last), rank_));
    totals.seconds = seconds;
    totals.waiting_seconds = waiting.seconds(seconds);
    totals.idle_seconds = idle;
    link_.send(Message(totals, rank_));
  };
  auto failed = [this](const std::exception& error) { link_.send(Message(failure_after_news(error), rank_)); };
  backend_->end_run({done, failed});
  activity_.leave_run();  // Until here a thread that stands still is stuck, and waits for nobody.
}

}  // namespace meshwright
