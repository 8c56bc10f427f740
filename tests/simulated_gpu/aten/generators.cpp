// CUDA's random state. As on a GPU it is a seed and an offset, which the host advances at each launch.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>
#include <map>

#include "aten/device.h"

namespace sim::aten {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(int device)
      : GeneratorImpl(at::Device(at::kCUDA, device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.numel() == sizeof state_, "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof state_}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }

 private:
  Generator* clone_impl() const override {
    auto* clone = new Generator(device().index());
    clone->state_ = state_;
    return clone;
  }

  struct {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  } state_;
};

std::map<int, at::Generator>& default_generators = *new std::map<int, at::Generator>;

}  // namespace

const at::Generator& default_generator(int device) {
  return default_generators.at(device < 0 ? current_device : device);
}

at::Generator new_generator(int device) { return at::make_generator<Generator>(device < 0 ? current_device : device); }

at::Generator generator_for_kernel(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  c10::GeneratorImpl* state = generator.unsafeGetGeneratorImpl();
  state->set_offset(state->get_offset() + 4);
  constexpr uint64_t kSpread = 0x9e3779b97f4a7c15;  // Keeps seeds that are close from sharing kernels' numbers.
  return at::detail::createCPUGenerator((state->current_seed() + state->get_offset() * kSpread) * kSpread >> 32);
}

}  // namespace sim::aten

// Python makes the default generators, since it needs them as objects of its own.
extern "C" void sim_set_default_generator(c10::GeneratorImpl* generator) {
  at::Generator shared(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
  sim::aten::default_generators.emplace(generator->device().index(), shared);
}
