// NCCL's data types and reductions, by their numbers in nccl.h.
#pragma once

#include <cstddef>

namespace sim::nccl {

enum Reduction { kNoReduction = -1, kSum, kProduct, kMaximum, kMinimum, kAverage, kFirstPremultipliedSum };

struct Type {
  size_t bytes;

  // Element by element. An average and a premultiplied sum are sums here. Null for types that can only be moved.
  void (*combine)(int reduction, char* into, const char* terms, size_t count);
  void (*multiply)(char* numbers, const char* factor, size_t count);
  void (*divide)(char* numbers, int divisor, size_t count);
};

// Null if there is no such type.
const Type* type_numbered(int number);

}  // namespace sim::nccl
