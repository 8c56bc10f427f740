#include "nccl/numbers.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

namespace sim::nccl {
namespace {

// The upper half of a float. It rounds to the nearest, and ties to even.
class BFloat16 {
 public:
  BFloat16(float value) {
    auto whole = std::bit_cast<uint32_t>(value);
    bits_ = value != value ? 0x7fff : (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
  }

  operator float() const { return std::bit_cast<float>(uint32_t(bits_) << 16); }

 private:
  uint16_t bits_;
};

template <class Number>
Number combined(int reduction, Number a, Number b) {
  switch (reduction) {
    case kProduct:
      return a * b;
    case kMaximum:
      return std::max(a, b);
    case kMinimum:
      return std::min(a, b);
    default:
      return a + b;
  }
}

template <class Number>
void combine(int reduction, char* into, const char* terms, size_t count) {
  auto* results = reinterpret_cast<Number*>(into);
  for (size_t index = 0; index < count; index++) {
    results[index] = combined(reduction, results[index], reinterpret_cast<const Number*>(terms)[index]);
  }
}

template <class Number>
void multiply(char* numbers, const char* factor, size_t count) {
  for (Number& number : std::span(reinterpret_cast<Number*>(numbers), count)) {
    number = number * *reinterpret_cast<const Number*>(factor);
  }
}

template <class Number>
void divide(char* numbers, int divisor, size_t count) {
  for (Number& number : std::span(reinterpret_cast<Number*>(numbers), count)) {
    number = number / divisor;
  }
}

template <class Number>
constexpr Type type_of = {sizeof(Number), combine<Number>, multiply<Number>, divide<Number>};

constexpr Type kFloat8 = {1, nullptr, nullptr, nullptr};

constexpr Type kTypes[] = {type_of<int8_t>,  type_of<uint8_t>,  type_of<int32_t>,  type_of<uint32_t>,
                           type_of<int64_t>, type_of<uint64_t>, type_of<_Float16>, type_of<float>,
                           type_of<double>,  type_of<BFloat16>, kFloat8,           kFloat8};

}  // namespace

const Type* type_numbered(int number) { return size_t(number) < std::size(kTypes) ? &kTypes[number] : nullptr; }

}  // namespace sim::nccl
