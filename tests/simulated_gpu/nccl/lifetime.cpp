// The functions of libnccl that make, question and end communicators. Their signatures are those of nccl.h.

#include "nccl/communicator.h"

using namespace sim::nccl;

extern "C" {

extern const int sim_nccl_version;  // `gaps.py` takes it from torch's requirements.

Result ncclGetVersion(int* version) {
  *version = sim_nccl_version;
  return kSuccess;
}

const char* ncclGetErrorString(Result result) {
  switch (result) {
    case kSuccess:
      return "no error";
    case kCudaError:
      return "unhandled cuda error";
    case kInternalError:
      return "internal error";
    case kInvalidArgument:
      return "invalid argument";
    case kInvalidUsage:
      return "invalid usage";
    case kRemoteError:
      return "remote process exited or there was a network error";
    case kInProgress:
      return "NCCL operation in progress";
    default:
      return "unhandled system error";
  }
}

const char* ncclGetLastError(Communicator*) { return ""; }

Result ncclGetUniqueId(UniqueId* id) { return start_root(id); }

Result ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank, const Config* config) {
  if (rank < 0 || rank >= size || (config && config->magic != kConfigMagic)) return kInvalidArgument;
  Config chosen = config ? *config : Config();
  auto is_refused = [](int ctas) { return ctas != kNotSet && ctas <= 0; };
  if (is_refused(chosen.min_ctas) || is_refused(chosen.max_ctas)) return kInvalidArgument;
  if (chosen.max_ctas != kNotSet && chosen.min_ctas > chosen.max_ctas) return kInvalidArgument;
  *made = new Communicator(id.number, size, rank, chosen);
  return (*made)->initialize(id);
}

Result ncclCommInitRank(Communicator** made, int size, UniqueId id, int rank) {
  return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

Result ncclCommInitRankScalable(Communicator** made, int size, int rank, int, const UniqueId* ids,
                                const Config* config) {
  return ncclCommInitRankConfig(made, size, ids[0], rank, config);
}

Result ncclCommSplit(Communicator* parent, int color, int key, Communicator** made, const Config* config) {
  return parent->split(color, key, config, made);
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

// Registering memory only saves NCCL a copy.
Result ncclCommRegister(Communicator*, void* start, size_t, void** handle) {
  *handle = start;
  return kSuccess;
}

Result ncclCommDeregister(Communicator*, void*) { return kSuccess; }

Result ncclCommFinalize(Communicator* communicator) { return communicator ? communicator->finalize() : kSuccess; }
Result ncclCommDestroy(Communicator* communicator) { return communicator ? communicator->destroy() : kSuccess; }

Result ncclCommRevoke(Communicator* communicator, int) {
  if (communicator) communicator->revoke();
  return kSuccess;
}

Result ncclCommAbort(Communicator* communicator) {
  if (communicator) communicator->abort();
  return kSuccess;
}
}
