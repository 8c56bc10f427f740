// The device's memory, which is really the host's, and the detector of races and early frees.
#pragma once

#include <map>
#include <memory>
#include <set>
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
};

// One allocation. Queued kernels share its ownership, so an early free is a finding and never a crash.
struct Block {
  std::unique_ptr<char, decltype(&std::free)> start{nullptr, &std::free};
  size_t bytes = 0;
  int stream = 0;                  // The one that was current when it was allocated.
  std::set<int> recorded_streams;  // Those named by `record_stream`.
  std::vector<Access> accesses;    // Those that a later one could still race with.
};

// Not thread-safe: the context that owns it holds a mutex.
class Memory {
 public:
  // The memory is filled with 0xff, which is NaN or -1, so that reading it too early shows.
  void* allocate(size_t bytes, int stream);

  // Reports each use of the block that is not known to be over by the time that it could be handed out again.
  void free(const Block& block, const Clock& known_at_reuse);

  // The block that holds an address, or null.
  std::shared_ptr<Block> find(const void* address) const;

  // Reports each earlier access that conflicts with this one and is not known to be over, and remembers this one.
  static void check_for_races(Block& block, const Access& access, const Clock& known_to_stream,
                              const Clock& known_to_host);

  size_t peak_bytes() const { return peak_bytes_; }

 private:
  std::map<const char*, std::shared_ptr<Block>> blocks_;
  size_t held_bytes_ = 0;
  size_t peak_bytes_ = 0;
};

}  // namespace sim
