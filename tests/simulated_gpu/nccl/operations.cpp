// The functions of libnccl that move data. Their signatures are those of nccl.h.

#include <cstring>
#include <map>
#include <mutex>

#include "nccl/groups.h"

using namespace sim::nccl;

namespace {

constexpr int kScalarOnDevice = 0;

// The factors of the premultiplied sums that exist, by the numbers of those reductions.
struct Factors {
  std::mutex mutex;
  std::map<int, std::shared_ptr<const void>> by_reduction;
  int next = kFirstPremultipliedSum;
};

Factors& factors = *new Factors;

bool has_rank(const Communicator* communicator, int rank) { return 0 <= rank && rank < communicator->size; }

Result collect(Communicator* communicator, void* stream, Collective collective) {
  const Type* type = type_numbered(collective.type);
  if (!type || (collective.reduction != kNoReduction && !type->combine)) return misuse("a call has a bad data type");
  if (!has_rank(communicator, collective.only_giver.value_or(collective.only_taker.value_or(0)))) {
    return misuse("a root is not a rank of its communicator");
  }
  if (collective.reduction >= kFirstPremultipliedSum) {
    std::lock_guard lock(factors.mutex);
    auto found = factors.by_reduction.find(collective.reduction);
    if (found == factors.by_reduction.end()) return misuse("a call has a bad reduction");
    collective.factor = found->second;
  }
  return submit(communicator, stream, collective);
}

// The sends and receives that one call stands for.
class Messages {
 public:
  Messages(Communicator* communicator, size_t count, int type)
      : communicator_(communicator), type_(type_numbered(type)), bytes_(type_ ? count * type_->bytes : 0) {}

  Messages& with(Flow::Direction direction, int peer, const void* start) {
    flows_.push_back({direction, peer, start, bytes_});
    return *this;
  }

  // The memory has a stretch for each rank.
  Messages& with_all(Flow::Direction direction, const void* start) {
    for (int peer = 0; peer < communicator_->size; peer++) {
      with(direction, peer, static_cast<const char*>(start) + bytes_ * peer);
    }
    return *this;
  }

  Result on(void* stream) const {
    if (!type_) return misuse("a call has a bad data type");
    for (const Flow& flow : flows_) {
      if (!has_rank(communicator_, flow.peer)) return misuse("a peer is not a rank of its communicator");
    }
    return submit(communicator_, stream, flows_);
  }

 private:
  Communicator* communicator_;
  const Type* type_;
  size_t bytes_;
  std::vector<Flow> flows_;
};

}  // namespace

extern "C" {

Result ncclSend(const void* input, size_t count, int type, int peer, Communicator* communicator, void* stream) {
  return Messages(communicator, count, type).with(Flow::kTo, peer, input).on(stream);
}

Result ncclRecv(void* output, size_t count, int type, int peer, Communicator* communicator, void* stream) {
  return Messages(communicator, count, type).with(Flow::kFrom, peer, output).on(stream);
}

Result ncclAlltoAll(const void* input, void* output, size_t count, int type, Communicator* communicator, void* stream) {
  return Messages(communicator, count, type).with_all(Flow::kTo, input).with_all(Flow::kFrom, output).on(stream);
}

Result ncclGather(const void* input, void* output, size_t count, int type, int root, Communicator* communicator,
                  void* stream) {
  Messages messages(communicator, count, type);
  if (communicator->rank == root) messages.with_all(Flow::kFrom, output);
  return messages.with(Flow::kTo, root, input).on(stream);
}

Result ncclScatter(const void* input, void* output, size_t count, int type, int root, Communicator* communicator,
                   void* stream) {
  Messages messages(communicator, count, type);
  if (communicator->rank == root) messages.with_all(Flow::kTo, input);
  return messages.with(Flow::kFrom, root, output).on(stream);
}

Result ncclAllReduce(const void* input, void* output, size_t count, int type, int reduction, Communicator* communicator,
                     void* stream) {
  return collect(communicator, stream, {"AllReduce", type, count, input, output, reduction});
}

Result ncclReduce(const void* input, void* output, size_t count, int type, int reduction, int root,
                  Communicator* communicator, void* stream) {
  Collective collective{"Reduce", type, count, input, output, reduction};
  collective.only_taker = root;
  return collect(communicator, stream, collective);
}

Result ncclReduceScatter(const void* input, void* output, size_t count, int type, int reduction,
                         Communicator* communicator, void* stream) {
  Collective collective{"ReduceScatter", type, count, input, output, reduction};
  collective.scatters = true;
  return collect(communicator, stream, collective);
}

Result ncclBroadcast(const void* input, void* output, size_t count, int type, int root, Communicator* communicator,
                     void* stream) {
  Collective collective{"Broadcast", type, count, input, output};
  collective.only_giver = root;
  return collect(communicator, stream, collective);
}

Result ncclBcast(void* data, size_t count, int type, int root, Communicator* communicator, void* stream) {
  return ncclBroadcast(data, data, count, type, root, communicator, stream);
}

Result ncclAllGather(const void* input, void* output, size_t count, int type, Communicator* communicator,
                     void* stream) {
  return collect(communicator, stream, {"AllGather", type, count, input, output});
}

// A factor on the device is read when the kernel runs, and one on the host now.
Result ncclRedOpCreatePreMulSum(int* reduction, const void* factor, int type, int residence, Communicator*) {
  if (!type_numbered(type)) return misuse("a call has a bad data type");
  auto copy = std::make_shared<uint64_t>();
  if (residence != kScalarOnDevice) std::memcpy(copy.get(), factor, type_numbered(type)->bytes);
  std::lock_guard lock(factors.mutex);
  *reduction = factors.next++;
  factors.by_reduction[*reduction] = {copy, residence == kScalarOnDevice ? factor : copy.get()};
  return kSuccess;
}

Result ncclRedOpDestroy(int reduction, Communicator*) {
  std::lock_guard lock(factors.mutex);
  return factors.by_reduction.erase(reduction) ? kSuccess : kInvalidArgument;
}
}
