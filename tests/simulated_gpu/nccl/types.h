// The types of nccl.h, as far as they are used here. That header comes only in a wheel of hundreds of megabytes.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>
#include <string>

#include "driver/records.h"

namespace sim::nccl {

enum Result {
  kSuccess,
  kCudaError,
  kSystemError,
  kInternalError,
  kInvalidArgument,
  kInvalidUsage,
  kRemoteError,
  kInProgress
};

constexpr unsigned kConfigMagic = 0xcafebeef;
constexpr int kNotSet = INT_MIN;

// The first fields of ncclConfig_t.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = kConfigMagic;
  unsigned version = 0;
  int blocking = kNotSet;
  int cluster_size = kNotSet;
  int min_ctas = kNotSet;
  int max_ctas = kNotSet;
};

inline Result misuse(const std::string& text, Result result = kInvalidArgument) {
  report_finding("NCCL: " + text);
  return result;
}

}  // namespace sim::nccl
