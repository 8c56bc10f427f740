// What NCCL's kernels do. One that is cut short leaves garbage where its results belong.
#pragma once

#include <memory>

#include "driver/races.h"
#include "nccl/links.h"
#include "nccl/numbers.h"

namespace sim::nccl {

// Every collective runs the same way: each rank gets a stretch of other ranks' inputs, and joins or reduces them.
struct Collective {
  std::string name;
  int type;
  size_t count;  // Of such a stretch, in elements.
  const void* input;
  void* output;
  int reduction = kNoReduction;
  std::shared_ptr<const void> factor = nullptr;  // Of a premultiplied sum.
  std::optional<int> only_giver = std::nullopt;
  std::optional<int> only_taker = std::nullopt;
  bool scatters = false;  // The input has a stretch for each rank.

  std::vector<Use> uses(int size, int rank) const;
  void run(Links& links, int size, int rank) const;

 private:
  bool gives(int rank) const { return only_giver.value_or(rank) == rank; }
  bool takes(int rank) const { return only_taker.value_or(rank) == rank; }
  size_t stretch_bytes() const { return count * type_numbered(type)->bytes; }
  size_t input_bytes(int size) const { return stretch_bytes() * (scatters ? size : 1); }
  size_t output_bytes(int size) const {
    return stretch_bytes() * (reduction == kNoReduction && !only_giver ? size : 1);
  }
  uint64_t summary() const;
};

// The sends and receives of one group, which run side by side.
void exchange(Links& links, int rank, const std::vector<Flow>& messages);

}  // namespace sim::nccl
