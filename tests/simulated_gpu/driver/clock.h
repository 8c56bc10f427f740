// Vector clocks, which say what is certain to have happened before what, however the streams were really timed.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace sim {

// The default stream, which is number 0, and the 32 of torch's pool.
constexpr int kStreams = 33;

// For each stream, how many of its queued items are known to be over.
using Clock = std::array<uint64_t, kStreams>;

inline void merge(Clock& into, const Clock& from) {
  for (int stream = 0; stream < kStreams; stream++) {
    into[stream] = std::max(into[stream], from[stream]);
  }
}

}  // namespace sim
