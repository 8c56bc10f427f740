// The functions of libcudart through which code from nvcc registers and launches its kernels.
//
// Nothing here can run a GPU's machine code. The operators never get this far, since `aten/` has replaced them.

#include <cxxabi.h>

#include <chrono>
#include <cstring>
#include <thread>

#include "cudart/calls.h"
#include "driver/settings.h"

using sim::number_of;
using sim::runtime::call;

namespace {

struct Registered {
  const void* function;
  const char* mangled_name;
};

struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

// Libraries register their kernels as they are loaded, which happens one at a time.
std::vector<Registered>& kernels = *new std::vector<Registered>;
thread_local Configuration configuration;

std::string name_of(const void* function) {
  auto found = std::ranges::find(kernels, function, &Registered::function);
  if (found == kernels.end()) return "that was never registered";
  std::unique_ptr<char, decltype(&std::free)> name(abi::__cxa_demangle(found->mangled_name, 0, 0, 0), &std::free);
  return name ? name.get() : found->mangled_name;
}

// The kernel of `torch.cuda._sleep`.
void launch_spin(int64_t cycles, cudaStream_t stream) {
  std::chrono::microseconds time(cycles / sim::kCyclesPerMicrosecond);
  auto spin = [=] {
    if (!sim::settings().is_modelled) std::this_thread::sleep_for(time);
  };
  double modelled_s = std::chrono::duration<double>(time).count();
  sim::launch(number_of(stream), {sim::Kind::kKernel, "spin_kernel", {}, spin, modelled_s});
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void**, const void* function, char*, const char* mangled_name) {
  kernels.push_back({function, mangled_name});
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  std::string name = name_of(kernel);
  if (!name.ends_with("::spin_kernel(long)")) sim_unsupported(("kernel " + name).c_str());
  return call([&] { launch_spin(*static_cast<int64_t*>(arguments[0]), stream); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  auto work = [=] { function(data); };
  return call([&] { sim::launch(number_of(stream), {sim::Kind::kCommand, "cudaLaunchHostFunc", {}, work}); });
}
