// Reads a cubin, the ELF file that ptxas makes. Its machine code is of no use here, but Triton asks
// for line information, and so the file also holds the PTX that it was made from.
#pragma once

#include <elf.h>

#include <algorithm>

#include "../basics.h"
#include "text.h"

struct Cubin {
  std::string ptx;
  int registers_per_thread = 0;  // of the machine code, which limits the size of a block
};

// The section .nv.info is a list of these headers. Some have `size` more bytes after them.
struct InfoHeader {
  static constexpr uint8_t kFormatWithBytes = 4;
  static constexpr uint8_t kRegisterCount = 0x2f;

  uint8_t format;
  uint8_t attribute;
  uint16_t size;
};

inline int register_count_in(const char* section, size_t section_size) {
  struct Count {
    uint32_t symbol;
    uint32_t registers;
  };
  const char* record = section;
  while (record < section + section_size) {
    const auto header = read_as<InfoHeader>(record);
    record += sizeof header;
    if (header.attribute == InfoHeader::kRegisterCount) return read_as<Count>(record).registers;
    if (header.format == InfoHeader::kFormatWithBytes) record += header.size;
  }
  unknown("a cubin with no count of registers");
}

inline Cubin read_cubin(const char* file) {
  const auto header = read_as<Elf64_Ehdr>(file);
  const auto section_at = [&](int number) {
    return read_as<Elf64_Shdr>(file + header.e_shoff + number * header.e_shentsize);
  };
  const char* names = file + section_at(header.e_shstrndx).sh_offset;
  Cubin cubin;
  for (int number = 0; number < header.e_shnum; ++number) {
    const Elf64_Shdr section = section_at(number);
    const std::string name = names + section.sh_name;
    const char* contents = file + section.sh_offset;
    if (starts_with(name, ".nv_debug_ptx_txt")) cubin.ptx.assign(contents, section.sh_size);
    if (name == ".nv.info") {
      cubin.registers_per_thread = register_count_in(contents, section.sh_size);
    }
  }
  if (cubin.ptx.empty()) unknown("a cubin with no line information, since it holds no PTX");
  // The section ends each line with a zero.
  std::replace(cubin.ptx.begin(), cubin.ptx.end(), '\0', '\n');
  return cubin;
}
