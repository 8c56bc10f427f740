// The context as C functions, which `site/simulated_cuda.py` calls through ctypes.
// Those that return text return an error's message, or null if all went well.

#include <unistd.h>

#include <atomic>
#include <exception>
#include <utility>

#include "driver/context.h"
#include "driver/records.h"
#include "driver/settings.h"

namespace {

template <class Call>
const char* error_of(Call call) {
  thread_local std::string message;
  try {
    call();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

extern "C" {

int sim_device_count() { return sim::device_count(); }
size_t sim_peak_bytes() { return sim::peak_bytes(); }

int sim_current_device() { return sim::current_device; }
int sim_exchange_device(int device) { return std::exchange(sim::current_device, device); }
int sim_current_stream() { return sim::current_stream; }
int sim_exchange_stream(int stream) { return std::exchange(sim::current_stream, stream); }

sim::Event* sim_create_event() { return new sim::Event; }
void sim_destroy_event(sim::Event* event) { delete event; }

const char* sim_record(sim::Event* event, int device, int stream) {
  return error_of([&] {
    sim::use_device(device);
    sim::record(*event, stream);
  });
}

const char* sim_wait(sim::Event* event, int stream) {
  return error_of([&] { sim::wait(stream, *event); });
}

const char* sim_query(sim::Event* event, bool* is_over) {
  return error_of([&] { *is_over = sim::query(*event); });
}

const char* sim_time_of(sim::Event* event, double* seconds) {
  return error_of([&] { *seconds = sim::time_of(*event); });
}

const char* sim_synchronize_event(sim::Event* event) {
  return error_of([&] { sim::synchronize(*event); });
}

const char* sim_synchronize_device(int device) {
  return error_of([&] {
    sim::use_device(device);
    sim::synchronize_device();
  });
}

const char* sim_sleep(int microseconds) {
  return error_of([&] {
    sim::launch(sim::current_stream, {sim::Kind::kKernel, "spin_kernel", {}, [=] { usleep(microseconds); }});
  });
}

int sim_has_stream_writes() { return sim::settings().stream_writes; }

const char* sim_write_value(int stream, uint32_t* address, uint32_t value) {
  auto write = [=] { std::atomic_ref(*address).store(value); };
  return error_of([&] { sim::launch(stream, {sim::Kind::kWrite, "cuStreamWriteValue32", {}, write}); });
}

void sim_start_trace() { sim::start_trace(); }

const char* sim_stop_trace() {
  thread_local std::string lines;
  lines = sim::stop_trace();
  return lines.c_str();
}
}
