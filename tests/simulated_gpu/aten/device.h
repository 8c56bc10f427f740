// What the parts of torch's `cuda` device share.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>

#include "driver/context.h"

namespace sim::aten {

inline at::Device this_device() { return at::Device(at::kCUDA, current_device); }

// allocators.cpp
at::Allocator* device_allocator();
at::Allocator* pinned_allocator();
bool is_pinned(const void* start);

// generators.cpp
const at::Generator& default_generator(int device);
at::Generator new_generator(int device);

// Advances a `cuda` generator, and gives the CPU generator that one kernel draws from.
at::Generator generator_for_kernel(const at::Generator& generator);

}  // namespace sim::aten
