// How the ranks of a new communicator learn each other's addresses: from a root, whose own address is in the unique id.
#pragma once

#include <vector>

#include "nccl/sockets.h"
#include "nccl/types.h"

namespace sim::nccl {

struct UniqueId {
  uint64_t number;
  Address root;
  char unused[112];
};

static_assert(sizeof(UniqueId) == 128);

// Makes an id, and starts its root on a thread of this process. That ends once every rank has come.
Result start_root(UniqueId* id);

// Tells the root where this rank listens, and waits to hear that of all. Gives none if the root has gone.
std::vector<Address> exchange_addresses(const UniqueId& id, int size, int rank, Address own, const GivesUp& gives_up);

}  // namespace sim::nccl
