// A warp is 32 threads that run each instruction together. This is all that an instruction sees.
#pragma once

#include <functional>

#include "../ptx/statement.h"
#include "global_memory.h"
#include "shared_memory.h"
#include "tensor_memory.h"

using Register = std::array<Bits, kLanes>;

struct Memories {
  GlobalMemory global;
  SharedMemory shared;
  TensorMemory tensor;
};

struct Warp {
  int number;  // in its block
  Memories& memories;
  std::vector<Register> registers;
  Lanes active = {};  // those that run the current instruction

  Register& operator[](RegisterNumber register_number) { return registers[register_number]; }

  uint64_t address(Address operand, int lane) {
    return registers[operand.base][lane] + operand.offset;
  }

  // Four warps in a row form a group, which shares some of the tensor cores' work.
  int place_in_group() const { return number % 4; }

  void require_all_lanes() const {
    require(active.is_all(), "a part of a warp in an instruction that needs all of it");
  }
};

// What an instruction does. Decoders make these, once, as a kernel loads.
using Action = std::function<void(Warp&)>;
