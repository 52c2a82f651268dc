// Picks the widest instruction set that both the processor and the system support.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "sums.h"

struct InstructionSet {
  const char* name;
  Sums* sums;
};

#ifdef HAS_WIDER_BUILDS

#include <cpuid.h>

inline bool has_all(uint32_t flags, uint32_t wanted) { return (flags & wanted) == wanted; }

// The kinds of register that the system saves when it switches threads.
inline uint32_t saved_registers() {
  uint32_t low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// torch's variable ATEN_CPU_CAPABILITY may lower the choice, as it does for the kernel in Python.
inline InstructionSet best_instruction_set() {
  constexpr InstructionSet kBaseline{"baseline", sums_baseline};
  constexpr uint32_t kAvxRegisters = 0x06, kAvx512Registers = 0xe6;
  constexpr uint32_t kAvx512 = bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ;
  const char* limit = getenv("ATEN_CPU_CAPABILITY");
  if (limit && strcmp(limit, "default") == 0) return kBaseline;

  uint32_t eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx)) return kBaseline;
  if (!has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return kBaseline;
  if (!has_all(saved_registers(), kAvxRegisters)) return kBaseline;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !has_all(ebx, bit_AVX2)) return kBaseline;

  const bool has_avx512 = has_all(ebx, kAvx512) && has_all(saved_registers(), kAvx512Registers);
  if (!has_avx512 || (limit && strcmp(limit, "avx2") == 0)) return {"avx2", sums_avx2};
  return {"avx512", sums_avx512};
}

#else

inline InstructionSet best_instruction_set() { return {"baseline", sums_baseline}; }

#endif
