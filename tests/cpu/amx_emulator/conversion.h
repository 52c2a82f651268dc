// An emulator of vcvtne2ps2bf16, with which the kernel rounds the samples that it gives to AMX.
// Every processor with AMX has that instruction, but the older ones with AVX-512 do not.
#pragma once

#include "saved_registers.h"

inline uint16_t rounded_to_bfloat16(uint32_t bits) {
  constexpr uint32_t kSign = 0x80000000;
  constexpr uint32_t kExponent = 0x7F800000;
  constexpr uint32_t kQuiet = 0x00400000;
  const bool is_zero_or_subnormal = (bits & kExponent) == 0;
  if (is_zero_or_subnormal) return (bits & kSign) >> 16;
  const bool is_nan = (bits & ~kSign) > kExponent;
  if (is_nan) return (bits | kQuiet) >> 16;
  const uint32_t is_odd = bits >> 16 & 1;  // A tie goes to the even neighbour.
  return (bits + 0x7FFF + is_odd) >> 16;
}

// The result has front's values, then back's, and zeros beyond `vector_bytes`.
inline Vector converted(const Vector& front, const Vector& back, int vector_bytes) {
  const int lanes = vector_bytes / sizeof(float);
  uint16_t values[32] = {};
  for (int lane = 0; lane < lanes; ++lane) {
    values[lane] = rounded_to_bfloat16(front.lanes[lane]);
    values[lanes + lane] = rounded_to_bfloat16(back.lanes[lane]);
  }
  Vector result;
  memcpy(&result, values, sizeof result);
  return result;
}
