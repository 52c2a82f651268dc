// The product of pairs on AMX, Intel's matrix unit. It has eight registers of 16 x 16 floats.
#pragma once

#include "product.h"
#include "system.h"

constexpr i64 kAmxSide = 16;

// These headers only show that the compiler is recent enough to know the instructions.
#if defined(__AVX512F__) && (__has_include(<amxtileintrin.h>) || __has_include(<amxintrin.h>))
#define AMX(...) asm volatile(__VA_ARGS__)
inline bool can_use_amx() {
  constexpr uint32_t kUnitAndBfloat16 = 1 << 24 | 1 << 22;
  return (cpuid(7, 0).edx & kUnitAndBfloat16) == kUnitAndBfloat16 && system_grants_amx();
}
#else
#define AMX(...) __builtin_trap()
inline bool can_use_amx() { return false; }
#endif

// Holds this thread's unit, set up for products of one depth. A panel uses the registers so:
//
//                   right factor
//                     6     7
//     left     4      0     1        Registers 0 to 3 hold the sums.
//     factor   5      2     3
class AmxProduct {
 public:
  AmxProduct(i64 most_rows, i64 depth)
      : height_(smaller(most_rows, kAmxSide)), depth_at_once_(kAmxSide) {
    // This must divide the depth. Reading past the depth could bring in another group's NaN.
    while (depth % depth_at_once_ != 0) --depth_at_once_;
    struct {
      uint8_t palette, reserved[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    } shapes{/*palette*/ 1};
    for (int number = 0; number < 8; ++number) {
      const bool is_left = number == 4 || number == 5;
      const bool is_right = number >= 6;
      shapes.rows[number] = is_right ? depth_at_once_ : height_;
      shapes.row_bytes[number] = sizeof(float) * (is_left ? depth_at_once_ : kAmxSide);
    }
    AMX("ldtilecfg %0" : : "m"(shapes));
  }
  AmxProduct(const AmxProduct&) = delete;
  ~AmxProduct() { AMX("tilerelease"); }

  // The left factor and the result need room for kAmxSide more rows, whose values do not matter.
  void multiply(const Product<float>& product, i64 rows, i64 columns, PrefetchQueue& ahead) const {
    for (i64 row = 0; row < rows; row += 2 * height_) {
      for (i64 column = 0; column < columns; column += 2 * kAmxSide) {
        ahead.fetch(product.depth / 2);
        multiply_panel(product, row, column, /*has_lower=*/row + height_ < rows,
                       /*has_right=*/column + kAmxSide < columns);
      }
    }
  }

 private:
  INLINE void multiply_panel(const Product<float> product, i64 row, i64 column, bool has_lower,
                             bool has_right) const {
    float* const upper = product.result + row * product.result_step + column;
    float* const lower = upper + height_ * product.result_step;
    start_sum<0>(product, upper);
    if (has_right) start_sum<1>(product, upper + kAmxSide);
    if (has_lower) start_sum<2>(product, lower);
    if (has_lower && has_right) start_sum<3>(product, lower + kAmxSide);

    for (i64 done = 0; done < product.depth; done += depth_at_once_) {
      const float* left = product.left + row * product.left_row_step + done;
      const float* right = product.right + done * product.right_step + column;
      load_register<4>(left, product.left_row_step);
      load_register<6>(right, product.right_step);
      add_product<0>();
      if (has_right) {
        load_register<7>(right + kAmxSide, product.right_step);
        add_product<1>();
      }
      if (has_lower) {
        load_register<5>(left + height_ * product.left_row_step, product.left_row_step);
        add_product<2>();
      }
      if (has_lower && has_right) add_product<3>();
    }

    store_sum<0>(upper, product.result_step);
    if (has_right) store_sum<1>(upper + kAmxSide, product.result_step);
    if (has_lower) store_sum<2>(lower, product.result_step);
    if (has_lower && has_right) store_sum<3>(lower + kAmxSide, product.result_step);
  }

  template <int Register>
  static INLINE void load_register(const float* from, i64 step) {
    AMX("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(step), "i"(Register) : "memory");
  }

  template <int Sum>
  static INLINE void start_sum(const Product<float>& product, const float* result) {
    if (product.adds_to_result) return load_register<Sum>(result, product.result_step);
    AMX("tilezero %%tmm%c0" : : "i"(Sum));
  }

  template <int Sum>
  static INLINE void add_product() {
    [[maybe_unused]] constexpr int left = 4 + Sum / 2;
    [[maybe_unused]] constexpr int right = 6 + Sum % 2;
    AMX("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(left), "i"(right));
  }

  template <int Sum>
  static INLINE void store_sum(float* result, i64 step) {
    AMX("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(result), "r"(step), "i"(Sum) : "memory");
  }

  i64 height_;  // the rows of the result in one register
  i64 depth_at_once_;
};
