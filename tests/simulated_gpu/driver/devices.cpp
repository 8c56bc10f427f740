#include "driver/devices.h"

#include <unistd.h>

#include <atomic>
#include <sstream>
#include <vector>

#include "driver/errors.h"
#include "driver/records.h"
#include "driver/settings.h"

namespace sim {
namespace {

std::atomic<pid_t> process_of_driver = 0;
std::atomic<uint64_t> contexts = 0;  // A bit for each device.
thread_local int device_of_thread = 0;

std::vector<int> find_visible() {
  std::vector<int> visible;
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!chosen) {
    for (int number = 0; number < installed_gpus(); number++) {
      visible.push_back(number);
    }
    return visible;
  }
  std::istringstream list(chosen);
  for (int number; list >> number && 0 <= number && number < installed_gpus(); list.ignore()) {
    visible.push_back(number);
  }
  return visible;
}

const std::vector<int>& visible() {
  static const auto& found = *new std::vector<int>(find_visible());
  return found;
}

}  // namespace

void start_driver() {
  if (visible().empty()) throw Error(cudaErrorNoDevice);
  if (!process_of_driver) process_of_driver = getpid();
  if (process_of_driver != getpid()) throw Error(cudaErrorInitializationError);
}

int device_count() {
  start_driver();
  return visible().size();
}

int physical_number_of(int device) {
  if (device < 0 || device >= device_count()) throw Error(cudaErrorInvalidDevice);
  return visible()[device];
}

int current_device() { return device_of_thread; }

void set_device(int device) {
  use_device(device);
  device_of_thread = device;
}

void use_device(int device) {
  physical_number_of(device);
  uint64_t bit = uint64_t(1) << device;
  uint64_t before = contexts.fetch_or(bit);
  if (before && !(before & bit)) report_finding("SECOND GPU: cuda:" + std::to_string(device) + " was touched too");
}

bool has_context(int device) { return contexts >> device & 1; }

int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return 9;
    case cudaDevAttrMultiProcessorCount:
      return 132;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrClockRate:
      return kCyclesPerMicrosecond * 1000;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCanUseHostPointerForRegisteredMem:
      return 1;
    default:
      return 0;
  }
}

}  // namespace sim
