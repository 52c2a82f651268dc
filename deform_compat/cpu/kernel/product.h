// A matrix product for operands that are already in the cache. README.h defines the words.
#pragma once

#include "pairs.h"
#include "prefetch.h"

// A panel's sums and one row of the right factor must fit the vector registers.
#if VECTOR_BYTES == 64 || defined(__aarch64__)  // These have 32 registers.
constexpr int kPanelRows = 8, kPanelVectors = 3;
#elif VECTOR_BYTES == 32  // A panel's row is one whole line here, so the panel stays in the cache.
constexpr int kPanelRows = 6, kPanelVectors = 2;
#else
constexpr int kPanelRows = 4, kPanelVectors = 3;
#endif

// So much of each factor is used again and again while it is in the cache.
constexpr i64 kRowsAtOnce = 96;
constexpr i64 kDepthAtOnce = 320;
// One line is prefetched for so many multiplications of vectors.
constexpr i64 kMultiplicationsPerLine = 48;

// Whether this build can multiply pairs. Code for pairs must still compile in the others.
template <class T>
constexpr bool kHasPairs = VECTOR_BYTES == 64 && sizeof(T) == 4;

// result[row][column] = the sum over the depth of left[row][depth] * right[depth][column].
// Vectors run along the columns. Left is read one value at a time, so it may lie either way round.
template <class T>
struct Product {
  const T* left;
  i64 left_row_step, left_depth_step;
  const T* right;
  i64 right_step;
  T* result;
  i64 result_step;
  i64 depth;
  bool adds_to_result;
};

// With Paired, each float of both factors is a pair, and both products count.
template <bool Paired, class T>
INLINE void multiply_add(Wide<T>& sum, T left, Wide<T> right) {
  if constexpr (Paired) {
    const auto left_in_all_lanes = Vector<uint32_t, kWide<T>>{} + bits_as<uint32_t>(left);
    add_pair_products(sum, bits_as<Wide<T>>(left_in_all_lanes), right);
  } else {
    sum += left * right;
  }
}

// Rounds an even number of rows to bfloat16, and makes one row of pairs from each two. It may
// work in place.
template <class T>
void pair_rows(T* to, const T* from, i64 step, i64 rows, i64 length) {
  if constexpr (kHasPairs<T>) {
    for (; rows > 0; rows -= 2, from += 2 * step, to += step) {
      for (i64 at = 0; at < length; at += kWide<T>) {
        const auto low = bfloat16_bits(load<kWide<T>>(from + at));
        const auto high = bfloat16_bits(load<kWide<T>>(from + step + at));
        store(to + at, bits_as<Wide<T>>(low | high << 16));
      }
    }
  }
}

template <class T, bool Paired, int Rows, int Vectors>
NOINLINE void multiply_panel(const Product<T>& product, i64 first_row, i64 first_column) {
  const i64 row_step = product.left_row_step;
  const i64 depth_step = product.left_depth_step;
  const i64 right_step = product.right_step;
  const i64 result_step = product.result_step;
  const T* left = product.left + first_row * row_step;
  const T* right = product.right + first_column;
  T* result = product.result + first_row * result_step + first_column;

  Wide<T> sums[Rows][Vectors];
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int vector = 0; vector < Vectors; ++vector)
      sums[row][vector] = Wide<T>{};
    __builtin_prefetch(result + row * result_step, /*for writing*/ 1);
  }

#pragma GCC unroll 2
  for (i64 to_do = product.depth; to_do > 0; --to_do, left += depth_step, right += right_step) {
    Wide<T> values[Vectors];
    UNROLL for (int vector = 0; vector < Vectors; ++vector)
      values[vector] = load<kWide<T>>(right + vector * kWide<T>);
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int vector = 0; vector < Vectors; ++vector) {
        multiply_add<Paired, T>(sums[row][vector], left[row * row_step], values[vector]);
      }
    }
  }

  const bool adds = product.adds_to_result;
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int vector = 0; vector < Vectors; ++vector) {
      T* to = result + row * result_step + vector * kWide<T>;
      store(to, adds ? sums[row][vector] + load<kWide<T>>(to) : sums[row][vector]);
    }
  }
}

// Calls the multiply_panel that was compiled for exactly so many rows and vectors.
template <class T, bool Paired, int Rows = kPanelRows, int Vectors = kPanelVectors>
INLINE void multiply_sized(const Product<T>& product, i64 row, i64 column, i64 rows, i64 vectors) {
  if constexpr (Rows > 1) {
    if (rows < Rows) {
      return multiply_sized<T, Paired, Rows - 1, Vectors>(product, row, column, rows, vectors);
    }
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) {
      return multiply_sized<T, Paired, Rows, Vectors - 1>(product, row, column, rows, vectors);
    }
  }
  multiply_panel<T, Paired, Rows, Vectors>(product, row, column);
}

// The last two panels share what remains evenly, since a small one would wait on its own sums.
INLINE i64 next_panel_size(i64 remaining, i64 most) {
  return remaining <= most ? remaining : smaller(most, (remaining + 1) / 2);
}

// `columns` must be a whole number of wide vectors.
template <class T, bool Paired = false>
void multiply(Product<T> product, i64 rows, i64 columns, PrefetchQueue& ahead) {
  const i64 vectors = columns / kWide<T>;
  const i64 depth = product.depth;
  const i64 depth_at_once =
      depth <= kDepthAtOnce ? depth : divide_up(depth, divide_up(depth, kDepthAtOnce));
  for (i64 done = 0; done < depth; done += depth_at_once) {
    product.depth = smaller(depth_at_once, depth - done);
    for (i64 first_row = 0; first_row < rows; first_row += kRowsAtOnce) {
      const i64 end_row = smaller(first_row + kRowsAtOnce, rows);
      for (i64 vector = 0, width; vector < vectors; vector += width) {
        width = next_panel_size(vectors - vector, kPanelVectors);
        for (i64 row = first_row, height; row < end_row; row += height) {
          height = next_panel_size(end_row - row, kPanelRows);
          ahead.fetch(product.depth * height * width / kMultiplicationsPerLine + 1);
          multiply_sized<T, Paired>(product, row, vector * kWide<T>, height, width);
        }
      }
    }
    product.left += depth_at_once * product.left_depth_step;
    product.right += depth_at_once * product.right_step;
    product.adds_to_result = true;
  }
}

// Computes one column of the result by dot products, for a left factor whose rows are contiguous.
// `spare` needs room for `depth` values.
template <class T>
void multiply_column(const Product<T>& product, i64 rows, i64 column, T* spare) {
  constexpr int lanes = kWide<T>;
  for (i64 at = 0; at < product.depth; ++at) {
    spare[at] = product.right[at * product.right_step + column];
  }
  const i64 in_vectors = product.depth / lanes * lanes;
  for (i64 row = 0; row < rows; ++row) {
    const T* left = product.left + row * product.left_row_step;
    T& result = product.result[row * product.result_step + column];
    T sum = 0;
    Wide<T> partial{};
    for (i64 at = 0; at < in_vectors; at += lanes) {
      partial += load<lanes>(left + at) * load<lanes>(spare + at);
    }
    for (i64 at = in_vectors; at < product.depth; ++at) sum += left[at] * spare[at];
    for (int lane = 0; lane < lanes; ++lane) sum += partial[lane];
    result = product.adds_to_result ? result + sum : sum;
  }
}
