#include "driver/records.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <set>
#include <utility>

namespace sim {
namespace {

struct Records {
  std::mutex mutex;
  std::set<std::string> findings;
  std::atomic<bool> tracing = false;
  std::string trace;
};

// Never destroyed: the streams' threads may still run while the process exits.
Records& records = *new Records;

}  // namespace

void report_finding(const std::string& text) {
  std::lock_guard lock(records.mutex);
  if (!records.findings.insert(text).second) return;
  const char* path = std::getenv("SIM_FINDINGS");
  const char* rank = std::getenv("RANK");
  std::string line = "[rank " + std::string(rank ? rank : "?") + "] " + text + "\n";
  if (path) {
    std::ofstream(path, std::ios::app) << line;
  } else {
    std::fputs(line.c_str(), stderr);
  }
}

void trace(const char* category, const std::string& name, int stream) {
  if (!records.tracing) return;
  std::lock_guard lock(records.mutex);
  records.trace += category + ("\t" + std::to_string(stream)) + "\t" + std::to_string(gettid()) + "\t" + name + "\n";
}

void start_trace() { records.tracing = true; }

std::string stop_trace() {
  std::lock_guard lock(records.mutex);
  records.tracing = false;
  return std::exchange(records.trace, "");
}

}  // namespace sim
