// What the simulated GPU tells the tests: findings, which are mistakes, and a trace of calls, which they count.
#pragma once

#include <string>

namespace sim {

// Appends a line to the file SIM_FINDINGS, or else to standard error. A process reports each text once.
void report_finding(const std::string& text);

// Notes a call, if a trace is being taken. Categories and names are those of PyTorch's profiler where it has them.
void trace(const char* category, const std::string& name, int stream = -1);

// Notes a call that belongs in every later trace too, since it set something up.
void trace_for_good(const char* category, const std::string& name);

}  // namespace sim

extern "C" {

void sim_start_trace();

// One line for each call: its category, stream, thread and name, with tabs between them.
const char* sim_stop_trace();
}
