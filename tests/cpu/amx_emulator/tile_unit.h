// An emulator of one thread's AMX unit. Each instruction faults where Intel's manual says that it
// does, and also where it touches memory that AddressSanitizer has poisoned.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <xmmintrin.h>

// This is null unless the process has AddressSanitizer, which cannot see into assembly by itself.
extern "C" __attribute__((weak)) void* __asan_region_is_poisoned(const void* start, size_t bytes);

// The rule that an instruction broke, or null.
using Fault = const char*;
constexpr Fault kNoFault = nullptr;

class TileUnit {
 public:
  Fault configure(const uint8_t* memory) {
    Configuration asked;
    if (is_poisoned(memory, sizeof asked)) return "the configuration is outside its buffer";
    memcpy(&asked, memory, sizeof asked);
    if (asked.palette == 0) return release();
    if (Fault fault = check_configuration(asked)) return fault;
    release();
    for (int number = 0; number < kTiles; ++number) {
      tiles_[number].rows = asked.rows[number];
      tiles_[number].row_bytes = asked.row_bytes[number];
    }
    return kNoFault;
  }

  Fault release() {
    for (Tile& tile : tiles_) tile = {};
    return kNoFault;
  }

  Fault zero(int number) {
    if (Fault fault = check_configured(number)) return fault;
    memset(tiles_[number].values, 0, sizeof tiles_[number].values);
    return kNoFault;
  }

  Fault load(int number, const uint8_t* memory, int64_t step) {
    if (Fault fault = check_transfer(number, memory, step)) return fault;
    Tile& tile = tiles_[number];
    for (int row = 0; row < tile.rows; ++row) {
      memcpy(tile.values[row], memory + row * step, tile.row_bytes);
    }
    return kNoFault;
  }

  Fault store(int number, uint8_t* memory, int64_t step) const {
    if (Fault fault = check_transfer(number, memory, step)) return fault;
    const Tile& tile = tiles_[number];
    for (int row = 0; row < tile.rows; ++row) {
      memcpy(memory + row * step, tile.values[row], tile.row_bytes);
    }
    return kNoFault;
  }

  Fault multiply(int sum, int left, int right) {
    if (Fault fault = check_product(sum, left, right)) return fault;
    // The unit rounds to nearest and takes a subnormal for zero, whatever the thread has chosen.
    constexpr unsigned kSubnormalsAreZero = 0x0040;
    const unsigned earlier_mode = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON | kSubnormalsAreZero);
    add_product(tiles_[sum], tiles_[left], tiles_[right]);
    _mm_setcsr(earlier_mode);
    return kNoFault;
  }

 private:
  static constexpr int kTiles = 8;
  static constexpr int kMostRows = 16;
  static constexpr int kMostColumns = 16;
  static constexpr int kValueBytes = 4;  // A value is a float, or a pair of bfloat16.

  struct Tile {
    int rows;  // A tile that is not configured has none.
    int row_bytes;
    uint32_t values[kMostRows][kMostColumns];

    int columns() const { return row_bytes / kValueBytes; }
  };

  // The 64 bytes that ldtilecfg reads.
  struct Configuration {
    uint8_t palette;
    uint8_t start_row;
    uint8_t reserved[14];
    uint16_t row_bytes[kTiles];
    uint8_t reserved_row_bytes[16];
    uint8_t rows[kTiles];
    uint8_t reserved_rows[8];
  };

  static bool is_poisoned(const uint8_t* memory, size_t bytes) {
    return __asan_region_is_poisoned && __asan_region_is_poisoned(memory, bytes);
  }

  template <size_t Length>
  static bool is_zero(const uint8_t (&bytes)[Length]) {
    constexpr uint8_t kZeros[Length] = {};
    return memcmp(bytes, kZeros, Length) == 0;
  }

  static Fault check_configuration(const Configuration& asked) {
    if (asked.palette != 1) return "there is no such palette";
    // The hardware would leave out the first rows of the next load, as after an interruption.
    if (asked.start_row != 0) return "the emulator knows no start row but the first";
    const bool has_only_eight = is_zero(asked.reserved_row_bytes) && is_zero(asked.reserved_rows);
    if (!is_zero(asked.reserved) || !has_only_eight) return "a reserved byte is not zero";
    for (int number = 0; number < kTiles; ++number) {
      const int rows = asked.rows[number];
      const int row_bytes = asked.row_bytes[number];
      if (rows > kMostRows || row_bytes > kMostColumns * kValueBytes) return "a tile is too large";
      if ((rows == 0) != (row_bytes == 0)) return "only one side of a tile is zero";
    }
    return kNoFault;
  }

  Fault check_configured(int number) const {
    if (number >= kTiles) return "there is no such tile";
    return tiles_[number].rows == 0 ? "a tile is not configured" : kNoFault;
  }

  Fault check_whole_values(int number) const {
    if (Fault fault = check_configured(number)) return fault;
    return tiles_[number].row_bytes % kValueBytes != 0 ? "a row ends within a value" : kNoFault;
  }

  Fault check_transfer(int number, const uint8_t* memory, int64_t step) const {
    if (Fault fault = check_whole_values(number)) return fault;
    const Tile& tile = tiles_[number];
    for (int row = 0; row < tile.rows; ++row) {
      if (is_poisoned(memory + row * step, tile.row_bytes)) return "a row is outside its buffer";
    }
    return kNoFault;
  }

  Fault check_product(int sum, int left, int right) const {
    if (sum == left || sum == right || left == right) return "a product names one tile twice";
    const int numbers[] = {sum, left, right};
    for (int number : numbers) {
      if (Fault fault = check_whole_values(number)) return fault;
    }
    if (tiles_[sum].rows != tiles_[left].rows) return "a product's rows do not match";
    if (tiles_[sum].columns() != tiles_[right].columns()) return "a product's columns do not match";
    if (tiles_[left].columns() != tiles_[right].rows) return "a product's depths do not match";
    return kNoFault;
  }

  static float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }
  static float first_of(uint32_t pair) { return as_float(pair << 16); }
  static float second_of(uint32_t pair) { return as_float(pair & 0xFFFF0000); }

  // The pairs' first and second values have sums of their own, which meet only at the end.
  // This is not inlined, so that its arithmetic stays between the two changes of mode.
  __attribute__((noinline)) static void add_product(Tile& sum, const Tile& left,
                                                    const Tile& right) {
    for (int row = 0; row < sum.rows; ++row) {
      float firsts[kMostColumns] = {};
      float seconds[kMostColumns] = {};
      for (int depth = 0; depth < right.rows; ++depth) {
        const uint32_t left_pair = left.values[row][depth];
        for (int column = 0; column < right.columns(); ++column) {
          const uint32_t right_pair = right.values[depth][column];
          firsts[column] += first_of(left_pair) * first_of(right_pair);
          seconds[column] += second_of(left_pair) * second_of(right_pair);
        }
      }
      for (int column = 0; column < sum.columns(); ++column) {
        const float total = as_float(sum.values[row][column]) + (firsts[column] + seconds[column]);
        memcpy(&sum.values[row][column], &total, sizeof total);
      }
    }
  }

  Tile tiles_[kTiles];
};
