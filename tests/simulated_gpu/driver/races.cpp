#include "driver/races.h"

#include "driver/records.h"

namespace sim {
namespace {

const char* begin_of(const Use& use) { return static_cast<const char*>(use.start); }
const char* end_of(const Use& use) { return begin_of(use) + use.bytes; }

bool conflict(const Use& a, const Use& b) {
  return (a.writes || b.writes) && begin_of(a) < end_of(b) && begin_of(b) < end_of(a);
}

// Whether everything that conflicts with `earlier` conflicts with `later` too.
bool covers(const Use& later, const Use& earlier) {
  return begin_of(later) <= begin_of(earlier) && end_of(earlier) <= end_of(later) && later.writes >= earlier.writes;
}

// The parts of the accesses that lie in a stretch.
std::vector<Access> clip(const std::vector<Access>& accesses, const char* start, const char* end) {
  std::vector<Access> inside;
  for (const Access& access : accesses) {
    const char* from = std::max(start, begin_of(access.use));
    const char* to = std::min(end, end_of(access.use));
    if (from >= to) continue;
    inside.push_back(access);
    inside.back().use = {from, size_t(to - from), access.use.writes};
  }
  return inside;
}

void drop_those_over(std::vector<Access>& accesses, const Clock& clock) {
  std::erase_if(accesses, [&](const Access& access) { return access.is_over_at(clock); });
}

std::string describe(const Access& access) { return access.kernel + (access.use.writes ? " writes" : " reads"); }

void report(const Access& later, const Access& earlier) {
  if (earlier.was_freed) {
    report_finding("EARLY FREE: " + later.kernel + " may be given memory that " + describe(earlier) +
                   " on another stream");
  } else {
    report_finding("RACE: " + describe(later) + " what " + describe(earlier) + " on another stream");
  }
}

}  // namespace

void RaceDetector::allocated(const void* start, size_t bytes, int owner, const Clock& known) {
  const char* first = static_cast<const char*>(start);
  drop_those_over(hazards_[owner], known);
  live_[first] = {first + bytes, owner, reclaim(first, first + bytes), hazards_[owner]};
}

void RaceDetector::freed(const void* start, const Clock& known_to_host) {
  auto entry = live_.extract(static_cast<const char*>(start));
  if (!entry) return;
  Block& block = entry.mapped();
  block.hazards.clear();
  drop_those_over(block.accesses, known_to_host);
  for (Access& access : block.accesses) {
    if (access.stream != block.owner && !access.was_freed) {
      hazards_[block.owner].push_back(access);
      hazards_[block.owner].back().was_freed = true;
    }
    access.was_freed = true;
  }
  if (!block.accesses.empty()) freed_.insert(std::move(entry));
}

void RaceDetector::forget(const void* start, size_t bytes) {
  const char* first = static_cast<const char*>(start);
  reclaim(first, first + bytes);
}

void RaceDetector::check(const Access& access, const Clock& known_to_stream, const Clock& known_to_host) {
  auto after = live_.upper_bound(begin_of(access.use));
  if (!access.use.bytes || after == live_.begin()) return;
  Block& block = std::prev(after)->second;
  if (begin_of(access.use) >= block.end) return;

  auto is_ordered = [&](const Access& earlier) {
    return earlier.stream == access.stream || earlier.is_over_at(known_to_stream);
  };
  for (const Access& earlier : block.hazards) {
    if (!is_ordered(earlier)) report(access, earlier);
  }
  block.hazards.clear();
  for (const Access& earlier : block.accesses) {
    if (!is_ordered(earlier) && conflict(access.use, earlier.use)) report(access, earlier);
  }
  std::erase_if(block.accesses, [&](const Access& earlier) {
    return earlier.is_over_at(known_to_host) || (is_ordered(earlier) && covers(access.use, earlier.use));
  });
  block.accesses.push_back(access);
}

std::vector<Access> RaceDetector::reclaim(const char* start, const char* end) {
  std::vector<Access> inside;
  auto next = freed_.lower_bound(start);
  if (next != freed_.begin() && std::prev(next)->second.end > start) next--;
  while (next != freed_.end() && next->first < end) {
    auto entry = freed_.extract(next++);
    const Block& block = entry.mapped();
    std::ranges::move(clip(block.accesses, start, end), std::back_inserter(inside));
    if (entry.key() < start) freed_[entry.key()] = {start, block.owner, clip(block.accesses, entry.key(), start), {}};
    if (end < block.end) freed_[end] = {block.end, block.owner, clip(block.accesses, end, block.end), {}};
  }
  return inside;
}

}  // namespace sim
