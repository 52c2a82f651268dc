// The registers of the interrupted thread. Linux saves them before it calls the emulator's
// handler, and loads them again afterwards, with any changes.
#pragma once

#include <cpuid.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

// An AVX-512 register.
struct Vector {
  uint32_t lanes[16];
};

// The XSAVE instruction stores the vector registers in pieces. A component is a table that has the
// same piece of 16 registers.
struct Component {
  int number;
  int first_register;
  int first_byte;  // of the piece, within its register
  int bytes;       // of the piece
  unsigned start;  // of the table, within the saved area

  bool has(int vector) const { return first_register <= vector && vector < first_register + 16; }
  unsigned place_of(int vector) const { return start + (vector - first_register) * bytes; }
};

inline unsigned start_of_component(int number) {
  constexpr int kXsaveLeaf = 0xD;
  unsigned size = 0, start = 0, unused;
  __get_cpuid_count(kXsaveLeaf, number, &size, &start, &unused, &unused);
  return start;
}

inline const Component kComponents[] = {
    {1, 0, 0, 16, 160},                     // xmm0 to xmm15, whose place is fixed
    {2, 0, 16, 16, start_of_component(2)},  // the upper halves of ymm0 to ymm15
    {6, 0, 32, 32, start_of_component(6)},  // the upper halves of zmm0 to zmm15
    {7, 16, 0, 64, start_of_component(7)},  // zmm16 to zmm31
};

class SavedRegisters {
 public:
  explicit SavedRegisters(ucontext_t& context)
      : general_(context.uc_mcontext.gregs),
        area_(reinterpret_cast<uint8_t*>(context.uc_mcontext.fpregs)) {}

  const uint8_t* instruction() const { return reinterpret_cast<uint8_t*>(general_[REG_RIP]); }
  void go_on_at(const uint8_t* next) { general_[REG_RIP] = reinterpret_cast<greg_t>(next); }

  // The number is the one that instructions use.
  int64_t general(int number) const {
    static constexpr int kPlaces[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                      REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                      REG_R12, REG_R13, REG_R14, REG_R15};
    return general_[kPlaces[number]];
  }

  Vector vector(int number) const {
    Vector value{};
    for (const Component& component : kComponents) {
      if (!component.has(number) || !is_stored(component)) continue;
      uint8_t* piece = reinterpret_cast<uint8_t*>(&value) + component.first_byte;
      memcpy(piece, area_ + component.place_of(number), component.bytes);
    }
    return value;
  }

  void set_vector(int number, const Vector& value) {
    for (const Component& component : kComponents) {
      if (!component.has(number)) continue;
      if (!is_stored(component)) store_zeros(component);
      const uint8_t* piece = reinterpret_cast<const uint8_t*>(&value) + component.first_byte;
      memcpy(area_ + component.place_of(number), piece, component.bytes);
    }
  }

 private:
  // This byte of the area has a bit for each component. One that is all zeros may be left out.
  static constexpr int kStoredComponents = 512;

  bool is_stored(const Component& component) const {
    return area_[kStoredComponents] >> component.number & 1;
  }

  void store_zeros(const Component& component) {
    memset(area_ + component.start, 0, 16 * component.bytes);
    area_[kStoredComponents] |= 1 << component.number;
  }

  greg_t* general_;
  uint8_t* area_;
};
