// On sm_100, the memory in which the tensor cores keep their sums. It is a table of 32-bit cells.
#pragma once

#include <vector>

#include "../basics.h"

class TensorMemory {
 public:
  static constexpr uint32_t kRows = 128;
  static constexpr uint32_t kColumns = 512;

  void begin_block() { columns_.clear(); }

  // Gives the address of the first new column. Its cells read as NaN.
  uint32_t allocate(uint32_t count) {
    const uint32_t first = columns_.size();
    require(first + count <= kColumns, "tensor memory is full");
    columns_.resize(first + count, Column(kRows, ~uint32_t{0}));
    return first;
  }

  static uint32_t row_of(Bits address) { return bit_field(address, 16, 16); }
  static uint32_t column_of(Bits address) { return bit_field(address, 0, 16); }

  // The cell so many rows and columns on from the address.
  uint32_t& at(Bits address, uint32_t rows, uint32_t columns) {
    const uint32_t row = row_of(address) + rows;
    const uint32_t column = column_of(address) + columns;
    require(row < kRows && column < columns_.size(), "an address of tensor memory out of range");
    return columns_[column][row];
  }

 private:
  using Column = std::vector<uint32_t>;
  std::vector<Column> columns_;
};
