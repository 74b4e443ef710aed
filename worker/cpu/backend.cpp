#include <chrono>

#include "comm/collectives/polled_queues.h"
#include "comm/transports/table.h"
#include "configs/settings.h"
#include "kernels/common/allocator.h"
#include "kernels/cpu/target.h"
#include "worker/backend.h"

namespace meshwright {
namespace {

class CpuBackend final : public Backend {
 public:
  CpuBackend(int rank, const wire::ConfigureT& setup)
      : pool_(install_allocator()),
        target_(Settings::parse(setup.settings).tuned_kernels),
        transport_(join_transport(find_transport(setup.transport).module, *meet_at_daemons(rank, setup.ranks),
                                  setup.interface)),
        queues_(*transport_) {
    require(transport_->rank() == rank, "its transport made this worker rank ", transport_->rank());
  }

  const Target& target() override { return target_; }
  Queues& queues() override { return queues_; }
  Pool& pool() override { return pool_; }
  c10::DataPtr adopt(void* block) const override { return meshwright::adopt(block); }
  void trim() override {
    queues_.set_arena({});
    pool_.trim();
  }
  void note_arena() override { queues_.set_arena(pool_.reserved()); }

  at::Tensor staging_for(const at::Tensor& tensor) override { return tensor; }
  at::Tensor download(const at::Tensor& tensor, const Mark&) override { return tensor; }

  void begin_run() override { start_ = Clock::now(); }
  Stamp stamp() override {
    return [seconds = Seconds(Clock::now() - start_).count()] { return seconds; };
  }
  void end_run(Ending ending) override {
    const Seconds idle = start_ - end_.value_or(start_);
    end_ = Clock::now();
    ending.done(Seconds(*end_ - start_).count(), idle.count());
  }
  void finish() override {}

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  Pool& pool_;
  CpuTarget target_;
  std::unique_ptr<Transport> transport_;
  PolledQueues queues_;
  Clock::time_point start_;
  std::optional<Clock::time_point> end_;
};

}  // namespace

std::unique_ptr<Backend> open_cpu(int rank, const wire::ConfigureT& setup) {
  return std::make_unique<CpuBackend>(rank, setup);
}

}  // namespace meshwright
