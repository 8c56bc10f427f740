// Allocation and copying, the operators that cannot be borrowed from the CPU.

#include "aten/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

namespace sim::aten {
namespace {

using at::Tensor;
using std::optional;

const c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, device_allocator(), kCudaKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return empty_on_device(sizes, strides, c10::dtype_or_default(dtype));
}

std::string place_of(const Tensor& tensor) {
  if (tensor.is_cuda()) return "Device";
  return is_pinned(tensor.storage().data()) ? "Pinned" : "Pageable";
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  from.expand(to.sizes());  // Throws on the host if the shapes do not fit.
  if (!to.numel()) return to;
  std::string source = place_of(from), target = place_of(to);

  Launch copy{Kind::kCopy, "Memcpy (" + source + " -> " + target + ")", {}, {}};
  bool is_plain = to.is_contiguous() && from.is_contiguous() && to.dtype() == from.dtype();
  if (!is_plain && source == target) {
    copy.kind = Kind::kKernel;
    copy.name = std::string("aten::copy_ ") + toString(from.scalar_type()) + " to " + toString(to.scalar_type());
  }
  if (to.is_cuda()) copy.uses.push_back(use_of(to, true));
  if (from.is_cuda()) copy.uses.push_back(use_of(from, false));

  // The driver stages pageable memory before the call returns, and reads pinned memory only when the copy runs.
  Tensor read = from.is_cuda() ? host_view(from) : source == "Pinned" ? from.detach() : from.detach().clone();
  copy.work = [read, written = to.is_cuda() ? host_view(to) : to.detach()] {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    written.copy_(read);
  };
  launch(current_stream, std::move(copy));
  if (source != target && (!non_blocking || target == "Pageable")) synchronize_stream(current_stream);
  return to;
}

void record_stream(Tensor& tensor, at::Stream stream) { sim::record_stream(tensor.storage().data(), stream.id()); }

}  // namespace

Tensor empty_on_device(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kCudaKeys, dtype);
}

size_t extent_in_bytes(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

Use use_of(const Tensor& tensor, bool writes) { return {tensor.const_data_ptr(), extent_in_bytes(tensor), writes}; }

Tensor host_view(const Tensor& tensor) {
  if (!tensor.numel()) return at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  void* start = const_cast<void*>(tensor.const_data_ptr());
  Tensor view = at::from_blob(start, tensor.sizes(), tensor.strides(), tensor.scalar_type());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy_);
  library.impl("record_stream", record_stream);
}

}  // namespace sim::aten
