// Sampling waits on memory, which a product leaves idle. So a product fetches the next step's data.
#pragma once

#include "vector.h"

class PrefetchQueue {
 public:
  void clear() { size_ = next_ = 0; }

  // `count` rows of bytes, the first of them `at` bytes into an array. Any address will do.
  void add(const void* array, uintptr_t at, i64 length, i64 count, i64 step) {
    if (length + 64 > step) length += (count - 1) * step, count = 1;
    const uintptr_t first = reinterpret_cast<uintptr_t>(array) + at;
    if (array && size_ < kMost) queue_[size_++] = {first, first / 64 * 64, length, count, step};
  }

  void fetch(i64 lines) {
    for (; next_ < size_; next_ += --queue_[next_].count <= 0) {
      Rows& rows = queue_[next_];
      for (const uintptr_t end = rows.first + rows.length; rows.line < end; rows.line += 64) {
        if (--lines < 0) return;
        prefetch<char>(nullptr, rows.line);
      }
      rows.first += rows.step, rows.line = rows.first / 64 * 64;
    }
  }

 private:
  static constexpr int kMost = 32;
  struct Rows {
    uintptr_t first, line;
    i64 length, count, step;
  } queue_[kMost];
  int size_ = 0, next_ = 0;
};
