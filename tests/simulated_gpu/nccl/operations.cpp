// The functions of libnccl that move data. Their signatures are those of nccl.h.

#include <bit>
#include <cstring>

#include "driver/records.h"
#include "driver/settings.h"
#include "nccl/communicator.h"

using namespace sim::nccl;

namespace {

template <class Number>
void add(char* sums, const char* terms, size_t bytes) {
  for (size_t index = 0; index < bytes / sizeof(Number); index++) {
    reinterpret_cast<Number*>(sums)[index] += reinterpret_cast<const Number*>(terms)[index];
  }
}

// The upper half of a float. Sums are rounded to the nearest, and ties to even.
struct BFloat16 {
  uint16_t bits;

  float value() const { return std::bit_cast<float>(uint32_t(bits) << 16); }

  void operator+=(BFloat16 other) {
    auto sum = std::bit_cast<uint32_t>(value() + other.value());
    bits = (sum + 0x7fff + (sum >> 16 & 1)) >> 16;
  }
};

struct Type {
  size_t bytes;
  void (*add)(char*, const char*, size_t);
};

template <class Number>
constexpr Type type_of = {sizeof(Number), add<Number>};

// In the order of ncclDataType_t.
constexpr Type kTypes[] = {type_of<int8_t>,  type_of<uint8_t>,  type_of<int32_t>,  type_of<uint32_t>,
                           type_of<int64_t>, type_of<uint64_t>, type_of<_Float16>, type_of<float>,
                           type_of<double>,  type_of<BFloat16>};

constexpr int kSum = 0;
constexpr int kNoReduction = -1;

int number_of(void* stream) { return int(reinterpret_cast<intptr_t>(stream)); }

void spoil(void* output, size_t bytes) { std::memset(output, sim::settings().garbage, bytes); }

// Every collective runs the same way: each rank gets all ranks' inputs, end to end or summed, and keeps a stretch.
struct Collective {
  std::string name;
  int type;
  int reduction = kNoReduction;
  int root = 0;
  const void* input;  // Null on a rank that gives nothing.
  size_t input_count;
  void* output;  // Null on a rank that keeps nothing.
  size_t output_count;
  size_t output_offset = 0;  // Like the counts, in elements.

  size_t bytes(size_t count) const { return count * kTypes[type].bytes; }

  Result enqueue(Communicator* communicator, void* stream) const {
    if (reduction > kSum) {
      sim::report_finding("NCCL: the simulated GPU has no reduction but the sum");
      return kInvalidArgument;
    }
    std::vector<sim::Use> uses;
    if (input) uses.push_back({input, bytes(input_count), false});
    if (output) uses.push_back({output, bytes(output_count), true});
    return communicator->enqueue(number_of(stream), name, uses, [*this, communicator] { run(*communicator); });
  }

  void run(Communicator& communicator) const {
    size_t share = bytes(input_count);
    std::vector<char> inputs(share * communicator.size);
    auto input_of = [&](int rank) { return inputs.data() + share * rank; };
    if (input) std::memcpy(input_of(communicator.rank), input, share);

    std::vector<int> peers;
    std::vector<Flow> flows;
    for (int peer = 0; peer < communicator.size; peer++) {
      if (peer == communicator.rank) continue;
      peers.push_back(peer);
      flows.push_back({Flow::kTo, peer, input_of(communicator.rank), share});
      flows.push_back({Flow::kFrom, peer, input_of(peer), share});
    }
    uint64_t summary = std::hash<std::string>()(name) ^ (share << 16 | type << 8 | root);
    bool is_whole = communicator.match(summary, peers, peers) && communicator.transfer(flows);

    if (!output) return;
    if (!is_whole) return spoil(output, bytes(output_count));
    for (int rank = 1; reduction == kSum && rank < communicator.size; rank++) {
      kTypes[type].add(input_of(0), input_of(rank), share);
    }
    std::memcpy(output, inputs.data() + bytes(output_offset), bytes(output_count));
  }
};

}  // namespace

extern "C" {

Result ncclSend(const void* input, size_t count, int type, int peer, Communicator* communicator, void* stream) {
  size_t bytes = count * kTypes[type].bytes;
  return communicator->enqueue(number_of(stream), "SendRecv", {{input, bytes, false}}, [=] {
    if (communicator->match(bytes, {peer}, {})) communicator->transfer({{Flow::kTo, peer, input, bytes}});
  });
}

Result ncclRecv(void* output, size_t count, int type, int peer, Communicator* communicator, void* stream) {
  size_t bytes = count * kTypes[type].bytes;
  return communicator->enqueue(number_of(stream), "SendRecv", {{output, bytes, true}}, [=] {
    bool is_whole =
        communicator->match(bytes, {}, {peer}) && communicator->transfer({{Flow::kFrom, peer, output, bytes}});
    if (!is_whole) spoil(output, bytes);
  });
}

Result ncclAllReduce(const void* input, void* output, size_t count, int type, int reduction, Communicator* communicator,
                     void* stream) {
  Collective collective{.name = "AllReduce",
                        .type = type,
                        .reduction = reduction,
                        .input = input,
                        .input_count = count,
                        .output = output,
                        .output_count = count};
  return collective.enqueue(communicator, stream);
}

Result ncclReduce(const void* input, void* output, size_t count, int type, int reduction, int root,
                  Communicator* communicator, void* stream) {
  Collective collective{.name = "Reduce",
                        .type = type,
                        .reduction = reduction,
                        .root = root,
                        .input = input,
                        .input_count = count,
                        .output = communicator->rank == root ? output : nullptr,
                        .output_count = count};
  return collective.enqueue(communicator, stream);
}

Result ncclReduceScatter(const void* input, void* output, size_t count, int type, int reduction,
                         Communicator* communicator, void* stream) {
  Collective collective{.name = "ReduceScatter",
                        .type = type,
                        .reduction = reduction,
                        .input = input,
                        .input_count = count * communicator->size,
                        .output = output,
                        .output_count = count,
                        .output_offset = count * communicator->rank};
  return collective.enqueue(communicator, stream);
}

Result ncclBroadcast(const void* input, void* output, size_t count, int type, int root, Communicator* communicator,
                     void* stream) {
  Collective collective{.name = "Broadcast",
                        .type = type,
                        .root = root,
                        .input = communicator->rank == root ? input : nullptr,
                        .input_count = count,
                        .output = output,
                        .output_count = count,
                        .output_offset = count * root};
  return collective.enqueue(communicator, stream);
}

Result ncclAllGather(const void* input, void* output, size_t count, int type, Communicator* communicator,
                     void* stream) {
  Collective collective{.name = "AllGather",
                        .type = type,
                        .input = input,
                        .input_count = count,
                        .output = output,
                        .output_count = count * communicator->size};
  return collective.enqueue(communicator, stream);
}
}
