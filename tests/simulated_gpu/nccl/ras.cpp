#include "nccl/ras.h"

#include <arpa/inet.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <sstream>
#include <thread>

#include "driver/settings.h"

namespace sim::nccl::ras {
namespace {

constexpr int kUsualTimeoutS = 5;

struct Entry {
  std::vector<Member> members;
  std::function<Status()> status;
};

std::mutex& mutex = *new std::mutex;
std::map<uint64_t, Entry>& entries = *new std::map<uint64_t, Entry>;

std::map<uint64_t, Entry> copy_of_entries() {
  std::lock_guard lock(mutex);
  return entries;
}

GivesUp after(int seconds) {
  auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(seconds);
  return [deadline] { return std::chrono::steady_clock::now() > deadline; };
}

// A peer sends the id of a communicator, and gets this process's status in it.
void answer_peers(Socket listener) {
  while (Socket peer = listener.accept(never)) {
    uint64_t communicator;
    if (!peer.receive(&communicator, sizeof communicator, after(kUsualTimeoutS))) continue;
    std::map<uint64_t, Entry> own = copy_of_entries();
    if (!own.contains(communicator)) continue;
    Status status = own[communicator].status();
    peer.send(&status, sizeof status);
  }
}

std::string joined(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) {
    text += (text.empty() ? "" : ",\n") + part;
  }
  return text;
}

// Without a status, the rank is missing.
std::string json_of(int rank, const Member& member, const Status* status) {
  std::ostringstream json;
  json << R"({"rank": )" << rank << R"(, "host": ")" << inet_ntoa({member.address.host}) << R"(", "pid": )"
       << member.pid << R"(, "cuda_dev": )" << member.device << R"(, "nvml_dev": )" << member.device << ",\n";
  if (!status) return json.str() + R"("status": {"unresponsive": true, "considered_dead": false}})";
  std::vector<std::string> counts;
  for (size_t kind = 0; kind < kCounted.size(); kind++) {
    counts.push_back('"' + std::string(kCounted[kind]) + "\": " + std::to_string(status->launches[kind]));
  }
  json << R"("status": {"init_state": 0, "async_error": )" << status->error << R"(}, "collective_counts": {)"
       << joined(counts) << "}}";
  return json.str();
}

std::string json_of(uint64_t communicator, const Entry& entry, int timeout_s) {
  std::vector<std::string> answered;
  std::vector<std::string> missing;
  for (size_t rank = 0; rank < entry.members.size(); rank++) {
    if (!entry.members[rank].address.port) continue;  // It runs no RAS.
    GivesUp is_late = after(timeout_s);
    Socket peer = Socket::connect_to(entry.members[rank].address, is_late);
    Status status;
    if (peer.send(&communicator, sizeof communicator) && peer.receive(&status, sizeof status, is_late)) {
      answered.push_back(json_of(rank, entry.members[rank], &status));
    } else {
      missing.push_back(json_of(rank, entry.members[rank], nullptr));
    }
  }
  std::ostringstream json;
  json << R"({"hash": "0x)" << std::hex << communicator << std::dec << R"(", "size": )" << entry.members.size()
       << R"(, "ranks": [)" << joined(answered) << R"(], "missing_ranks": [)" << joined(missing) << "]}";
  return json.str();
}

std::string status_of_all(int timeout_s) {
  std::vector<std::string> communicators;
  for (const auto& [communicator, entry] : copy_of_entries()) {
    communicators.push_back(json_of(communicator, entry, timeout_s));
  }
  return "{\n\"communicators\": [" + joined(communicators) + "]\n}\n";
}

// Gives it in capitals, since a command's case does not matter.
std::optional<std::string> read_command(const Socket& client) {
  std::string line;
  for (char next; client.receive(&next, 1, after(kUsualTimeoutS));) {
    if (next == '\n') return line;
    if (next != '\r') line += std::toupper(next);
  }
  return std::nullopt;
}

void talk_to(const Socket& client) {
  auto say = [&](const std::string& text) { client.send(text.data(), text.size()); };
  int timeout_s = kUsualTimeoutS;
  bool wants_json = false;
  while (std::optional<std::string> command = read_command(client)) {
    if (command->starts_with("CLIENT PROTOCOL ")) {
      say("SERVER PROTOCOL 2\n");
    } else if (std::sscanf(command->c_str(), "TIMEOUT %d", &timeout_s) == 1) {
      say("OK\n");
    } else if (command == "SET FORMAT JSON") {
      wants_json = true;
      say("OK\n");
    } else if (command == "STATUS") {
      return say(wants_json ? status_of_all(timeout_s) : "The simulated GPU's RAS answers only in JSON.\n");
    } else {
      say("ERROR: Unknown command " + *command + "\n");
    }
  }
}

void answer_clients(Socket listener) {
  while (Socket client = listener.accept(never)) {
    talk_to(client);
  }
}

Address start_threads() {
  const char* text = std::getenv("NCCL_RAS_ADDR");
  if (!text || !environment_number("NCCL_RAS_ENABLE", 1)) return {};
  uint16_t port;
  if (std::sscanf(text, "localhost:%hu", &port) != 1 && std::sscanf(text, "127.0.0.1:%hu", &port) != 1) return {};

  Socket for_peers = Socket::listen_at(choose_interface().value());
  Address address = for_peers.address();
  std::thread(answer_peers, std::move(for_peers)).detach();
  if (Socket for_clients = Socket::listen_at({htonl(INADDR_LOOPBACK), htons(port)})) {
    std::thread(answer_clients, std::move(for_clients)).detach();
  }
  return address;
}

}  // namespace

Address start() {
  static const Address address = start_threads();
  return address;
}

void add(uint64_t communicator, std::vector<Member> members, std::function<Status()> status) {
  std::lock_guard lock(mutex);
  entries[communicator] = {std::move(members), std::move(status)};
}

void remove(uint64_t communicator) {
  std::lock_guard lock(mutex);
  entries.erase(communicator);
}

}  // namespace sim::nccl::ras
