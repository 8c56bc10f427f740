// Tells a CPU build of torch that it has CUDA, and gives its C++ side (autograd, mostly) the streams and events.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "aten/device.h"
#include "driver/settings.h"

namespace sim::aten {
namespace {

using at::Device;
using at::DeviceIndex;
using at::Stream;

Stream stream_on(Device device, int number) {
  return Stream(Stream::UNSAFE, device.has_index() ? device : this_device(), number);
}

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  at::DeviceType type() const override { return at::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return this_device(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }

  Device exchangeDevice(Device device) const override {
    Device before = this_device();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream_on(device, current_stream); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  bool isStreamCapturing(const Stream&) const { return false; }  // Not every torch has one to override.

  Stream exchangeStream(Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_stream, stream.id()));
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    sim::record(*static_cast<Event*>(*event), stream.id());
  }

  void block(void* event, const Stream& stream) const override {
    if (event) wait(stream.id(), *static_cast<Event*>(event));
  }

  bool queryEvent(void* event) const override { return !event || query(*static_cast<Event*>(event)); }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void synchronizeStream(const Stream& stream) const override { synchronize_stream(stream.id()); }
  void synchronizeDevice(DeviceIndex) const override { synchronize_device(); }

  void recordDataPtrOnStream(const at::DataPtr& data, const Stream& stream) const override {
    record_stream(data.get(), stream.id());
  }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count(); }
  DeviceIndex getCurrentDevice() const override { return sim::current_device; }
  const at::Generator& getDefaultGenerator(DeviceIndex device) const override { return default_generator(device); }
  at::Generator getNewGenerator(DeviceIndex device) const override { return new_generator(device); }
  at::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* start) const override { return is_pinned(start); }
  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const override { return 0; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};

}  // namespace
}  // namespace sim::aten

extern "C" void sim_install() {
  using namespace sim::aten;
  // By now `import torch` has chosen its stub for good, so ours is built in the stub's place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::device_guard_impl_registry[size_t(at::kCUDA)] = new DeviceGuard;
  c10::SetAllocator(at::kCUDA, device_allocator());
}
