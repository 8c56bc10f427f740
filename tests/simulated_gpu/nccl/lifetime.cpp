// The functions of libnccl that make, question and end communicators. Their signatures are those of nccl.h.

#include <sys/random.h>

#include <cstring>

#include "driver/records.h"
#include "nccl/communicator.h"

using namespace sim::nccl;

namespace {

constexpr int kVersion = 22809;
constexpr size_t kUniqueIdBytes = 128;
constexpr unsigned kConfigMagic = 0xcafebeef;

// The first fields of ncclConfig_t. Any value of `blocking` but 0, such as "not set", means blocking.
struct Config {
  size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
};

}  // namespace

extern "C" {

Result ncclGetVersion(int* version) {
  *version = kVersion;
  return kSuccess;
}

const char* ncclGetErrorString(Result result) {
  switch (result) {
    case kCudaError:
      return "unhandled cuda error";
    case kInvalidArgument:
      return "invalid argument";
    case kInvalidUsage:
      return "invalid usage";
    case kRemoteError:
      return "remote process exited or there was a network error";
    default:
      return "unhandled system error";
  }
}

const char* ncclGetLastError(Communicator*) { return ""; }

Result ncclGetUniqueId(char* id) {
  std::memset(id, 0, kUniqueIdBytes);
  return getrandom(id, sizeof(uint64_t), 0) == sizeof(uint64_t) ? kSuccess : kSystemError;
}

Result ncclCommInitRankScalable(Communicator** made, int size, int rank, int, const uint64_t* id, Config* config) {
  if (config && config->magic != kConfigMagic) return kInvalidArgument;
  *made = new Communicator(size, rank, !config || config->blocking != 0);
  return (*made)->connect(*id);
}

Result ncclCommGetAsyncError(Communicator* communicator, Result* state) {
  sim::trace("nccl", "poll");
  *state = communicator->state();
  return kSuccess;
}

Result ncclCommCount(Communicator* communicator, int* size) {
  *size = communicator->size;
  return kSuccess;
}

Result ncclCommUserRank(Communicator* communicator, int* rank) {
  *rank = communicator->rank;
  return kSuccess;
}

// As in NCCL, this one fails if the communicator is not ready.
Result ncclCommCuDevice(Communicator* communicator, int* device) {
  *device = communicator->device;
  Result state = communicator->state();
  return state == kInProgress ? kInvalidArgument : state;
}

Result ncclCommDestroy(Communicator* communicator) {
  delete communicator;
  return kSuccess;
}

Result ncclCommAbort(Communicator* communicator) {
  communicator->abort();
  return ncclCommDestroy(communicator);
}
}
