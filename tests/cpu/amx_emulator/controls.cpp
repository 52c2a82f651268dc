// Single instructions for test_emulator.py. They owe nothing to the kernel, and the assembler
// encodes them, so they check the decoder too. Tile 5 is the sum of tile 3 times tile 6.
#include <stdint.h>
#include <string.h>

#include "marker.h"

static uint8_t global_configuration[64];

extern "C" {

void configure(const void* configuration) {
  EMULATED("ldtilecfg (%0)" : : "a"(configuration) : "memory");
}
void release() { EMULATED("tilerelease"); }
void zero_sum() { EMULATED("tilezero %tmm5"); }
void multiply() { EMULATED("tdpbf16ps %tmm6, %tmm3, %tmm5"); }

// Each of these has another form of address. A step is in bytes.

void configure_from_global(const void* configuration) {
  memcpy(global_configuration, configuration, sizeof global_configuration);
  EMULATED("ldtilecfg %0" : : "m"(global_configuration));
}

void load_sum(const char* from, int64_t step) {
  EMULATED("tileloadd (%0,%1,1), %%tmm5" : : "D"(from), "S"(step) : "memory");
}

void load_left(const char* from, int64_t step) {
  EMULATED("tileloadd -8(%0,%1,2), %%tmm3" : : "b"(from + 8), "c"(step / 2) : "memory");
}

// Without the bits that extend them, these two registers would mean no base and no index.
void load_right(const char* from, int64_t step) {
  register const char* base asm("r13") = from;
  register int64_t index asm("r12") = step / 4;
  EMULATED("tileloadd (%0,%1,4), %%tmm6" : : "r"(base), "r"(index) : "memory");
}

void store_sum(char* to, int64_t step) {
  EMULATED("tilestored %%tmm5, 1000(%0,%1,1)" : : "d"(to - 1000), "a"(step) : "memory");
}

// An assembler refuses these two: tdpbf16ps %tmm3, %tmm3, %tmm5 and tilezero %tmm13.
void multiply_tile_by_itself() { EMULATED(".byte 0xC4, 0xE2, 0x62, 0x5C, 0xEB"); }
void zero_missing_tile() { EMULATED(".byte 0xC4, 0x62, 0x7B, 0x49, 0xE8"); }

// The emulator knows none of these.
void multiply_integers() { EMULATED("tdpbssd %tmm6, %tmm3, %tmm5"); }
void load_with_hint() { EMULATED("tileloaddt1 (%rsp,%rax,1), %tmm5"); }
void convert_with_mask() { EMULATED("vcvtne2ps2bf16 %zmm1, %zmm2, %zmm3{%k1}"); }
void trap() { __builtin_trap(); }

// Each reads two vectors of 64 bytes and writes one. The conversion may use only part of them.
// The compiler has no use of its own for a vector register between these lines.
#define CONVERSION(name, width, front, back, result)                                    \
  __attribute__((target("avx512f"))) void name(const void* from, void* to) {            \
    asm volatile("vmovups (%0), %%zmm" #front : : "r"(from) : "memory");                \
    asm volatile("vmovups 64(%0), %%zmm" #back : : "r"(from) : "memory");               \
    EMULATED("vcvtne2ps2bf16 %" #width #front ", %" #width #back ", %" #width #result); \
    asm volatile("vmovups %%zmm" #result ", (%0)" : : "r"(to) : "memory");              \
  }

CONVERSION(convert_low_registers, zmm, 1, 10, 12)
CONVERSION(convert_high_registers, zmm, 25, 18, 31)
CONVERSION(convert_half_in_place, ymm, 9, 17, 9)
}
