#include "nccl/bootstrap.h"

#include <sys/random.h>

#include <map>
#include <thread>

namespace sim::nccl {
namespace {

// What a rank tells the root.
struct Arrival {
  uint64_t id;
  int size;
  int rank;
  Address address;
};

void be_root(uint64_t id, Socket listener) {
  std::map<int, Socket> callers;
  std::vector<Address> addresses;
  while (callers.empty() || callers.size() < addresses.size()) {
    Socket caller = listener.accept(never);
    Arrival arrival;
    if (!caller.receive(&arrival, sizeof arrival, never) || arrival.id != id) continue;
    if (callers.empty()) addresses.resize(arrival.size);
    if (size_t(arrival.size) != addresses.size()) {
      misuse("the ranks disagree about the size of a communicator");
      return;
    }
    addresses[arrival.rank] = arrival.address;
    callers[arrival.rank] = std::move(caller);
  }
  for (const auto& [rank, caller] : callers) {
    caller.send(addresses.data(), addresses.size() * sizeof(Address));
  }
}

}  // namespace

Result start_root(UniqueId* id) {
  *id = {};
  std::optional<Address> interface = choose_interface();
  if (!interface) return kInvalidUsage;
  Socket listener = Socket::listen_at(*interface);
  if (!listener || getrandom(&id->number, sizeof id->number, 0) != sizeof id->number) return kSystemError;
  id->root = listener.address();
  std::thread(be_root, id->number, std::move(listener)).detach();
  return kSuccess;
}

std::vector<Address> exchange_addresses(const UniqueId& id, int size, int rank, Address own, const GivesUp& gives_up) {
  Socket root = Socket::connect_to(id.root, gives_up);
  Arrival arrival{id.number, size, rank, own};
  root.send(&arrival, sizeof arrival);
  std::vector<Address> addresses(size);
  if (!root.receive(addresses.data(), size * sizeof(Address), gives_up)) return {};
  return addresses;
}

}  // namespace sim::nccl
