// How the driver refuses a call, and how the libraries in front of it turn that into CUDA's error codes.
#pragma once

#include <driver_types.h>

#include <stdexcept>

namespace sim {

// The runtime's codes and the driver's have the same numbers.
inline const char* describe(int code) {
  switch (code) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInitializationError:
      return "initialization error";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorNotReady:
      return "device not ready";
    case cudaErrorAssert:
      return "device-side assert triggered";
    case cudaErrorNotSupported:
      return "operation not supported";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorCapturedEvent:
      return "operation not permitted on an event last recorded in a capturing stream";
    default:
      return "unknown error";
  }
}

struct Error : std::runtime_error {
  explicit Error(cudaError_t code) : std::runtime_error(describe(code)), code(code) {}

  const cudaError_t code;
};

template <class Call>
cudaError_t code_of(Call call) {
  try {
    call();
    return cudaSuccess;
  } catch (const Error& error) {
    return error.code;
  }
}

}  // namespace sim

// Reports a finding and throws, for a function or a kernel that the simulated GPU does not have.
extern "C" [[noreturn]] void sim_unsupported(const char* name);
