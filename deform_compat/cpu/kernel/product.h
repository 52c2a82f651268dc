// A matrix product for operands that are already in cache.
#pragma once

#include "pairs.h"
#include "prefetch.h"

#if VECTOR_BYTES == 64 || defined(__aarch64__)  // 32 vector registers
constexpr int kPanelRows = 8, kPanelVectors = 3;
#elif VECTOR_BYTES == 32  // a panel's row is one whole cache line, so the panel stays in the cache
constexpr int kPanelRows = 6, kPanelVectors = 2;
#else
constexpr int kPanelRows = 4, kPanelVectors = 3;
#endif
constexpr i64 kRowsAtOnce = 96, kDepthAtOnce = 320, kProductsPerLine = 48;

// Rows an even number of cache lines apart would crowd into a few of the cache's sets.
template <class T>
i64 odd_lines(i64 length) {
  return round_up(length, 64 / sizeof(T)) | 64 / sizeof(T);
}

// The builds that can multiply pairs of bfloat16 values.
template <class T>
constexpr bool kHasPairs = VECTOR_BYTES == 64 && sizeof(T) == 4;

// With Paired, each float of the factors stands for two bfloat16 values, and both products count.
template <bool Paired, class T>
INLINE void multiply_add(Wide<T>& sum, T left, Wide<T> right) {
  if constexpr (Paired) {
    add_pair_products(sum, bits_as<Wide<T>>(Vector<uint32_t, 16>{} + bits_as<uint32_t>(left)),
                      right);
  } else {
    sum += left * right;
  }
}

// Rounds an even number of rows to bfloat16, and makes one row of pairs from each two.
template <class T>
void pair_rows(T* to, const T* from, i64 step, i64 rows, i64 length) {
  if constexpr (kHasPairs<T>) {
    for (; rows > 0; rows -= 2, from += 2 * step, to += step) {
      for (i64 at = 0; at < length; at += kWide<T>) {
        const auto low = bfloat16_bits(load<kWide<T>>(from + at));
        store(to + at,
              bits_as<Wide<T>>(low | bfloat16_bits(load<kWide<T>>(from + step + at)) << 16));
      }
    }
  }
}

// result (+)= left * right. Left is read one value at a time, so it may lie either way round.
template <class T>
struct Product {
  const T* left;
  i64 left_row_step, left_depth_step;
  const T* right;
  i64 right_step;
  T* result;
  i64 result_step;
  i64 depth;
  bool add;
};

template <class T, bool Paired, int Rows, int Vectors>
__attribute__((noinline)) void multiply_panel(const Product<T>& p, i64 row, i64 column) {
  const i64 row_step = p.left_row_step, depth_step = p.left_depth_step;
  const i64 right_step = p.right_step, result_step = p.result_step;
  const T* left = p.left + row * row_step;
  const T* right = p.right + column;
  T* result = p.result + row * result_step + column;
  Wide<T> sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v)
      sums[r][v] = Wide<T>{};
    __builtin_prefetch(result + r * result_step, 1);
  }
#pragma GCC unroll 2
  for (i64 d = p.depth; d > 0; --d, left += depth_step, right += right_step) {
    Wide<T> values[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v)
      values[v] = load<kWide<T>>(right + v * kWide<T>);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        multiply_add<Paired, T>(sums[r][v], left[r * row_step], values[v]);
      }
    }
  }
  const bool add = p.add;
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      T* target = result + r * result_step + v * kWide<T>;
      store(target, add ? sums[r][v] + load<kWide<T>>(target) : sums[r][v]);
    }
  }
}

// Picks the panel of exactly this size.
template <class T, bool Paired, int Rows = kPanelRows, int Vectors = kPanelVectors>
INLINE void multiply_sized(const Product<T>& p, i64 row, i64 column, i64 rows, i64 vectors) {
  if constexpr (Rows > 1) {
    if (rows < Rows)
      return multiply_sized<T, Paired, Rows - 1, Vectors>(p, row, column, rows, vectors);
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) {
      return multiply_sized<T, Paired, Rows, Vectors - 1>(p, row, column, rows, vectors);
    }
  }
  multiply_panel<T, Paired, Rows, Vectors>(p, row, column);
}

// The last two panels share what is left, since a thin one would wait on its own sums.
INLINE i64 next_panel(i64 left, i64 most) {
  return left <= most ? left : smaller(most, (left + 1) / 2);
}

// `columns` is a multiple of the widest vector.
template <class T, bool Paired = false>
void multiply(Product<T> p, i64 rows, i64 columns, PrefetchQueue& ahead) {
  const i64 vectors = columns / kWide<T>;
  const i64 depth = p.depth, slice = depth <= kDepthAtOnce
                                         ? depth
                                         : divide_up(depth, divide_up(depth, kDepthAtOnce));
  for (i64 done = 0; done < depth; done += slice) {
    p.depth = smaller(slice, depth - done);
    for (i64 first = 0; first < rows; first += kRowsAtOnce) {
      const i64 end = smaller(first + kRowsAtOnce, rows);
      for (i64 v = 0, width; v < vectors; v += width) {
        width = next_panel(vectors - v, kPanelVectors);
        for (i64 row = first, height; row < end; row += height) {
          height = next_panel(end - row, kPanelRows);
          ahead.fetch(p.depth * height * width / kProductsPerLine + 1);
          multiply_sized<T, Paired>(p, row, v * kWide<T>, height, width);
        }
      }
    }
    p.left += slice * p.left_depth_step;
    p.right += slice * p.right_step;
    p.add = true;
  }
}

// One column, by dot products along rows of left. `spare` has room for the column.
template <class T>
void multiply_column(const Product<T>& p, i64 rows, i64 column, T* spare) {
  constexpr int n = kWide<T>;
  for (i64 d = 0; d < p.depth; ++d) spare[d] = p.right[d * p.right_step + column];
  for (i64 row = 0, whole = p.depth / n * n; row < rows; ++row) {
    const T* left = p.left + row * p.left_row_step;
    T &result = p.result[row * p.result_step + column], sum = 0;
    Wide<T> partial{};
    for (i64 d = 0; d < whole; d += n) partial += load<n>(left + d) * load<n>(spare + d);
    for (i64 d = whole; d < p.depth; ++d) sum += left[d] * spare[d];
    for (int i = 0; i < n; ++i) sum += partial[i];
    result = p.add ? result + sum : sum;
  }
}
