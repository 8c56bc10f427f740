#include "driver/memory.h"

#include <sys/mman.h>

#include <cstring>

#include "driver/records.h"

namespace sim {
namespace {

constexpr size_t kAlignment = 512;
constexpr size_t kHugePage = 2 << 20;

// Large blocks go in huge pages, or a real model would spend most of its time on page faults.
char* allocate_on_host(size_t bytes) {
  size_t unit = bytes < kHugePage ? kAlignment : kHugePage;
  size_t rounded = (bytes + unit - 1) / unit * unit;
  void* start = std::aligned_alloc(unit, rounded);
  if (unit == kHugePage) madvise(start, rounded, MADV_HUGEPAGE);
  return static_cast<char*>(start);
}

const char* begin_of(const Use& use) { return static_cast<const char*>(use.start); }
const char* end_of(const Use& use) { return begin_of(use) + use.bytes; }

bool conflict(const Use& a, const Use& b) {
  return (a.writes || b.writes) && begin_of(a) < end_of(b) && begin_of(b) < end_of(a);
}

// Whether everything that conflicts with `earlier` conflicts with `later` too.
bool covers(const Use& later, const Use& earlier) {
  return begin_of(later) <= begin_of(earlier) && end_of(earlier) <= end_of(later) && later.writes >= earlier.writes;
}

std::string describe(const Access& access) { return access.kernel + (access.use.writes ? " writes" : " reads"); }

}  // namespace

void* Memory::allocate(size_t bytes, int stream) {
  auto block = std::make_shared<Block>();
  block->start.reset(allocate_on_host(bytes));
  block->bytes = bytes;
  block->stream = stream;
  std::memset(block->start.get(), 0xff, bytes);
  held_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, held_bytes_);
  blocks_[block->start.get()] = block;
  return block->start.get();
}

void Memory::free(const Block& block, const Clock& known_at_reuse) {
  for (const Access& access : block.accesses) {
    if (access.tick > known_at_reuse[access.stream]) {
      std::string owner = block.stream ? "a side stream" : "the default stream";
      report_finding("EARLY FREE: memory of " + owner + " may still be used by " + access.kernel + " on another");
    }
  }
  held_bytes_ -= block.bytes;
  blocks_.erase(block.start.get());
}

std::shared_ptr<Block> Memory::find(const void* address) const {
  auto after = blocks_.upper_bound(static_cast<const char*>(address));
  if (after == blocks_.begin()) return nullptr;
  const auto& [start, block] = *std::prev(after);
  return address < start + block->bytes ? block : nullptr;
}

void Memory::check_for_races(Block& block, const Access& access, const Clock& known_to_stream,
                             const Clock& known_to_host) {
  for (const Access& earlier : block.accesses) {
    bool ordered = earlier.stream == access.stream || earlier.tick <= known_to_stream[earlier.stream];
    if (!ordered && conflict(access.use, earlier.use)) {
      report_finding("RACE: " + describe(access) + " what " + describe(earlier) + " on another stream");
    }
  }
  std::erase_if(block.accesses, [&](const Access& earlier) {
    bool superseded = earlier.stream == access.stream && covers(access.use, earlier.use);
    return superseded || earlier.tick <= known_to_host[earlier.stream];
  });
  block.accesses.push_back(access);
}

}  // namespace sim
