// The memory that the threads of one block share.
#pragma once

#include "../ptx/names.h"
#include "costs.h"

class SharedMemory {
 public:
  // With no `costs`, nothing is counted.
  SharedMemory(size_t size, SharedCosts* costs) : bytes_(size), costs_(costs) {}

  // What nobody has written reads as NaN, in every float type.
  void begin_block() { std::fill(bytes_.begin(), bytes_.end(), 0xff); }

  void admit(const Request& request) {
    request.require_alignment();
    if (costs_) count_passes(request, *costs_);
  }

  uint8_t* at(uint32_t address, int bytes) {
    const int64_t start = int64_t{address} - kSharedStart;
    const bool is_inside = start >= 0 && start + bytes <= static_cast<int64_t>(bytes_.size());
    require(is_inside, "a shared address out of range");
    return &bytes_[start];
  }

 private:
  std::vector<uint8_t> bytes_;
  SharedCosts* costs_;
};
