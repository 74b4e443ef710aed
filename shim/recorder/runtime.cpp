// The device as PyTorch's runtime sees it: there is one, with one stream, whose events are always complete.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "shim/recorder/generator.h"
#include "shim/recorder/recorder.h"
#include "shim/recorder/registration.h"
#include "shim/recorder/storage.h"

namespace meshwright {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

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

  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }

  void synchronizeStream(const Stream&) const override { Recorder::get().synchronize(); }
  void synchronizeEvent(void*) const override { Recorder::get().synchronize(); }
  void synchronizeDevice(DeviceIndex) const override { Recorder::get().synchronize(); }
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
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace

void register_runtime() {
  const c10::impl::DeviceGuardImplRegistrar registrar(kMesh, new Guard());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  c10::SetAllocator(kMesh, mesh_allocator());
}

}  // namespace meshwright
