// An emulator that takes the place of kernel/pairs.h, after the pseudocode in Intel's manual.
#pragma once

#include "storage.h"

inline bool has_quick_pairs() { return true; }

// The instructions take a subnormal for zero.
inline float flushed(uint32_t bits) { return bits_as<float>(bits & 0x7f800000 ? bits : 0); }

__attribute__((noinline)) inline void add_pair_products(Wide<float>& sum, Wide<float> left,
                                                        Wide<float> right) {
  for (int i = 0; i < kWide<float>; ++i) {
    const uint32_t a = bits_as<uint32_t>(left[i]), b = bits_as<uint32_t>(right[i]);
    sum[i] += flushed(a & 0xffff0000) * flushed(b & 0xffff0000);
    sum[i] += flushed(a << 16) * flushed(b << 16);
  }
}

template <class V>
inline V rounded_to_pairs(V front, V back) {
  Bfloat16 values[2 * kLanes<V>];
  write(values, front), write(values + kLanes<V>, back);
  V pairs;
  memcpy(&pairs, values, sizeof pairs);
  return pairs;
}
