// The device's memory and pinned memory, both of which are really the host's. Any thread may call these.
#pragma once

#include <cstddef>

namespace sim {

enum class Place { kPageable, kPinned, kDevice };

// The memory is filled with 0xff, which is NaN or -1, so that reading it too early shows.
void* allocate(Place place, size_t bytes);

// Returns how many bytes it had.
size_t release(void* start);

// For memory that the caller has allocated.
void pin(void* start, size_t bytes);
void unpin(void* start);

Place place_of(const void* start, size_t bytes = 1);
size_t free_device_bytes();

}  // namespace sim
