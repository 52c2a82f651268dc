// What every part of the emulator uses: errors, bit fields and sets of lanes.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

// One thread's value of one register. Whoever reads it ignores the bits above its own type's.
using Bits = uint64_t;

// The kernel or its launch did something that a GPU forbids.
[[noreturn]] inline void fault(const std::string& why) { throw std::runtime_error(why); }

inline void require(bool is_allowed, const char* why_not) {
  if (!is_allowed) fault(why_not);
}

// The kernel may well be right, but nothing has shown it.
[[noreturn]] inline void unknown(const std::string& what) {
  fault("the emulator does not know " + what);
}

inline Bits bit_field(Bits value, int first, int count) {
  return (value >> first) & (~Bits{0} >> (64 - count));
}

template <class Value>
Value read_as(const void* address) {
  Value value;
  memcpy(&value, address, sizeof value);
  return value;
}

// A lane is one of the threads of a warp.
constexpr int kLanes = 32;

// A set of lanes. A loop over it gives their numbers, lowest first.
struct Lanes {
  uint32_t mask = 0;

  static Lanes all() { return {~uint32_t{0}}; }
  bool is_all() const { return mask == all().mask; }
  bool is_empty() const { return mask == 0; }
  int first() const { return __builtin_ctz(mask); }
  void add(Lanes others) { mask |= others.mask; }
  Lanes among(Lanes others) const { return {mask & others.mask}; }
  Lanes without(Lanes others) const { return {mask & ~others.mask}; }

  // The set is its own iterator: each step drops its first lane.
  Lanes begin() const { return *this; }
  Lanes end() const { return {}; }
  int operator*() const { return first(); }
  void operator++() { mask &= mask - 1; }
  bool operator!=(Lanes other) const { return mask != other.mask; }
};
