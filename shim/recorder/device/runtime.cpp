// The device as PyTorch's runtime sees it: there is one, with one stream, whose events are always complete.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include <torch/library.h>
#include "shim/recorder/device/generator.h"
#include "shim/recorder/device/memory_use.h"
#include "shim/recorder/device/pinned_memory.h"
#include "shim/recorder/device/recorder.h"
#include "shim/recorder/device/runtime.h"
#include "shim/recorder/device/storage.h"

namespace meshwright {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using Moment = std::chrono::steady_clock::time_point;

// The bit of an EventFlag that asks for timing. Its name depends on PyTorch's version.
constexpr int kTimedEvent = 1;

class Guard : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kMesh; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return {kMesh, 0}; }
  void setDevice(Device device) const override { check_device(device); }
  void uncheckedSetDevice(Device) const noexcept override {}
  Device exchangeDevice(Device device) const override {
    check_device(device);
    return getDevice();
  }

  c10::DeviceCapability getDeviceCapability(Device) const override {
    c10::DeviceCapability capability;
    for (int type = 0; type < c10::NumScalarTypes; ++type) {
      if (!is_known(static_cast<DType>(type))) capability.capability_data.capability_bits &= ~(uint64_t{1} << type);
    }
    return capability;
  }

  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  // NOLINTNEXTLINE: older versions of PyTorch have nothing to override.
  void waitStream(const Stream&, const Stream&) const {}

  // A timed event stands for the moment at which the workers finish what came before it, so it waits for them.
  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag flag) const override {
    if ((static_cast<int>(flag) & kTimedEvent) == 0) return;
    Recorder::get().synchronize();
    if (*event == nullptr) *event = new Moment();
    *static_cast<Moment*>(*event) = Moment::clock::now();
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<Moment*>(end) - *static_cast<Moment*>(start)).count();
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Moment*>(event); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }

  void synchronizeStream(const Stream&) const override { Recorder::get().synchronize(); }
  void synchronizeEvent(void*) const override { Recorder::get().synchronize(); }
  void synchronizeDevice(DeviceIndex) const override { Recorder::get().synchronize(); }
};

// Adds the statistics that torch.accelerator asks of an allocator.
class ReportingAllocator : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return mesh_allocator()->allocate(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    mesh_allocator()->copy_data(to, from, bytes);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    check_device({kMesh, index});
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* pools : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes, &stats.requested_bytes}) {
      pools->front() = {MemoryUse::current(), MemoryUse::peak(), MemoryUse::allocated(), MemoryUse::freed()};
    }
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex) override { MemoryUse::reset_totals(); }
  void resetPeakStats(DeviceIndex) override { MemoryUse::reset_peak(); }
};

class Hooks : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return {kMesh, 0}; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(DeviceIndex) const override { return new_generator(); }
  at::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned_block(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

std::tuple<int64_t, int64_t, std::string, int64_t, int64_t> describe_workers(const std::string& text) {
  const Ticket ticket = Ticket::parse(text);
  return {ticket.ranks, ticket.memory_bytes, ticket.gpu_name, ticket.capability, ticket.multiprocessors};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(meshwright, library) {
  library.def("describe_workers(str ticket) -> (int count, int bytes_each, str gpu, int capability, int processors)",
              describe_workers);
}

void register_runtime() {
  const c10::impl::DeviceGuardImplRegistrar registrar(kMesh, new Guard());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  c10::SetAllocator(kMesh, new ReportingAllocator());
}

}  // namespace meshwright
