// Global memory is the host's own. A kernel may touch only the tensors that it was launched with.
#pragma once

#include "costs.h"

// library.py has this structure too.
struct Tensor {
  uint64_t start;
  uint64_t end;
  Traffic traffic;

  bool holds(uint64_t address, int bytes) const {
    return start <= address && address < end && address + bytes <= end;
  }
};

enum class Access { kLoad, kStore, kAtomic };

class GlobalMemory {
 public:
  GlobalMemory(Tensor* tensors, int tensor_count, bool counts_costs)
      : tensors_(tensors), tensor_count_(tensor_count), counts_costs_(counts_costs) {}

  // After this, the request's addresses are safe to use.
  void admit(const Request& request, Access access) {
    request.require_alignment();
    Tensor& tensor = tensor_of(request);
    if (counts_costs_) count(request, access, tensor.traffic);
  }

  uint8_t* at(uint64_t address) { return reinterpret_cast<uint8_t*>(address); }

 private:
  Tensor& tensor_of(const Request& request) {
    for (int number = 0; number < tensor_count_; ++number) {
      if (holds_all(tensors_[number], request)) return tensors_[number];
    }
    fault("a global address out of range");
  }

  static bool holds_all(const Tensor& tensor, const Request& request) {
    for (const int lane : request.lanes) {
      if (!tensor.holds(request.addresses[lane], request.bytes)) return false;
    }
    return true;
  }

  static void count(const Request& request, Access access, Traffic& traffic) {
    const int sectors = count_sectors(request);
    if (access == Access::kLoad) traffic.loaded_sectors += sectors;
    if (access == Access::kStore) traffic.stored_sectors += sectors;
    if (access == Access::kAtomic) {
      traffic.atomic_sectors += sectors;
      traffic.atomics += __builtin_popcount(request.lanes.mask);
    }
  }

  Tensor* tensors_;
  int tensor_count_;
  bool counts_costs_;
};
