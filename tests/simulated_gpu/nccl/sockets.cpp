#include "nccl/sockets.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <sstream>
#include <string>
#include <utility>

namespace sim::nccl {
namespace {

// Linux would let a connection's buffers grow to tens of megabytes, and then no send would block.
constexpr int kBufferBytes = 128 << 10;

uint32_t host_of(const sockaddr* address) { return reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr; }

sockaddr_in for_system(Address address) { return {AF_INET, address.port, {address.host}, {}}; }

// The filter is a list of prefixes with commas between them. After `^` they exclude, and after `=` they are whole
// names.
bool matches(std::string filter, const std::string& name) {
  bool excludes = filter.starts_with('^');
  if (excludes) filter.erase(0, 1);
  bool is_exact = filter.starts_with('=');
  if (is_exact) filter.erase(0, 1);
  std::istringstream entries(filter);
  for (std::string entry; std::getline(entries, entry, ',');) {
    if (is_exact ? name == entry : name.starts_with(entry)) return !excludes;
  }
  return excludes;
}

bool is_on_masters_network(const ifaddrs& interface) {
  const char* text = std::getenv("MASTER_ADDR");
  in_addr master;
  if (!text || !inet_aton(text, &master)) return false;
  uint32_t mask = host_of(interface.ifa_netmask);
  return (host_of(interface.ifa_addr) & mask) == (master.s_addr & mask);
}

void set_option(int descriptor, int level, int name, int value) {
  setsockopt(descriptor, level, name, &value, sizeof value);
}

}  // namespace

std::optional<Address> choose_interface() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first)) return std::nullopt;
  std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> freed_at_the_end(first, freeifaddrs);
  const char* filter = std::getenv("NCCL_SOCKET_IFNAME");
  bool has_filter = filter && *filter;
  for (const ifaddrs* interface = first; interface; interface = interface->ifa_next) {
    if (!interface->ifa_addr || interface->ifa_addr->sa_family != AF_INET) continue;
    bool is_wanted = has_filter ? matches(filter, interface->ifa_name) : is_on_masters_network(*interface);
    if (is_wanted) return Address{host_of(interface->ifa_addr)};
  }
  if (has_filter) return std::nullopt;
  return Address{htonl(INADDR_LOOPBACK)};
}

Socket::Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

Socket::~Socket() {
  if (*this) close(descriptor_);
}

// A socket that is accepted inherits these options from its listener.
Socket Socket::make() {
  int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  set_option(descriptor, SOL_SOCKET, SO_SNDBUF, kBufferBytes);
  set_option(descriptor, SOL_SOCKET, SO_RCVBUF, kBufferBytes);
  set_option(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
  return Socket(descriptor);
}

Socket Socket::listen_at(Address address) {
  Socket listener = make();
  if (address.port) set_option(listener.descriptor_, SOL_SOCKET, SO_REUSEPORT, 1);
  sockaddr_in own = for_system(address);
  if (bind(listener.descriptor_, reinterpret_cast<sockaddr*>(&own), sizeof own)) return {};
  if (listen(listener.descriptor_, SOMAXCONN)) return {};
  return listener;
}

Socket Socket::connect_to(Address address, const GivesUp& gives_up) {
  sockaddr_in theirs = for_system(address);
  while (!gives_up()) {
    Socket caller = make();
    int error = connect(caller.descriptor_, reinterpret_cast<sockaddr*>(&theirs), sizeof theirs) ? errno : 0;
    if (error == EINPROGRESS) {
      if (!caller.wait_for(POLLOUT, gives_up)) break;
      socklen_t bytes = sizeof error;
      getsockopt(caller.descriptor_, SOL_SOCKET, SO_ERROR, &error, &bytes);
    }
    if (error == ECONNREFUSED) break;
    if (!error) {
      fcntl(caller.descriptor_, F_SETFL, 0);  // From now on it blocks, as an accepted one does.
      return caller;
    }
    usleep(kPollMs * 1000);
  }
  return {};
}

Socket Socket::accept(const GivesUp& gives_up) const {
  while (wait_for(POLLIN, gives_up)) {
    Socket accepted(accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC));
    if (accepted) return accepted;
  }
  return {};
}

bool Socket::send(const void* start, size_t bytes) const {
  return ::send(descriptor_, start, bytes, MSG_NOSIGNAL) == ssize_t(bytes);
}

bool Socket::receive(void* start, size_t bytes, const GivesUp& gives_up) const {
  for (size_t received = 0; received < bytes;) {
    if (!*this || !wait_for(POLLIN, gives_up)) return false;
    ssize_t more = recv(descriptor_, static_cast<char*>(start) + received, bytes - received, 0);
    if (more <= 0) return false;
    received += more;
  }
  return true;
}

bool Socket::has_hung_up() const {
  pollfd wait{descriptor_, POLLRDHUP, 0};
  return poll(&wait, 1, 0) > 0;
}

Address Socket::address() const {
  sockaddr_in own{};
  socklen_t bytes = sizeof own;
  getsockname(descriptor_, reinterpret_cast<sockaddr*>(&own), &bytes);
  return {own.sin_addr.s_addr, own.sin_port};
}

bool Socket::wait_for(short event, const GivesUp& gives_up) const {
  pollfd wait{descriptor_, event, 0};
  while (!gives_up()) {
    if (poll(&wait, 1, kPollMs) > 0) return true;
  }
  return false;
}

}  // namespace sim::nccl
