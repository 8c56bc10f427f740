#include "nccl/kernels.h"

#include <algorithm>
#include <cstring>

#include "driver/settings.h"

namespace sim::nccl {
namespace {

void spoil(const void* output, size_t bytes) { std::memset(const_cast<void*>(output), settings().garbage, bytes); }

void copy_to_self(const std::vector<Flow>& sends, const std::vector<Flow>& receives) {
  if (!std::ranges::equal(sends, receives, {}, &Flow::bytes, &Flow::bytes)) {
    misuse("a rank's sends to itself do not match its receives");
    return;
  }
  for (size_t index = 0; index < sends.size(); index++) {
    std::memmove(const_cast<void*>(receives[index].start), sends[index].start, sends[index].bytes);
  }
}

}  // namespace

std::vector<Use> Collective::uses(int size, int rank) const {
  std::vector<Use> uses;
  if (gives(rank)) uses.push_back({input, input_bytes(size), false});
  if (takes(rank)) uses.push_back({output, output_bytes(size), true});
  return uses;
}

uint64_t Collective::summary() const {
  int root = only_giver.value_or(only_taker.value_or(0));
  return std::hash<std::string>()(name) ^ (count << 24 | type << 16 | root);
}

void Collective::run(Links& links, int size, int rank) const {
  const Type& numbers = *type_numbered(type);
  const size_t bytes = stretch_bytes();
  const char* given = static_cast<const char*>(input);
  std::vector<char> multiplied;
  if (factor) {
    multiplied.assign(given, given + input_bytes(size));
    numbers.multiply(multiplied.data(), static_cast<const char*>(factor.get()), multiplied.size() / numbers.bytes);
    given = multiplied.data();
  }
  auto stretch_for = [&](int taker) { return given + (scatters ? bytes * taker : 0); };
  auto taken = std::make_unique_for_overwrite<char[]>(bytes * size);
  auto stretch_from = [&](int giver) { return taken.get() + bytes * giver; };

  // Ranks that have no data for each other still meet, as a collective may always wait for all.
  std::vector<Flow> flows;
  for (int peer : links.peers()) {
    flows.push_back({Flow::kTo, peer, stretch_for(peer), gives(rank) && takes(peer) ? bytes : 0});
    flows.push_back({Flow::kFrom, peer, stretch_from(peer), gives(peer) && takes(rank) ? bytes : 0});
  }
  bool is_whole = links.transfer(kCollectives, flows, summary());
  if (!takes(rank)) return;
  if (!is_whole) return spoil(output, output_bytes(size));

  if (gives(rank)) std::memcpy(stretch_from(rank), stretch_for(rank), bytes);
  for (int giver = 1; reduction != kNoReduction && giver < size; giver++) {
    numbers.combine(reduction, stretch_from(0), stretch_from(giver), count);
  }
  if (reduction == kAverage) numbers.divide(stretch_from(0), size, count);
  std::memcpy(output, stretch_from(only_giver.value_or(0)), output_bytes(size));
}

void exchange(Links& links, int rank, const std::vector<Flow>& messages) {
  std::vector<Flow> with_peers, to_self, from_self;
  for (const Flow& message : messages) {
    std::vector<Flow>& own = message.direction == Flow::kTo ? to_self : from_self;
    (message.peer == rank ? own : with_peers).push_back(message);
  }
  copy_to_self(to_self, from_self);
  if (links.transfer(kMessages, with_peers)) return;
  for (const Flow& message : with_peers) {
    if (message.direction == Flow::kFrom) spoil(message.start, message.bytes);
  }
}

}  // namespace sim::nccl
