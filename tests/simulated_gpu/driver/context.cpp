#include "driver/context.h"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <stdexcept>
#include <thread>

#include "driver/records.h"
#include "driver/settings.h"

namespace sim {

thread_local int current_device = 0;
thread_local int current_stream = 0;

namespace {

using Lock = std::unique_lock<std::mutex>;

struct Stream {
  std::deque<std::function<void()>> queue;
  std::condition_variable has_work;
  bool has_thread = false;
  Clock clock{};  // What will be over once all that is queued here is.
  uint64_t done = 0;
};

struct Context {
  std::mutex driver_lock;  // The real driver's, as far as it is modelled. It is taken before `mutex`.
  std::mutex mutex;        // Guards all below.
  std::condition_variable progress;
  Stream streams[kStreams];
  Clock host_clock{};  // What the host has waited for.
  Memory memory;
  std::set<std::string> loaded_kernels;
  std::string fault;
  pid_t process = 0;
  int device = -1;
};

// Never destroyed: the streams' threads may still run while the process exits.
Context& context = *new Context;

double now_s() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void raise_fault() {
  if (!context.fault.empty()) throw std::runtime_error(context.fault);
}

void start(int device) {
  if (context.process && context.process != getpid()) {
    throw std::runtime_error("Cannot re-initialize CUDA in forked subprocess");
  }
  if (!context.process) {
    context.process = getpid();
    context.device = device;
  }
  if (device != context.device) report_finding("SECOND GPU: cuda:" + std::to_string(device) + " was touched too");
}

// A call into the driver. Under SIM_DRIVER_LOCK it waits for as long as another such call is blocked.
struct DriverCall {
  Lock driver = settings().driver_lock ? Lock(context.driver_lock) : Lock();
  Lock lock{context.mutex};

