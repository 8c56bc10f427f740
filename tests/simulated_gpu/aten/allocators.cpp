// Torch's allocators of device memory and of pinned host memory.

#include <bit>
#include <cstring>
#include <map>
#include <mutex>

#include "aten/device.h"
#include "driver/records.h"

namespace sim::aten {
namespace {

struct HostCopying : at::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

struct DeviceAllocator final : HostCopying {
  at::DataPtr allocate(size_t bytes) override {
    void* start = sim::allocate(bytes);
    return {start, start, sim::release, this_device()};
  }
};

// Like torch's, it rounds sizes up to a power of two and keeps what is freed. Only a new block is a driver call.
struct PinnedAllocator final : HostCopying {
  static constexpr size_t kAlignment = 64;

  std::mutex mutex;
  std::map<const void*, size_t> sizes;
  std::multimap<size_t, void*> unused;

  at::DataPtr allocate(size_t bytes) override {
    size_t size = std::bit_ceil(std::max(bytes, kAlignment));
    std::lock_guard lock(mutex);
    void* start;
    if (auto kept = unused.extract(size)) {
      start = kept.mapped();
    } else {
      trace("cuda_runtime", "cudaHostAlloc");
      start = std::aligned_alloc(kAlignment, size);
      sizes[start] = size;
    }
    std::memset(start, 0xff, bytes);  // So that reading before a copy has arrived shows.
    return {start, start, keep, at::kCPU};
  }

  static void keep(void* start);
};

// Never destroyed: tensors may be freed while the process exits.
PinnedAllocator& pinned = *new PinnedAllocator;

void PinnedAllocator::keep(void* start) {
  std::lock_guard lock(pinned.mutex);
  pinned.unused.emplace(pinned.sizes.at(start), start);
}

}  // namespace

at::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

at::Allocator* pinned_allocator() { return &pinned; }

bool is_pinned(const void* start) {
  std::lock_guard lock(pinned.mutex);
  return pinned.sizes.contains(start);
}

}  // namespace sim::aten
