// `wgmma` is the matrix product of sm_90. A group of four warps computes 64 rows, 16 in each. The
// right factor is in shared memory, and the left one is there or in registers.
//
// On a GPU the product runs in the background. Here it is done at once, so its waits do nothing.
#pragma once

#include "mma.h"
#include "shared_factor.h"

struct WarpGroupProduct {
  Type type;
  RegisterList sums;
  bool has_left_in_registers;
  RegisterList left;  // its patches, or else its descriptor
  RegisterNumber right_descriptor;
  RegisterNumber keeps_sums;
  bool is_left_transposed;
  bool is_right_transposed;

  int columns() const { return sums.size() * kLanes / kWarpRows; }

  SharedFactor factor_at(Bits descriptor, bool is_transposed) const {
    constexpr int kSwizzles[] = {0, 128, 64, 32};
    return SharedFactor(descriptor, kSwizzles[bit_field(descriptor, 62, 2)], is_transposed, type);
  }

  Factor left_rows(Warp& warp) const {
    if (has_left_in_registers) return factor_in_registers(warp, left, kWarpRows, type);
    const SharedFactor whole = factor_at(warp[left[0]][0], is_left_transposed);
    return whole.read(warp.memories.shared, warp.place_in_group() * kWarpRows, kWarpRows);
  }

  Factor right_columns(Warp& warp) const {
    const SharedFactor whole = factor_at(warp[right_descriptor][0], is_right_transposed);
    return whole.read(warp.memories.shared, 0, columns());
  }

  void operator()(Warp& warp) const {
    warp.require_all_lanes();
    const Factor rows = left_rows(warp);
    const Factor columns = right_columns(warp);
    for (size_t number = 0; number < sums.size(); ++number) {
      for (int lane = 0; lane < kLanes; ++lane) {
        Bits& sum = warp[sums[number]][lane];
        const float before = warp[keeps_sums][lane] & 1 ? float_of(sum) : 0;
        const auto [row, column] = place_of_sum(lane, number);
        sum = bits_of(add_products(before, rows[row], columns[column]));
      }
    }
  }
};

inline Action decode_wgmma(Statement& statement) {
  statement.expect({"sync", "aligned"});
  if (statement.take("fence") || statement.take("commit_group")) return do_nothing;
  if (statement.take("wait_group")) {
    statement.take_literal();
    return do_nothing;
  }
  statement.expect({"mma_async"});
  WarpGroupProduct product = {};
  product.type = take_factor_type(statement);
  product.sums = statement.take_registers();
  const std::string columns = std::to_string(product.columns());
  const std::string depth = std::to_string(depth_of(product.type));
  statement.expect({"m64n" + columns + "k" + depth});
  product.has_left_in_registers = statement.is_at_list();
  product.left = statement.take_registers();
  product.right_descriptor = statement.take_register();
  product.keeps_sums = statement.take_register();
  if (statement.take_literal() != 1 || statement.take_literal() != 1) unknown("a negated factor");
  if (product.type.kind != Type::kTf32) {
    if (!product.has_left_in_registers) product.is_left_transposed = statement.take_literal();
    product.is_right_transposed = statement.take_literal();
  }
  return product;
}
