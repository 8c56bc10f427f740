// Dense tensors on the device, and the views through which the CPU's kernels work on them.
#pragma once

#include "aten/device.h"

namespace sim::aten {

at::Tensor empty_on_device(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);

// From a tensor's first element to the end of its last.
size_t extent_in_bytes(const at::Tensor& tensor);

Use use_of(const at::Tensor& tensor, bool writes);

// A CPU tensor over the same memory, which it does not own.
at::Tensor host_view(const at::Tensor& tensor);

}  // namespace sim::aten
