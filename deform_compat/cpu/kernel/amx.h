// The product of bfloat16 pairs on Intel's matrix unit, whose eight registers hold 16x16 words.
#pragma once

#include "product.h"
#include "system.h"

constexpr i64 kAmxSide = 16;

// These headers only show that the compiler is recent enough to know the instructions.
#if defined(__AVX512F__) && (__has_include(<amxtileintrin.h>) || __has_include(<amxintrin.h>))
#define AMX(...) asm volatile(__VA_ARGS__)
inline bool can_use_amx() {
  constexpr uint32_t kUnitAndBfloat16 = 1 << 24 | 1 << 22;
  return (ask_processor(7, 0).d & kUnitAndBfloat16) == kUnitAndBfloat16 && system_grants_amx();
}
#else
#define AMX(...) __builtin_trap()
inline bool can_use_amx() { return false; }
#endif

// Holds this thread's unit for products of one depth. Registers 0 to 3 are sums, 4 and 5 come from
// the left factor, 6 and 7 from the right.
class AmxProduct {
 public:
  AmxProduct(i64 most_rows, i64 depth) : height_(smaller(most_rows, kAmxSide)), slice_(kAmxSide) {
    while (depth % slice_) --slice_;  // reading past the depth could bring in another group's NaN
    struct {
      uint8_t palette, reserved[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    } shapes{1};
    for (int r = 0; r < 8; ++r) {
      shapes.rows[r] = r < 6 ? height_ : slice_;
      shapes.row_bytes[r] = sizeof(float) * (r == 4 || r == 5 ? slice_ : kAmxSide);
    }
    AMX("ldtilecfg %0" : : "m"(shapes));
  }
  AmxProduct(const AmxProduct&) = delete;
  ~AmxProduct() { AMX("tilerelease"); }

  // Left and the result need room for kAmxSide more rows, whose values do not matter.
  void multiply(const Product<float>& p, i64 rows, i64 columns, PrefetchQueue& ahead) const {
    for (i64 row = 0; row < rows; row += 2 * height_) {
      for (i64 column = 0; column < columns; column += 2 * kAmxSide) {
        ahead.fetch(p.depth / 2);
        multiply_block(p, row, column, row + height_ < rows, column + kAmxSide < columns);
      }
    }
  }

 private:
  template <int Register>
  static INLINE void fetch(const float* from, i64 step) {
    AMX("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(step), "i"(Register) : "memory");
  }

  template <int Sum>
  static INLINE void begin(const Product<float>& p, const float* result) {
    if (p.add) return fetch<Sum>(result, p.result_step);
    AMX("tilezero %%tmm%c0" : : "i"(Sum));
  }

  template <int Sum>
  static INLINE void add() {
    AMX("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(4 + Sum / 2), "i"(6 + Sum % 2));
  }

  template <int Sum>
  static INLINE void end(float* result, i64 step) {
    AMX("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(result), "r"(step), "i"(Sum) : "memory");
  }

  INLINE void multiply_block(const Product<float> p, i64 row, i64 column, bool tall,
                             bool wide) const {
    float* const upper = p.result + row * p.result_step + column;
    float* const lower = upper + height_ * p.result_step;
    begin<0>(p, upper);
    if (wide) begin<1>(p, upper + kAmxSide);
    if (tall) begin<2>(p, lower);
    if (tall && wide) begin<3>(p, lower + kAmxSide);
    for (i64 d = 0; d < p.depth; d += slice_) {
      const float* left = p.left + row * p.left_row_step + d;
      const float* right = p.right + d * p.right_step + column;
      fetch<4>(left, p.left_row_step);
      fetch<6>(right, p.right_step);
      add<0>();
      if (wide) fetch<7>(right + kAmxSide, p.right_step), add<1>();
      if (tall) fetch<5>(left + height_ * p.left_row_step, p.left_row_step), add<2>();
      if (tall && wide) add<3>();
    }
    end<0>(upper, p.result_step);
    if (wide) end<1>(upper + kAmxSide, p.result_step);
    if (tall) end<2>(lower, p.result_step);
    if (tall && wide) end<3>(lower + kAmxSide, p.result_step);
  }

  i64 height_, slice_;
};
