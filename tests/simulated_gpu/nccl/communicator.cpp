#include "nccl/communicator.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <set>

#include "driver/records.h"
#include "driver/settings.h"

namespace sim::nccl {
namespace {

constexpr int kRetryUs = 2000;
constexpr int kHandOverUs = 100;  // Long enough that an event recorded without polling does precede the kernel.

// In the abstract namespace, so that nothing is left behind.
sockaddr_un address_of(uint64_t unique_id, int rank) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "sim-nccl-%lx-%d", unique_id, rank);
  return address;
}

Result misuse(const std::string& text, Result result = kInvalidArgument) {
  report_finding("NCCL: " + text);
  return result;
}

// Moves what the socket takes or has, without blocking. Returns false if the peer has gone.
bool advance(Flow& flow, int socket) {
  ssize_t moved = flow.direction == Flow::kTo ? send(socket, flow.start, flow.bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                                              : recv(socket, const_cast<void*>(flow.start), flow.bytes, MSG_DONTWAIT);
  if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR);
  flow.start = static_cast<const char*>(flow.start) + moved;
  flow.bytes -= moved;
  return true;
}

}  // namespace

Communicator::Communicator(int size, int rank, bool blocking)
    : size(size), rank(rank), blocking_(blocking), sockets_(size, -1) {
  use_device(device);
}

Result Communicator::connect(uint64_t unique_id) {
  return run([=, this] { return meet_peers(unique_id); });
}

Result Communicator::enqueue(int stream, const std::string& name, std::vector<Use> uses, std::function<void()> kernel) {
  Result before = state();
  if (before == kInProgress) return misuse("a communicator was used while its last call was in progress");
  if (before != kSuccess) return before;
  for (const Use& use : uses) {
    if (!is_device_memory(use.start, use.bytes)) return misuse(name + " was given memory that is not the device's");
  }
  static std::atomic<int> kernels_of_process = 0;
  bool breaks_link = ++kernels_of_process == settings().link_fails_at;
  auto work = [=, this] {
    for (int socket : breaks_link ? sockets_ : std::vector<int>()) {
      shutdown(socket, SHUT_RDWR);
    }
    kernel();
  };
  return run([=, this] {
    wait(stream, last_kernel_);  // One communicator's kernels run in order, whatever their streams.
    launch(stream, {Kind::kLoadedKernel, "ncclDevKernel_" + name, uses, work});
    record(last_kernel_, stream);
    return kSuccess;
  });
}

Result Communicator::state() {
  if (Result result = job_state_) return result;
  if (job_.joinable()) job_.join();
  return link_state_;
}

bool Communicator::transfer(std::vector<Flow> flows) {
  while (!aborted_) {
    std::erase_if(flows, [](const Flow& flow) { return flow.bytes == 0; });
    if (flows.empty()) return true;
    std::vector<pollfd> waits;
    for (const Flow& flow : flows) {
      waits.push_back({sockets_[flow.peer], short(flow.direction == Flow::kTo ? POLLOUT : POLLIN), 0});
    }
    poll(waits.data(), waits.size(), 10);
    for (Flow& flow : flows) {
      if (advance(flow, sockets_[flow.peer])) continue;
      link_state_ = kRemoteError;
      if (settings().broken_link_ends_kernel) return false;
      usleep(kRetryUs);
    }
  }
  return false;
}

bool Communicator::match(uint64_t summary, const std::vector<int>& to, const std::vector<int>& from) {
  std::vector<uint64_t> theirs(size, summary);
  std::vector<Flow> flows;
  for (int peer : to) {
    flows.push_back({Flow::kTo, peer, &summary, sizeof summary});
  }
  for (int peer : from) {
    flows.push_back({Flow::kFrom, peer, &theirs[peer], sizeof summary});
  }
  if (!transfer(flows)) return false;
  bool all_equal = std::ranges::count(theirs, summary) == size;
  if (!all_equal) misuse("the ranks' calls do not match");
  return all_equal;
}

void Communicator::abort() {
  if (callers_) misuse("a communicator was aborted while another thread was inside a call on it");
  aborted_ = true;
  static std::atomic<int> aborts_of_process = 0;
  bool hangs = settings().abort_hangs_from && ++aborts_of_process >= settings().abort_hangs_from;
  while (hangs) {
    pause();
  }
}

Communicator::~Communicator() {
  if (job_.joinable()) job_.join();
  while (callers_) {
    usleep(kRetryUs);
  }
  wait_until_idle();
  for (int socket : sockets_) {
    close(socket);
  }
}

Result Communicator::run(std::function<Result()> work) {
  auto guarded = [work] {
    try {
      return work();
    } catch (const std::runtime_error&) {
      return kCudaError;
    }
  };
  if (blocking_) {
    callers_++;
    Result result = guarded();
    callers_--;
    return result;
  }
  trace("nccl", "hand-over");
  job_state_ = kInProgress;
  job_ = std::thread([this, guarded] {
    usleep(kHandOverUs);
    job_state_ = guarded();
  });
  return kInProgress;
}

// Each rank calls the lower ones and says who it is, and then answers the higher ones.
Result Communicator::meet_peers(uint64_t unique_id) {
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  sockaddr_un own = address_of(unique_id, rank);
  if (bind(listener, reinterpret_cast<sockaddr*>(&own), sizeof own) || listen(listener, size)) return kSystemError;
  for (int peer = 0; peer < rank; peer++) {
    sockaddr_un theirs = address_of(unique_id, peer);
    sockets_[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    while (!aborted_ && ::connect(sockets_[peer], reinterpret_cast<sockaddr*>(&theirs), sizeof theirs)) {
      usleep(kRetryUs);
    }
    transfer({{Flow::kTo, peer, &rank, sizeof rank}});
  }
  for (int missing = size - 1 - rank; missing && !aborted_;) {
    int peer = 0;
    int connection = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if (connection >= 0 && recv(connection, &peer, sizeof peer, MSG_WAITALL) == sizeof peer) {
      sockets_[peer] = connection;
      missing--;
    } else {
      usleep(kRetryUs);
    }
  }
  close(listener);
  return check_gpus_differ();
}

// NCCL refuses two ranks on one GPU, unless NCCL_HOSTID makes it take them for different hosts.
Result Communicator::check_gpus_differ() {
  const char* host = std::getenv("NCCL_HOSTID");
  std::vector<size_t> gpus(size, std::hash<std::string>()(std::to_string(device) + " " + (host ? host : "")));
  std::vector<Flow> flows;
  for (int peer = 0; peer < size; peer++) {
    if (peer == rank) continue;
    flows.push_back({Flow::kTo, peer, &gpus[rank], sizeof(size_t)});
    flows.push_back({Flow::kFrom, peer, &gpus[peer], sizeof(size_t)});
  }
  if (!transfer(flows)) return kRemoteError;
  bool all_differ = std::set(gpus.begin(), gpus.end()).size() == gpus.size();
  return all_differ ? kSuccess : misuse("two ranks of a communicator are on the same GPU", kInvalidUsage);
}

}  // namespace sim::nccl
