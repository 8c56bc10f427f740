// Vector clocks, which say what is certain to have happened before what, however the streams were really timed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace sim {

// For each stream, how many of its queued items are known to be over.
class Clock {
 public:
  int streams() const { return ticks_.size(); }
  uint64_t operator[](int stream) const { return stream < streams() ? ticks_[stream] : 0; }

  void tick(int stream) {
    ticks_.resize(std::max(streams(), stream + 1));
    ticks_[stream]++;
  }

  void merge(const Clock& other) {
    ticks_.resize(std::max(streams(), other.streams()));
    for (int stream = 0; stream < other.streams(); stream++) {
      ticks_[stream] = std::max(ticks_[stream], other[stream]);
    }
  }

 private:
  std::vector<uint64_t> ticks_;
};

}  // namespace sim
