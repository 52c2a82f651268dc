// Sampling waits on memory, which a product leaves idle. So each product fetches, a few lines
// between its panels, what the next chunk will sample.
#pragma once

#include "basics.h"

class PrefetchQueue {
 public:
  void clear() { size_ = next_ = 0; }

  // Queues `count` rows of `length`, which begin `at` into the array and lie `step` apart. All
  // three are in bytes. Any address will do. A null array, or one too many, is left out.
  void add(const void* array, uintptr_t at, i64 length, i64 count, i64 step) {
    const bool rows_share_lines = length + kLineBytes > step;
    if (rows_share_lines) {
      length += (count - 1) * step;
      count = 1;
    }
    const uintptr_t start = reinterpret_cast<uintptr_t>(array) + at;
    if (array && size_ < kCapacity) queue_[size_++] = {start, line_of(start), length, count, step};
  }

  // Goes on from where the last call stopped.
  void fetch(i64 lines) {
    while (next_ < size_) {
      Rows& rows = queue_[next_];
      const uintptr_t end = rows.start + rows.length;
      for (; rows.next_line < end; rows.next_line += kLineBytes) {
        if (--lines < 0) return;
        prefetch<char>(nullptr, rows.next_line);
      }
      rows.start += rows.step;
      rows.next_line = line_of(rows.start);
      --rows.count;
      next_ += rows.count <= 0 ? 1 : 0;
    }
  }

 private:
  static constexpr int kCapacity = 96;

  static INLINE uintptr_t line_of(uintptr_t address) { return address / kLineBytes * kLineBytes; }

  // The rows that remain of one call of add.
  struct Rows {
    uintptr_t start, next_line;
    i64 length, count, step;
  };

  Rows queue_[kCapacity];
  int size_ = 0;
  int next_ = 0;
};
