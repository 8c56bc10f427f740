// The functions of libcudart for devices, versions and errors.

#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <utility>

#include "cudart/calls.h"
#include "driver/settings.h"

using sim::runtime::call;
using sim::runtime::last_error;

namespace {

void missing_driver_function() { sim_unsupported("such function of libcuda"); }

}  // namespace

cudaError_t cudaDriverGetVersion(int* version) {
  *version = sim::kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

// Torch looks up many more functions than it goes on to call, and insists on getting them all.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  *function = found ? found : reinterpret_cast<void*>(missing_driver_function);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return sim::has_failed() ? cudaErrorAssert : last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t code) { return sim::describe(code); }
const char* cudaGetErrorName(cudaError_t code) { return code == cudaErrorAssert ? "cudaErrorAssert" : "cudaError"; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return call([&] { *count = sim::device_count(); });
}

cudaError_t cudaGetDevice(int* device) {
  return call([&] { *device = sim::current_device(); });
}

cudaError_t cudaSetDevice(int device) {
  return call([&] { sim::set_device(device); });
}

cudaError_t cudaDeviceSynchronize() { return call(sim::synchronize_device); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return call([&] { *value = sim::device_attribute(attribute); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return call([&] {
    *properties = {};
    std::strcpy(properties->name, sim::kDeviceName);
    properties->pciBusID = sim::physical_number_of(device);
    properties->uuid.bytes[0] = 1 + sim::physical_number_of(device);
    properties->totalGlobalMem = sim::settings().memory_bytes;
    properties->major = sim::device_attribute(cudaDevAttrComputeCapabilityMajor);
    properties->multiProcessorCount = sim::device_attribute(cudaDevAttrMultiProcessorCount);
    properties->warpSize = sim::device_attribute(cudaDevAttrWarpSize);
    properties->maxThreadsPerBlock = sim::device_attribute(cudaDevAttrMaxThreadsPerBlock);
    properties->maxThreadsPerMultiProcessor = sim::device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  return call([&] { std::snprintf(id, length, "0000:%02x:00.0", sim::physical_number_of(device)); });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  return call([&] { *can = 0; });
}
