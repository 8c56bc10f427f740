#include "nccl/links.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "driver/settings.h"

namespace sim::nccl {
namespace {

constexpr int kRetryUs = 2000;
constexpr int kPollMs = 10;

// What a rank says first on each socket.
struct Greeting {
  int rank;
  int lane;
};

// What a kernel says before each flow.
struct Header {
  uint64_t summary;
  size_t bytes;

  bool operator==(const Header&) const = default;
};

// A flow that is under way.
class Passage {
 public:
  Passage(const Flow& flow, uint64_t summary) : flow_(flow), expected_{summary, flow.bytes}, header_(expected_) {}

  bool is_done() const { return moved_ == sizeof header_ + flow_.bytes; }
  bool is_mismatched() const { return moved_ >= sizeof header_ && header_ != expected_; }

  // Moves what the socket takes or has, without blocking. Returns false if the peer has gone.
  bool advance(int socket) {
    while (!is_done() && !is_mismatched()) {
      auto [start, bytes] = rest();
      ssize_t moved = flow_.direction == Flow::kTo ? send(socket, start, bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                                                   : recv(socket, start, bytes, MSG_DONTWAIT);
      if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR);
      moved_ += moved;
    }
    return true;
  }

 private:
  // Of the header, or else of the data.
  std::pair<char*, size_t> rest() {
    if (moved_ < sizeof header_) return {reinterpret_cast<char*>(&header_) + moved_, sizeof header_ - moved_};
    size_t offset = moved_ - sizeof header_;
    return {static_cast<char*>(const_cast<void*>(flow_.start)) + offset, flow_.bytes - offset};
  }

  Flow flow_;
  Header expected_;
  Header header_;
  size_t moved_ = 0;
};

// A file, which ranks in different network namespaces can reach too.
sockaddr_un address_of(uint64_t id, int rank) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  std::snprintf(address.sun_path, sizeof address.sun_path, P_tmpdir "/sim-nccl-%lx-%d", id, rank);
  return address;
}

bool becomes_readable(int socket) {
  pollfd wait{socket, POLLIN, 0};
  return poll(&wait, 1, kPollMs) > 0;
}

}  // namespace

Links::Links(int size, int rank) : rank_(rank), sockets_(size, {-1, -1, -1}), unread_(size), hosts_(size) {
  for (int peer = 0; peer < size; peer++) {
    if (peer != rank) peers_.push_back(peer);
  }
}

Result Links::open(uint64_t id, int physical_device) {
  Result result = meet(id);
  return result == kSuccess ? compare_places(physical_device) : result;
}

void Links::close() {
  for (auto& lanes : sockets_) {
    for (int& socket : lanes) {
      ::close(std::exchange(socket, -1));
    }
  }
}

void Links::sever() {
  for (int peer : peers_) {
    shutdown(sockets_[peer][kCollectives], SHUT_RDWR);
    shutdown(sockets_[peer][kMessages], SHUT_RDWR);
  }
}

void Links::tell(int peer, Note note) { send(sockets_[peer][kHosts], &note, sizeof note, MSG_NOSIGNAL); }

std::optional<Note> Links::hear(int peer, Note::Subject subject) {
  std::deque<Note>& unread = unread_[peer];
  while (!is_cancelled_) {
    if (auto found = std::ranges::find(unread, subject, &Note::subject); found != unread.end()) {
      Note note = *found;
      unread.erase(found);
      return note;
    }
    if (!becomes_readable(sockets_[peer][kHosts])) continue;
    Note note;
    if (recv(sockets_[peer][kHosts], &note, sizeof note, MSG_WAITALL) != sizeof note) break;
    unread.push_back(note);
  }
  return std::nullopt;
}

bool Links::transfer(Lane lane, const std::vector<Flow>& flows, uint64_t summary) {
  std::map<std::pair<int, Flow::Direction>, std::deque<Passage>> queues;
  for (const Flow& flow : flows) {
    queues[{flow.peer, flow.direction}].emplace_back(flow, summary);
  }
  while (!is_cancelled_) {
    std::vector<pollfd> waits;
    for (auto& [route, queue] : queues) {
      auto [peer, direction] = route;
      while (!queue.empty()) {
        if (!queue.front().advance(sockets_[peer][lane])) return lose(peer);
        if (queue.front().is_mismatched()) return mismatch();
        if (!queue.front().is_done()) break;
        queue.pop_front();
      }
      if (!queue.empty()) waits.push_back({sockets_[peer][lane], short(direction == Flow::kTo ? POLLOUT : POLLIN), 0});
    }
    if (waits.empty()) return true;
    poll(waits.data(), waits.size(), kPollMs);
  }
  return false;
}

void Links::hang() const {
  while (!is_cancelled_) {
    usleep(kRetryUs);
  }
}

// Within a host NCCL's ranks share memory, so nothing tells them that one has gone.
bool Links::lose(int peer) {
  bool is_noticed = !is_on_this_host(peer) || settings().link_fails_at;
  if (is_noticed) state_ = kRemoteError;
  if (!is_noticed || !settings().broken_link_ends_kernel) hang();
  return false;
}

bool Links::mismatch() {
  misuse("the ranks' calls do not match");
  hang();
  return false;
}

// Each rank calls the lower ones and says who it is, and then answers the higher ones.
Result Links::meet(uint64_t id) {
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  sockaddr_un own = address_of(id, rank_);
  if (bind(listener, reinterpret_cast<sockaddr*>(&own), sizeof own) || listen(listener, SOMAXCONN)) return kSystemError;
  std::unique_ptr<const char, int (*)(const char*)> removed_at_the_end(own.sun_path, unlink);
  for (int peer = 0; peer < rank_; peer++) {
    sockaddr_un theirs = address_of(id, peer);
    for (int lane = 0; lane < kLanes; lane++) {
      int calling = sockets_[peer][lane] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
      while (!is_cancelled_ && connect(calling, reinterpret_cast<sockaddr*>(&theirs), sizeof theirs)) {
        usleep(kRetryUs);
      }
      Greeting greeting{rank_, lane};
      send(calling, &greeting, sizeof greeting, MSG_NOSIGNAL);
    }
  }
  for (int missing = (peers_.size() - rank_) * kLanes; missing && !is_cancelled_;) {
    if (!becomes_readable(listener)) continue;
    int answered = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    Greeting greeting;
    if (recv(answered, &greeting, sizeof greeting, MSG_WAITALL) != sizeof greeting) continue;
    sockets_[greeting.rank][greeting.lane] = answered;
    missing--;
  }
  ::close(listener);
  return kSuccess;
}

// NCCL refuses two ranks on one GPU, unless NCCL_HOSTID makes it take them for different hosts.
Result Links::compare_places(int physical_device) {
  const char* host = std::getenv("NCCL_HOSTID");
  hosts_[rank_] = std::hash<std::string>()(host ? host : "");
  Note ours{Note::kPlace, {hosts_[rank_], physical_device}};
  for (int peer : peers_) {
    tell(peer, ours);
  }
  std::set places{ours.values};
  for (int peer : peers_) {
    std::optional<Note> theirs = hear(peer, Note::kPlace);
    if (!theirs) return kRemoteError;
    hosts_[peer] = theirs->values[0];
    places.insert(theirs->values);
  }
  bool all_differ = places.size() == hosts_.size();
  return all_differ ? kSuccess : misuse("two ranks of a communicator are on the same GPU", kInvalidUsage);
}

}  // namespace sim::nccl
