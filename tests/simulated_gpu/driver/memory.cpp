#include "driver/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "driver/devices.h"
#include "driver/errors.h"
#include "driver/settings.h"

namespace sim {
namespace {

constexpr size_t kAlignment = 512;
constexpr size_t kHugePage = 2 << 20;

struct Segment {
  Place place;
  size_t bytes;
};

struct Segments {
  std::mutex mutex;
  std::map<const char*, Segment> by_start;
  size_t device_bytes = 0;
};

// Never destroyed: tensors may be freed while the process exits.
Segments& segments = *new Segments;

// Large ones go in huge pages, or a real model would spend most of its time on page faults.
void* allocate_on_host(size_t bytes) {
  size_t unit = bytes < kHugePage ? kAlignment : kHugePage;
  size_t rounded = (bytes + unit - 1) / unit * unit;
  void* start = std::aligned_alloc(unit, rounded);
  if (!start) throw Error(cudaErrorMemoryAllocation);
  if (unit == kHugePage) madvise(start, rounded, MADV_HUGEPAGE);
  return start;
}

void add(void* start, Segment segment) {
  std::lock_guard lock(segments.mutex);
  segments.by_start[static_cast<char*>(start)] = segment;
  if (segment.place == Place::kDevice) segments.device_bytes += segment.bytes;
}

Segment remove(void* start) {
  std::lock_guard lock(segments.mutex);
  auto removed = segments.by_start.extract(static_cast<char*>(start));
  if (!removed) throw Error(cudaErrorInvalidValue);
  if (removed.mapped().place == Place::kDevice) segments.device_bytes -= removed.mapped().bytes;
  return removed.mapped();
}

}  // namespace

void* allocate(Place place, size_t bytes) {
  use_device(current_device());
  if (!bytes) return nullptr;
  if (place == Place::kDevice && bytes > free_device_bytes()) throw Error(cudaErrorMemoryAllocation);
  void* start = allocate_on_host(bytes);
  std::memset(start, 0xff, bytes);
  add(start, {place, bytes});
  return start;
}

size_t release(void* start) {
  if (!start) return 0;
  size_t bytes = remove(start).bytes;
  std::free(start);
  return bytes;
}

void pin(void* start, size_t bytes) {
  use_device(current_device());
  add(start, {Place::kPinned, bytes});
}

void unpin(void* start) { remove(start); }

Place place_of(const void* start, size_t bytes) {
  const char* first = static_cast<const char*>(start);
  std::lock_guard lock(segments.mutex);
  auto after = segments.by_start.upper_bound(first);
  if (after == segments.by_start.begin()) return Place::kPageable;
  const auto& [segment_start, segment] = *std::prev(after);
  return first + bytes <= segment_start + segment.bytes ? segment.place : Place::kPageable;
}

size_t free_device_bytes() {
  std::lock_guard lock(segments.mutex);
  return settings().memory_bytes - segments.device_bytes;
}

}  // namespace sim
