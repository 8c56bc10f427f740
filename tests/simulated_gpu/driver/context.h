// A process's GPU: streams, events and allocations. Each stream is a thread that works through a queue.
//
// Every function may be called from any thread. After a kernel has thrown, which stands for a device-side assert, no
// more kernels run, and all that a real driver would refuse throws std::runtime_error.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "driver/clock.h"
#include "driver/memory.h"

namespace sim {

extern thread_local int current_device;
extern thread_local int current_stream;

enum class Kind {
  kKernel,  // Its first launch loads it, which waits for the whole device.
  kLoadedKernel,
  kCopy,
  kWrite,  // Of one number, by the stream itself.
};

struct Launch {
  Kind kind;
  std::string name;
  std::vector<Use> uses;
  std::function<void()> work;
};

struct Event {
  int stream = -1;  // Until it is recorded.
  Clock clock{};
  std::shared_ptr<double> fired_at_s;
};

void launch(int stream, Launch launch);

void record(Event& event, int stream);
void wait(int stream, const Event& event);
bool query(const Event& event);

// Seconds on a steady clock, or 0 if it has not fired.
double time_of(const Event& event);

void synchronize(const Event& event);
void synchronize_stream(int stream);
void synchronize_device();

// As the driver waits for its own ends, such as freeing memory. The program may conclude nothing from it.
void wait_until_idle();

void* allocate(size_t bytes);
void release(void* start);
void record_stream(const void* address, int stream);
bool is_device_memory(const void* start, size_t bytes);
size_t peak_bytes();

// A rank has one GPU, so touching a second is a finding: on real hardware it costs a context on another rank's.
void use_device(int device);

}  // namespace sim
