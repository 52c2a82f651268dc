// A factor that the tensor cores of sm_90 and sm_100 read straight from shared memory. The PTX ISA
// describes this under "Shared Memory Layout and Swizzling". These reads are not counted as costs.
#pragma once

#include "fragments.h"

class SharedFactor {
 public:
  // `swizzle` is the length of a line in bytes, or 0 if the lines are not swizzled. The values of a
  // line lie along the depth, or across the strips if the factor is transposed.
  SharedFactor(Bits descriptor, int swizzle, bool is_transposed, Type type)
      : start_(bit_field(descriptor, 0, 14) * kChunkBytes),
        leading_offset_(bit_field(descriptor, 16, 14) * kChunkBytes),
        stride_offset_(bit_field(descriptor, 32, 14) * kChunkBytes),
        line_bytes_(swizzle ? swizzle : kChunkBytes),
        is_transposed_(is_transposed),
        type_(type) {
    if (bit_field(descriptor, 49, 3) != 0) unknown("a matrix descriptor with a base offset");
  }

  Factor read(SharedMemory& shared, int first_strip, int strips) const {
    Factor factor(strips);
    for (int strip = 0; strip < strips; ++strip) {
      for (int step = 0; step < depth_of(type_); ++step) {
        const uint32_t address = swizzled(start_ + offset_of(first_strip + strip, step));
        factor[strip][step] = type_.real(read_value(shared.at(address, type_.bytes()), type_));
      }
    }
    return factor;
  }

 private:
  static constexpr uint32_t kChunkBytes = 16;
  static constexpr uint32_t kTileLines = 8;

  // Eight lines make a tile. The descriptor's two offsets lead from one tile to the next.
  uint32_t offset_of(uint32_t strip, uint32_t step) const {
    const uint32_t line = is_transposed_ ? step : strip;
    const uint32_t byte = (is_transposed_ ? strip : step) * type_.bytes();
    const bool are_offsets_swapped = is_transposed_ && line_bytes_ == kChunkBytes;
    const uint32_t to_next_lines = are_offsets_swapped ? leading_offset_ : stride_offset_;
    const uint32_t to_next_bytes = are_offsets_swapped ? stride_offset_ : leading_offset_;
    const uint32_t tile = line / kTileLines * to_next_lines + byte / line_bytes_ * to_next_bytes;
    return tile + line % kTileLines * line_bytes_ + byte % line_bytes_;
  }

  // The chunks of a line change places, in another way for each 128 bytes, to spare bank conflicts.
  uint32_t swizzled(uint32_t address) const {
    const uint32_t chunks_in_line = line_bytes_ / kChunkBytes;
    const uint32_t pattern = address / 128 % chunks_in_line;
    return address ^ (pattern * kChunkBytes);
  }

  uint32_t start_;
  uint32_t leading_offset_;
  uint32_t stride_offset_;
  uint32_t line_bytes_;
  bool is_transposed_;
  Type type_;
};
