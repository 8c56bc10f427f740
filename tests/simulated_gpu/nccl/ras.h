// NCCL's RAS, which tells a client how all ranks of each communicator are doing. It answers in JSON only, and only of
// the communicators that the process which takes the call belongs to.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "nccl/sockets.h"
#include "nccl/types.h"

namespace sim::nccl::ras {

// As in NCCL, sends and receives are not counted.
constexpr std::array<std::string_view, 5> kCounted{"Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce"};

// What a rank says of itself.
struct Status {
  Result error;
  std::array<uint64_t, kCounted.size()> launches;
};

// A rank's process, as its peers know it.
struct Member {
  Address address;
  int pid;
  int device;
};

// Starts this process's RAS the first time, and returns where the others reach it. It runs only if NCCL_RAS_ADDR names
// a port on the loopback, so that no test takes NCCL's usual one.
Address start();

// `members` are in the order of their ranks. `status` is called on another thread.
void add(uint64_t communicator, std::vector<Member> members, std::function<Status()> status);
void remove(uint64_t communicator);

}  // namespace sim::nccl::ras