  DriverCall() { raise_fault(); }
};

void serve(Stream& stream) {
  Lock lock(context.mutex);
  while (true) {
    stream.has_work.wait(lock, [&] { return !stream.queue.empty(); });
    std::function<void()> work = std::move(stream.queue.front());
    stream.queue.pop_front();
    bool is_healthy = context.fault.empty();
    lock.unlock();
    std::string error;
    try {
      if (is_healthy) work();
    } catch (const std::exception& thrown) {
      error = thrown.what();
    }
    work = nullptr;  // What it owns may call back into the context as it is destroyed.
    lock.lock();
    if (!error.empty() && context.fault.empty()) {
      context.fault = "CUDA error: device-side assert triggered: " + error.substr(0, error.find('\n'));
      report_finding(context.fault);
    }
    stream.done++;
    context.progress.notify_all();
  }
}

void enqueue(int number, std::function<void()> work) {
  start(context.process ? context.device : current_device);
  Stream& stream = context.streams[number];
  merge(stream.clock, context.host_clock);
  stream.clock[number]++;
  stream.queue.push_back(std::move(work));
  if (!stream.has_thread) {
    stream.has_thread = true;
    std::thread(serve, std::ref(stream)).detach();
  }
  stream.has_work.notify_one();
}

bool is_over(const Clock& clock) {
  for (int number = 0; number < kStreams; number++) {
    if (context.streams[number].done < clock[number]) return false;
  }
  return true;
}

void await(Lock& lock, const Clock& clock) {
  context.progress.wait(lock, [&] { return is_over(clock) || !context.fault.empty(); });
}

// The clock is a copy, because the stream or event that it came from may move on during the wait.
void await_on_host(Lock& lock, Clock clock) {
  await(lock, clock);
  merge(context.host_clock, clock);
  raise_fault();
}

Clock all_queued() {
  Clock clock{};
  for (const Stream& stream : context.streams) {
    merge(clock, stream.clock);
  }
  return clock;
}

const char* category_of(Kind kind) {
  if (kind == Kind::kWrite) return "cuda_driver";
  return kind == Kind::kCopy ? "gpu_memcpy" : "kernel";
}

Clock known_to(int stream) {
  Clock clock = context.streams[stream].clock;
  merge(clock, context.host_clock);
  return clock;
}

}  // namespace

void launch(int stream, Launch launch) {
  trace(category_of(launch.kind), launch.name, stream);
  DriverCall call;
  if (launch.kind == Kind::kKernel && settings().lazy_loading && context.loaded_kernels.insert(launch.name).second) {
    await(call.lock, all_queued());
  }
  context.progress.wait(call.lock, [&] {
    return context.streams[stream].queue.size() < settings().queue_depth || !context.fault.empty();
  });
  Clock known = known_to(stream);
  std::vector<std::shared_ptr<Block>> blocks;
  for (const Use& use : launch.uses) {
    if (auto block = use.bytes ? context.memory.find(use.start) : nullptr) {
      Memory::check_for_races(*block, {use, stream, known[stream] + 1, launch.name}, known, context.host_clock);
      blocks.push_back(block);
    }
  }
  enqueue(stream, [work = std::move(launch.work), blocks] {
    if (settings().kernel_delay_us) usleep(settings().kernel_delay_us);
    work();
  });
}

void record(Event& event, int stream) {
  DriverCall call;
  event.fired_at_s = std::make_shared<double>(0);
  enqueue(stream, [fired_at_s = event.fired_at_s] {
    Lock lock(context.mutex);
    *fired_at_s = now_s();
  });
  event.stream = stream;
  event.clock = context.streams[stream].clock;
}

void wait(int stream, const Event& event) {
  DriverCall call;
  if (event.stream < 0 || event.stream == stream) return;
  trace("cuda_runtime", "cudaStreamWaitEvent", stream);
  enqueue(stream, [clock = event.clock] {
    Lock lock(context.mutex);
    await(lock, clock);
  });
  merge(context.streams[stream].clock, event.clock);
}

bool query(const Event& event) {
  trace("cuda_runtime", "cudaEventQuery");
  DriverCall call;
  if (!is_over(event.clock)) return false;
  merge(context.host_clock, event.clock);
  return true;
}

double time_of(const Event& event) {
  trace("cuda_runtime", "cudaEventElapsedTime");
  DriverCall call;
  return event.fired_at_s ? *event.fired_at_s : 0;
}

void synchronize(const Event& event) {
  trace("cuda_runtime", "cudaEventSynchronize");
  Lock lock(context.mutex);
  await_on_host(lock, event.clock);
}

void synchronize_stream(int stream) {
  trace("cuda_runtime", "cudaStreamSynchronize", stream);
  Lock lock(context.mutex);
  await_on_host(lock, context.streams[stream].clock);
}

void synchronize_device() {
  trace("cuda_runtime", "cudaDeviceSynchronize");
  Lock lock(context.mutex);
  await_on_host(lock, all_queued());
}

void wait_until_idle() {
  Lock lock(context.mutex);
  context.progress.wait(lock, [clock = all_queued()] { return is_over(clock); });
}

void* allocate(size_t bytes) {
  Lock lock(context.mutex);
  start(current_device);
  return bytes ? context.memory.allocate(bytes, current_stream) : nullptr;
}

// Torch's allocator hands a freed block out again on the stream that allocated it, as soon as the streams named by
// `record_stream` have got to where they are now.
void release(void* start) {
  Lock lock(context.mutex);
  auto block = context.memory.find(start);
  if (!block) return;
  Clock known = context.fault.empty() ? known_to(block->stream) : all_queued();  // After a fault nothing runs.
  for (int stream : block->recorded_streams) {
    merge(known, known_to(stream));
  }
  context.memory.free(*block, known);
}

void record_stream(const void* address, int stream) {
  Lock lock(context.mutex);
  if (auto block = context.memory.find(address)) block->recorded_streams.insert(stream);
}

bool is_device_memory(const void* start, size_t bytes) {
  Lock lock(context.mutex);
  auto block = context.memory.find(start);
  return !bytes || (block && static_cast<const char*>(start) + bytes <= block->start.get() + block->bytes);
}

size_t peak_bytes() {
  Lock lock(context.mutex);
  return context.memory.peak_bytes();
}

void use_device(int device) {
  Lock lock(context.mutex);
  start(device);
}

}  // namespace sim
