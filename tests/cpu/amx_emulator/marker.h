// Sends an instruction to the emulator, even on a processor that could run it.
#pragma once

// This byte is illegal in 64-bit code, so no compiler emits it. The decoder steps over it.
constexpr unsigned char kMarker = 0x06;

#define EMULATED(...) asm volatile(".byte 0x06; " __VA_ARGS__)
