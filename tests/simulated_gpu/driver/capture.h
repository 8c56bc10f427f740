// Stream capture. What a capturing stream is given goes into a graph, and runs each time that the graph is launched.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace sim {

// Its nodes run one after another, in the order of their capture, though it may have had several streams.
struct Graph {
  uint64_t id;
  std::vector<std::function<void(int stream)>> nodes;  // Each queues its work on the stream of the launch.
  std::vector<std::shared_ptr<void>> retained;
  std::shared_ptr<Graph> self;  // While the program has a handle to it.
};

void begin_capture(int stream);

// A stream joins a capture by waiting for one of its events.
void join_capture(int stream, const std::shared_ptr<Graph>& graph);

// Ends it for all streams that have joined.
std::shared_ptr<Graph> end_capture(int stream);

// Null if the stream is not capturing.
std::shared_ptr<Graph> capture_of(int stream);

}  // namespace sim
