#include "driver/capture.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "driver/errors.h"

namespace sim {
namespace {

struct Captures {
  std::mutex mutex;
  std::map<int, std::shared_ptr<Graph>> by_stream;
  uint64_t begun = 0;
};

// Never destroyed: other threads may still launch kernels while the process exits.
Captures& captures = *new Captures;

bool is_under_way(const std::shared_ptr<Graph>& graph) {
  return std::ranges::any_of(captures.by_stream, [&](const auto& entry) { return entry.second == graph; });
}

}  // namespace

void begin_capture(int stream) {
  std::lock_guard lock(captures.mutex);
  if (stream == 0 || captures.by_stream.contains(stream)) throw Error(cudaErrorStreamCaptureUnsupported);
  captures.by_stream[stream] = std::make_shared<Graph>();
  captures.by_stream[stream]->id = ++captures.begun;
}

void join_capture(int stream, const std::shared_ptr<Graph>& graph) {
  std::lock_guard lock(captures.mutex);
  if (!is_under_way(graph)) throw Error(cudaErrorCapturedEvent);
  captures.by_stream[stream] = graph;
}

std::shared_ptr<Graph> end_capture(int stream) {
  std::shared_ptr<Graph> graph = capture_of(stream);
  if (!graph) throw Error(cudaErrorIllegalState);
  std::lock_guard lock(captures.mutex);
  std::erase_if(captures.by_stream, [&](const auto& entry) { return entry.second == graph; });
  return graph;
}

std::shared_ptr<Graph> capture_of(int stream) {
  std::lock_guard lock(captures.mutex);
  auto found = captures.by_stream.find(stream);
  return found == captures.by_stream.end() ? nullptr : found->second;
}

}  // namespace sim
