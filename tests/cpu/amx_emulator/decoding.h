// Reads one instruction for the emulator. Only the forms that the kernel uses are known.
// The names of the fields, such as ModRM and vvvv, are those of Intel's manual.
#pragma once

#include "marker.h"
#include "saved_registers.h"

enum class Operation {
  kUnknown,
  kConfigure,  // ldtilecfg
  kRelease,    // tilerelease
  kZero,       // tilezero
  kLoad,       // tileloadd
  kStore,      // tilestored
  kMultiply,   // tdpbf16ps
  kConvert,    // vcvtne2ps2bf16
};

// Most instructions add the two. A tile's load or store takes the second as the step between rows.
struct MemoryOperand {
  int64_t start;
  int64_t scaled_index;
};

struct Instruction {
  Operation operation = Operation::kUnknown;
  // These number tiles or vector registers, and are named for the fields that hold them.
  int reg = 0;
  int rm = 0;
  int vvvv = 0;
  MemoryOperand memory{};
  int vector_bytes = 0;
  const uint8_t* end = nullptr;
};

class Decoder {
 public:
  explicit Decoder(const SavedRegisters& registers)
      : registers_(registers), next_(registers.instruction()) {}

  Instruction decode() {
    if (*next_ == kMarker) ++next_;
    const uint8_t escape = take<uint8_t>();
    Instruction instruction;
    if (escape == kVexEscape) instruction = decode_tile_instruction();
    if (escape == kEvexEscape) instruction = decode_conversion();
    instruction.end = next_;
    return instruction;
  }

 private:
  static constexpr uint8_t kVexEscape = 0xC4;
  static constexpr uint8_t kEvexEscape = 0x62;
  static constexpr int kMap0F38 = 2;
  enum Prefix { kNoPrefix, kPrefix66, kPrefixF3, kPrefixF2 };
  enum Mod { kNoDisplacement, kByteDisplacement, kLongDisplacement, kRegister };
  // These register numbers have another meaning in an address.
  static constexpr int kSibFollows = 4;
  static constexpr int kNoIndex = 4;
  static constexpr int kNoBase = 5;

  struct ModRm {
    int mod, reg, rm;
  };

  // The three bits with which a prefix widens register numbers. Each is 0 or 8.
  struct Extensions {
    int reg, index, base;
  };

  static int bits(int byte, int lowest, int count) { return byte >> lowest & ((1 << count) - 1); }

  // The prefixes store their parts of register numbers inverted.
  static Extensions extensions_in(uint8_t byte) {
    return {8 * bits(~byte, 7, 1), 8 * bits(~byte, 6, 1), 8 * bits(~byte, 5, 1)};
  }

  template <class T>
  T take() {
    T value;
    memcpy(&value, next_, sizeof value);
    next_ += sizeof value;
    return value;
  }

  ModRm take_modrm() {
    const uint8_t byte = take<uint8_t>();
    return {bits(byte, 6, 2), bits(byte, 3, 3), bits(byte, 0, 3)};
  }

  Instruction decode_tile_instruction() {
    const uint8_t first = take<uint8_t>();   // R X B mmmmm
    const uint8_t second = take<uint8_t>();  // W vvvv L pp
    const bool has_w_or_l = bits(second, 7, 1) || bits(second, 2, 1);
    if (bits(first, 0, 5) != kMap0F38 || has_w_or_l) return {};
    const Extensions extensions = extensions_in(first);
    const uint8_t opcode = take<uint8_t>();
    const ModRm modrm = take_modrm();

    Instruction instruction;
    instruction.reg = modrm.reg + extensions.reg;
    instruction.rm = modrm.rm + extensions.base;
    instruction.vvvv = bits(~second, 3, 4);
    instruction.operation = tile_operation(opcode, bits(second, 0, 2), modrm, instruction.vvvv);
    if (modrm.mod != kRegister) instruction.memory = take_memory_operand(modrm, extensions);
    return instruction;
  }

  static Operation tile_operation(uint8_t opcode, int prefix, ModRm modrm, int vvvv) {
    const bool has_memory = modrm.mod != kRegister;
    if (opcode == 0x5C && prefix == kPrefixF3 && !has_memory) return Operation::kMultiply;
    if (vvvv != 0) return Operation::kUnknown;  // Only the product has a third operand.
    if (opcode == 0x49 && prefix == kNoPrefix && modrm.reg == 0) {
      if (has_memory) return Operation::kConfigure;
      if (modrm.rm == 0) return Operation::kRelease;
    }
    if (opcode == 0x49 && prefix == kPrefixF2 && !has_memory && modrm.rm == 0) {
      return Operation::kZero;
    }
    if (opcode == 0x4B && has_memory && modrm.rm == kSibFollows) {
      if (prefix == kPrefixF2) return Operation::kLoad;
      if (prefix == kPrefixF3) return Operation::kStore;
    }
    return Operation::kUnknown;
  }

  MemoryOperand take_memory_operand(ModRm modrm, Extensions extensions) {
    MemoryOperand operand{};
    const bool has_sib = modrm.rm == kSibFollows;
    int base = modrm.rm;
    if (has_sib) {
      const uint8_t sib = take<uint8_t>();
      const int scale = 1 << bits(sib, 6, 2);
      const int index = bits(sib, 3, 3) + extensions.index;
      if (index != kNoIndex) operand.scaled_index = scale * registers_.general(index);
      base = bits(sib, 0, 3);
    }
    if (base == kNoBase && modrm.mod == kNoDisplacement) {
      operand.start = take<int32_t>();
      // Without a SIB byte, the address counts from the end of the instruction.
      if (!has_sib) operand.start += reinterpret_cast<int64_t>(next_);
      return operand;
    }
    operand.start = registers_.general(base + extensions.base);
    if (modrm.mod == kByteDisplacement) operand.start += take<int8_t>();
    if (modrm.mod == kLongDisplacement) operand.start += take<int32_t>();
    return operand;
  }

  Instruction decode_conversion() {
    const uint8_t first = take<uint8_t>();   // R X B R' mmmm
    const uint8_t second = take<uint8_t>();  // W vvvv 1 pp
    const uint8_t third = take<uint8_t>();   // z LL b V' aaa
    const uint8_t opcode = take<uint8_t>();
    const ModRm modrm = take_modrm();
    if (opcode != 0x72 || bits(first, 0, 4) != kMap0F38) return {};
    if (bits(second, 0, 2) != kPrefixF2 || bits(second, 7, 1) || !bits(second, 2, 1)) return {};
    const bool has_mask_or_broadcast = bits(third, 0, 3) || bits(third, 7, 1) || bits(third, 4, 1);
    const int vector_bytes = 16 << bits(third, 5, 2);
    if (has_mask_or_broadcast || modrm.mod != kRegister || vector_bytes > 64) return {};

    const Extensions extensions = extensions_in(first);
    Instruction instruction;
    instruction.operation = Operation::kConvert;
    instruction.reg = modrm.reg + extensions.reg + 16 * bits(~first, 4, 1);
    instruction.rm = modrm.rm + extensions.base + 2 * extensions.index;
    instruction.vvvv = bits(~second, 3, 4) + 16 * bits(~third, 3, 1);
    instruction.vector_bytes = vector_bytes;
    return instruction;
  }

  const SavedRegisters& registers_;
  const uint8_t* next_;
};
