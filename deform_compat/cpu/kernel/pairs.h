// The instructions of AVX512-BF16, to which each float stands for a pair of bfloat16 values.
// Other builds never call them.
#pragma once

#include "storage.h"

#if defined(__AVX512F__)
#define PAIRS(...) asm(__VA_ARGS__)
#else
#define PAIRS(...) __builtin_trap()
#endif

struct Answer {
  uint32_t a, b, c, d;
};

// Zeros in a build that has no use for the answer. Asking is slow in a virtual machine.
inline Answer ask_processor(uint32_t leaf, uint32_t part) {
  Answer r{};
#if defined(__AVX512F__)
  asm("cpuid" : "=a"(r.a), "=b"(r.b), "=c"(r.c), "=d"(r.d) : "a"(leaf), "c"(part));
#endif
  return r;
}

// Intel's processors have the instructions too, but multiply faster in float32.
inline bool has_quick_pairs() {
  constexpr uint32_t kStartOfAuthenticAmd = 0x68747541;
  return ask_processor(0, 0).b == kStartOfAuthenticAmd && ask_processor(7, 1).a >> 5 & 1;
}

INLINE void add_pair_products(Wide<float>& sum, Wide<float> left, Wide<float> right) {
  PAIRS("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
}

// All of front's values, and then back's.
template <class V>
INLINE V rounded_to_pairs(V front, V back) {
  V pairs;
  PAIRS("vcvtne2ps2bf16 %2, %1, %0" : "=v"(pairs) : "v"(back), "v"(front));
  return pairs;
}
