// Moves values between registers, within a lane or across the warp.
#pragma once

#include "lanewise.h"

// `mov.b32 {low, high}, whole`
inline Action decode_unpacking(Statement& statement, Type type) {
  const RegisterList parts = statement.take_registers();
  const RegisterNumber whole = statement.take_register();
  const int width = type.width / parts.size();
  return [=](Warp& warp) {
    for (const int lane : warp.active) {
      for (size_t part = 0; part < parts.size(); ++part) {
        warp[parts[part]][lane] = bit_field(warp[whole][lane], part * width, width);
      }
    }
  };
}

// `mov.b32 whole, {low, high}`
inline Action packing(RegisterNumber whole, const RegisterList& parts, Type type) {
  const int width = type.width / parts.size();
  return [=](Warp& warp) {
    for (const int lane : warp.active) {
      Bits packed = 0;
      for (size_t part = 0; part < parts.size(); ++part) {
        packed |= bit_field(warp[parts[part]][lane], 0, width) << part * width;
      }
      warp[whole][lane] = packed;
    }
  };
}

inline Action decode_move(Statement& statement) {
  const Type type = statement.take_type();
  if (statement.is_at_list()) return decode_unpacking(statement, type);
  const RegisterNumber result = statement.take_register();
  if (statement.is_at_list()) return packing(result, statement.take_registers(), type);
  if (type.width == 1 && statement.is_at_literal()) {  // For a predicate, all but zero are true.
    return lanewise([](Bits value) -> Bits { return value != 0; }, result,
                    statement.take_register());
  }
  return lanewise([](Bits value) { return value; }, result, statement.take_register());
}

inline void take_mask_of_all_lanes(Statement& statement) {
  if (statement.take_word() != "-1") unknown("this instruction for a part of a warp");
}

// `shfl` reads another lane's register: the lane of that number, or the one whose number differs
// from its own in those bits.
inline Action decode_shuffle(Statement& statement) {
  statement.expect({"sync", "b32"});
  const bool is_butterfly = statement.take_one_of<bool>({{"bfly", true}, {"idx", false}});
  const RegisterNumber result = statement.take_register();
  const RegisterNumber source = statement.take_register();
  const RegisterNumber number = statement.take_register();
  if (statement.take_literal() != kLanes - 1) unknown("a shuffle within segments of a warp");
  take_mask_of_all_lanes(statement);
  return [=](Warp& warp) {
    warp.require_all_lanes();
    const Register before = warp[source];
    for (const int lane : warp.active) {
      const int given = warp[number][lane] % kLanes;
      warp[result][lane] = before[is_butterfly ? lane ^ given : given];
    }
  };
}

// `elect` chooses one lane to act for the warp.
inline Action decode_election(Statement& statement) {
  statement.expect({"sync"});
  const RegisterList results = statement.take_registers();
  take_mask_of_all_lanes(statement);
  return [leader = results.at(0), is_leader = results.at(1)](Warp& warp) {
    warp.require_all_lanes();
    for (const int lane : warp.active) {
      warp[leader][lane] = 0;
      warp[is_leader][lane] = lane == 0;
    }
  };
}
