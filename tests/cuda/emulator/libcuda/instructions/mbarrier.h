// An mbarrier lies in shared memory and counts arrivals. Threads poll it to learn that work in the
// background is done.
#pragma once

#include "transfers.h"

struct Mbarrier {
  uint16_t expected;
  uint16_t arrived;
  uint16_t phase;
  uint16_t seal;  // Only one that has been set up, and not yet given up, has kSeal here.

  static constexpr uint16_t kSeal = 0x1234;

  static Mbarrier& at(Warp& warp, Address address, int lane) {
    uint8_t* bytes = warp.memories.shared.at(warp.address(address, lane), sizeof(Mbarrier));
    return *reinterpret_cast<Mbarrier*>(bytes);
  }

  Mbarrier& checked() {
    require(seal == kSeal, "an mbarrier that is not set up");
    return *this;
  }

  void arrive() {
    if (++arrived < expected) return;
    arrived = 0;
    ++phase;
  }
};

inline Action decode_poll(Statement& statement) {
  statement.expect({"parity"});
  const RegisterNumber is_over = statement.take_register();
  const Address address = statement.take_address();
  const RegisterNumber awaited_phase = statement.take_register();
  return [=](Warp& warp) {
    for (const int lane : warp.active) {
      const int phase = Mbarrier::at(warp, address, lane).checked().phase;
      warp[is_over][lane] = phase % 2 != static_cast<int>(warp[awaited_phase][lane] % 2);
    }
  };
}

inline Action decode_mbarrier(Statement& statement) {
  expect_shared_address(statement);
  statement.expect({"b64"});
  if (statement.take("try_wait")) return decode_poll(statement);
  const Address address = statement.take_address();
  Mbarrier state = {};
  if (!statement.take("inval")) {
    statement.expect({"init"});
    state.expected = statement.take_literal();
    state.seal = Mbarrier::kSeal;
  }
  return [=](Warp& warp) {
    for (const int lane : warp.active) Mbarrier::at(warp, address, lane) = state;
  };
}
