// Which GPUs a process sees, and which it has touched.
#pragma once

namespace sim {

constexpr int kCudaVersion = 13020;
constexpr int kCyclesPerMicrosecond = 2000;
constexpr char kDeviceName[] = "simulated GPU";

// Starts the driver, which no child that is forked afterwards can use.
void start_driver();

// Of those that CUDA_VISIBLE_DEVICES leaves.
int device_count();
int physical_number_of(int device);

// The calling thread's.
int current_device();
void set_device(int device);

// A rank has one GPU, so touching a second is a finding: on real hardware it costs a context on another rank's.
void use_device(int device);
bool has_context(int device);

// Takes a cudaDeviceAttr or a CUdevice_attribute, which have the same numbers. What is not modelled is 0.
int device_attribute(int attribute);

}  // namespace sim
