// A communicator: one Unix socket to each other rank. As in NCCL, a small send is buffered and a large one blocks.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "driver/context.h"

namespace sim::nccl {

// The values of ncclResult_t.
enum Result {
  kSuccess,
  kCudaError,
  kSystemError,
  kInternalError,
  kInvalidArgument,
  kInvalidUsage,
  kRemoteError,
  kInProgress
};

// Bytes on their way to a rank or from it.
struct Flow {
  enum Direction { kTo, kFrom } direction;
  int peer;
  const void* start;
  size_t bytes;
};

class Communicator {
 public:
  Communicator(int size, int rank, bool blocking);

  const int size;
  const int rank;
  const int device = current_device;

  // These two do their work at once if the communicator is blocking. Otherwise they hand it to a new thread and return
  // kInProgress, and the caller has to poll `state`.
  Result connect(uint64_t unique_id);
  Result enqueue(int stream, const std::string& name, std::vector<Use> uses, std::function<void()> kernel);

  Result state();

  // For kernels. Like a real one it spins until its peers act, and it returns false if it was cut short.
  bool transfer(std::vector<Flow> flows);

  // For kernels: sends a summary of the call to some ranks and checks that of others. A difference is a finding.
  bool match(uint64_t summary, const std::vector<int>& to, const std::vector<int>& from);

  // Makes its kernels give up.
  void abort();

  // Freeing a communicator's memory waits for the whole device, and so for the kernels of other communicators too.
  ~Communicator();

 private:
  Result run(std::function<Result()> work);
  Result meet_peers(uint64_t unique_id);
  Result check_gpus_differ();

  const bool blocking_;
  std::vector<int> sockets_;
  std::thread job_;
  std::atomic<Result> job_state_ = kSuccess;
  std::atomic<Result> link_state_ = kSuccess;
  std::atomic<bool> aborted_ = false;
  std::atomic<int> callers_ = 0;
  Event last_kernel_;
};

}  // namespace sim::nccl
