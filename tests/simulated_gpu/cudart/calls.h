// What the functions of libcudart share. Their signatures are those of cuda_runtime_api.h.
#pragma once

#include <cuda_runtime_api.h>

#include "driver/context.h"
#include "driver/devices.h"
#include "driver/errors.h"

namespace sim::runtime {

inline thread_local cudaError_t last_error = cudaSuccess;

// Runs the body of a function, and keeps its error for cudaGetLastError.
template <class Body>
cudaError_t call(Body body) {
  cudaError_t code = code_of([&] {
    start_driver();
    body();
  });
  if (code != cudaSuccess && code != cudaErrorNotReady) last_error = code;
  return code;
}

}  // namespace sim::runtime
