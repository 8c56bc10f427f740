// The detector of races and early frees. It follows the blocks that torch's caching allocator hands out.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "driver/clock.h"

namespace sim {

// A stretch of device memory that a kernel reads or writes.
struct Use {
  const void* start;
  size_t bytes;
  bool writes;
};

// A use by the kernel at place `tick` of a stream's queue.
struct Access {
  Use use;
  int stream;
  uint64_t tick;
  std::string kernel;
  bool was_freed = false;  // The tensor that it used.

  bool is_over_at(const Clock& clock) const { return tick <= clock[stream]; }
};

// Not thread-safe: the context that owns it holds a mutex.
class RaceDetector {
 public:
  // The allocator hands a block out again only on the stream that owns it. `known` is that stream's clock.
  void allocated(const void* start, size_t bytes, int owner, const Clock& known);
  void freed(const void* start, const Clock& known_to_host);

  // The memory has gone back to the driver.
  void forget(const void* start, size_t bytes);

  // Reports each earlier access that conflicts with this one and is not known to be over, and remembers this one.
  void check(const Access& access, const Clock& known_to_stream, const Clock& known_to_host);

 private:
  struct Block {
    const char* end;
    int owner;
    std::vector<Access> accesses;  // Those that a later one could still race with.

    // Until its first use: other streams' accesses to any freed memory that the allocator might have picked instead.
    std::vector<Access> hazards;
  };

  // Takes a stretch out of the freed blocks, and returns the accesses to it.
  std::vector<Access> reclaim(const char* start, const char* end);

  std::map<const char*, Block> live_;
  std::map<const char*, Block> freed_;
  std::map<int, std::vector<Access>> hazards_;  // For each owner, other streams' accesses to the blocks it has freed.
};

}  // namespace sim
