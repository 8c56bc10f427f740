// TCP over IPv4, on the interface that NCCL is told to use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

namespace sim::nccl {

constexpr int kPollMs = 10;

// Both parts are in the network's byte order.
struct Address {
  uint32_t host = 0;
  uint16_t port = 0;

  auto operator<=>(const Address&) const = default;
};

// Gives nothing if NCCL_SOCKET_IFNAME matches no interface.
//
// Without that variable NCCL prefers any interface to the loopback. A test should open no port to the outside, so this
// takes the interface whose network has MASTER_ADDR, and otherwise the loopback.
std::optional<Address> choose_interface();

// Asked again and again during a wait, which ends once it returns true.
using GivesUp = std::function<bool()>;

inline bool never() { return false; }

// Owns a descriptor. It is false if it has none.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept;
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  // With a port, several processes can listen there, and each call goes to one of them. Without, it gets a free one.
  static Socket listen_at(Address address);

  // Goes on trying while there is no route. It fails if nothing listens there.
  static Socket connect_to(Address address, const GivesUp& gives_up);

  Socket accept(const GivesUp& gives_up) const;
  bool send(const void* start, size_t bytes) const;
  bool receive(void* start, size_t bytes, const GivesUp& gives_up) const;

  // Whether the other end has closed it or shut it down.
  bool has_hung_up() const;

  Address address() const;
  int descriptor() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }

 private:
  explicit Socket(int descriptor) : descriptor_(descriptor) {}

  static Socket make();
  bool wait_for(short event, const GivesUp& gives_up) const;

  int descriptor_ = -1;
};

}  // namespace sim::nccl
