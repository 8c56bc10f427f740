// Random numbers. The state is torch's own seed and offset, from which each kernel seeds a generator of the CPU's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>

namespace sim::aten {

// Advances a `cuda` generator, or the default one, for one launch.
inline at::PhiloxCudaState draw_from(const std::optional<at::Generator>& given) {
  auto* generator =
      at::get_generator_or_default<at::CUDAGeneratorImpl>(given, at::cuda::detail::getDefaultCUDAGenerator());
  std::lock_guard lock(generator->mutex_);
  return generator->philox_cuda_state(4);
}

// Called as the kernel runs, because in a graph the seed and the offset are in device memory.
inline at::Generator cpu_generator_for(const at::PhiloxCudaState& state) {
  uint64_t seed = state.captured_ ? *state.seed_.ptr : state.seed_.val;
  uint64_t offset = state.captured_ ? *state.offset_.ptr + state.offset_intragraph_ : state.offset_.val;
  constexpr uint64_t kSpread = 0x9e3779b97f4a7c15;  // Keeps seeds that are close from sharing kernels' numbers.
  return at::detail::createCPUGenerator((seed + (offset + 4) * kSpread) * kSpread >> 32);
}

}  // namespace sim::aten
