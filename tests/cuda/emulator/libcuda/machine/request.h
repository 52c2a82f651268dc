// What one instruction of a warp asks of a memory.
#pragma once

#include <array>

#include "../basics.h"

struct Request {
  Lanes lanes;
  int bytes;  // for each lane
  std::array<uint64_t, kLanes> addresses;

  void require_alignment() const {
    for (const int lane : lanes) require(addresses[lane] % bytes == 0, "a misaligned address");
  }
};
