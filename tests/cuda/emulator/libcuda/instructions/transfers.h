// Loads, stores and atomic additions. Each takes one value for a lane, or a vector of two or four.
#pragma once

#include "lanewise.h"

enum class Space { kGlobal, kShared, kParameter };

inline const std::map<std::string, Space> kSpaces = {
    {"global", Space::kGlobal},
    {"shared", Space::kShared},
    {"shared::cta", Space::kShared},
    {"param", Space::kParameter},
};

inline void expect_shared_address(Statement& statement) {
  if (statement.take_one_of(kSpaces) != Space::kShared) unknown("this instruction in that space");
}

inline Request request_of(Warp& warp, Address address, int bytes, Space space) {
  Request request = {warp.active, bytes, {}};
  const int address_bits = space == Space::kShared ? 32 : 64;
  for (const int lane : warp.active) {
    request.addresses[lane] = bit_field(warp.address(address, lane), 0, address_bits);
  }
  return request;
}

// What a load, a store or an atomic touches.
struct Transfer {
  Access access;
  Space space;
  Type type;
  Address address;
  int values;  // for each lane

  // Calls `visit(lane, place in the vector, pointer)` for each value.
  template <class Visit>
  void for_each_value(Warp& warp, Visit visit) const {
    Memories& memories = warp.memories;
    const bool is_shared = space == Space::kShared;
    const Request request = request_of(warp, address, values * type.bytes(), space);
    if (is_shared) {
      memories.shared.admit(request);
    } else {
      memories.global.admit(request, access);
    }
    for (const int lane : request.lanes) {
      const uint64_t start = request.addresses[lane];
      uint8_t* first =
          is_shared ? memories.shared.at(start, request.bytes) : memories.global.at(start);
      for (int place = 0; place < values; ++place) visit(lane, place, first + place * type.bytes());
    }
  }
};

// A copy of a fixed size is several times as quick as one of `type.bytes()`.
inline Bits read_value(const uint8_t* pointer, Type type) {
  if (type.bytes() == 4) return read_as<uint32_t>(pointer);
  if (type.bytes() == 2) return read_as<uint16_t>(pointer);
  return type.bytes() == 8 ? read_as<uint64_t>(pointer) : *pointer;
}

inline int take_vector_length(Statement& statement) {
  return statement.take_if_any<int>({{"v2", 2}, {"v4", 4}}).value_or(1);
}

inline Action decode_load(Statement& statement) {
  const Space space = statement.take_one_of(kSpaces);
  const int values = take_vector_length(statement);
  const Type type = statement.take_type();
  const RegisterList results = statement.take_registers();
  const Address address = statement.take_address();
  if (space == Space::kParameter) {  // Each parameter is in a register already.
    if (values > 1 || address.offset != 0) unknown("a load of a part of a parameter");
    if (type.kind == Type::kSigned) unknown("a load that extends a parameter's sign");
    return lanewise([=](Bits bits) { return type.element(bits, 0); }, results[0], address.base);
  }
  const Transfer transfer = {Access::kLoad, space, type, address, values};
  return [=](Warp& warp) {
    transfer.for_each_value(warp, [&](int lane, int place, const uint8_t* pointer) {
      // A signed value fills a wider register with its sign.
      const Bits bits = read_value(pointer, type);
      warp[results[place]][lane] = type.kind == Type::kSigned ? Bits(type.integer(bits)) : bits;
    });
  };
}

inline Action decode_store(Statement& statement) {
  const Space space = statement.take_one_of(kSpaces);
  const int values = take_vector_length(statement);
  const Type type = statement.take_type();
  if (space == Space::kParameter) unknown("a store to a parameter");
  const Transfer transfer = {Access::kStore, space, type, statement.take_address(), values};
  const RegisterList sources = statement.take_registers();
  return [=](Warp& warp) {
    transfer.for_each_value(warp, [&](int lane, int place, uint8_t* pointer) {
      memcpy(pointer, &warp[sources[place]][lane], type.bytes());
    });
  };
}

// Unlike `add`, an atomic addition in global memory takes subnormal floats for zero.
inline Bits atomic_sum(Bits left, Bits right, Type type) {
  if (!type.is_float()) return left + right;
  const float sum = without_subnormals(float_of(left)) + without_subnormals(float_of(right));
  return bits_of(without_subnormals(sum));
}

// `atom` gives back what was there before, and `red` does not.
inline Action decode_atomic(Statement& statement) {
  statement.expect({"global", "add"});
  statement.ignore({"gpu", "relaxed", "acq_rel"});
  const int values = take_vector_length(statement);
  const Type type = statement.take_type();
  if (type.is_float() && type.kind != Type::kFloat32) unknown("atomics in a half type");
  const bool has_results = statement.name() == "atom";
  const RegisterList results = has_results ? statement.take_registers() : RegisterList();
  const Address address = statement.take_address();
  const RegisterList sources = statement.take_registers();
  const Transfer transfer = {Access::kAtomic, Space::kGlobal, type, address, values};
  return [=](Warp& warp) {
    transfer.for_each_value(warp, [&](int lane, int place, uint8_t* pointer) {
      const Bits before = read_value(pointer, type);
      const Bits after = atomic_sum(before, warp[sources[place]][lane], type);
      memcpy(pointer, &after, type.bytes());
      if (has_results) warp[results[place]][lane] = before;
    });
  };
}

// Every write is seen by all at once here, so there is nothing to wait for.
inline Action decode_fence(Statement& statement) {
  statement.ignore({"proxy", "async", "shared::cta"});
  return do_nothing;
}
