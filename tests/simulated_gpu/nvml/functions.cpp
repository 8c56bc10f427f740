// The functions of libnvidia-ml by which torch counts GPUs without starting the driver.

#include "driver/settings.h"

namespace {

constexpr int kSuccess = 0;
constexpr int kNotSupported = 3;

}  // namespace

extern "C" {

int nvmlInit() { return kSuccess; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = sim::installed_gpus();
  return kSuccess;
}

// When memory runs out, torch asks these which processes hold it.
int nvmlInit_v2() { return kSuccess; }
int nvmlDeviceGetHandleByPciBusId_v2() { return kSuccess; }

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return kSuccess;
}

// Torch insists on finding these.
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
int nvmlSystemGetCudaDriverVersion_v2() { return kNotSupported; }
}
