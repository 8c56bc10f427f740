#include "driver/records.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <set>
#include <utility>

#include "driver/errors.h"

namespace sim {
namespace {

struct Records {
  std::mutex mutex;
  std::set<std::string> findings;
  std::atomic<bool> tracing = false;
  std::string trace;
  std::string lasting_trace;
};

// Never destroyed: the streams' threads may still run while the process exits.
Records& records = *new Records;

std::string line_of(const char* category, const std::string& name, int stream) {
  return category + ("\t" + std::to_string(stream)) + "\t" + std::to_string(gettid()) + "\t" + name + "\n";
}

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
  records.trace += line_of(category, name, stream);
}

void trace_for_good(const char* category, const std::string& name) {
  std::lock_guard lock(records.mutex);
  records.lasting_trace += line_of(category, name, -1);
}

}  // namespace sim

using sim::records;

void sim_start_trace() { records.tracing = true; }

const char* sim_stop_trace() {
  thread_local std::string lines;
  std::lock_guard lock(records.mutex);
  records.tracing = false;
  lines = records.lasting_trace + std::exchange(records.trace, "");
  return lines.c_str();
}

void sim_unsupported(const char* name) {
  std::string text = std::string("the simulated GPU has no ") + name;
  sim::report_finding("UNSUPPORTED: " + text);
  throw std::runtime_error(text);
}
