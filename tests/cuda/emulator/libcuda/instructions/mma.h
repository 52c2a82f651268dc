// `mma` is the matrix product of sm_80, sm_89 and sm_120. One warp computes 16 x 8 sums, and has
// both factors in its registers.
#pragma once

#include "fragments.h"

// Takes the type of the sums, and then those of the two factors.
inline Type take_factor_type(Statement& statement) {
  statement.expect({"f32"});
  const Type left = statement.take_type();
  const Type right = statement.take_type();
  if (!left.is_float() || left.kind != right.kind) unknown("a product of these types");
  return left;
}

inline Action decode_mma(Statement& statement) {
  statement.expect({"sync", "aligned", "row", "col"});
  statement.ignore({"m16n8k8", "m16n8k16"});  // The depth follows from the number of registers.
  const Type type = take_factor_type(statement);
  statement.expect({"f32"});
  const RegisterList results = statement.take_registers();
  const RegisterList left_patches = statement.take_registers();
  const RegisterList right_patches = statement.take_registers();
  const RegisterList sums = statement.take_registers();
  return [=](Warp& warp) {
    warp.require_all_lanes();
    const Factor left = factor_in_registers(warp, left_patches, kWarpRows, type);
    const Factor right = factor_in_registers(warp, right_patches, kPatchRows, type);
    for (int lane = 0; lane < kLanes; ++lane) {
      std::array<float, 4> totals;
      for (size_t number = 0; number < totals.size(); ++number) {
        const auto [row, column] = place_of_sum(lane, number);
        totals[number] = add_products(float_of(warp[sums[number]][lane]), left[row], right[column]);
      }
      for (size_t number = 0; number < totals.size(); ++number) {
        warp[results[number]][lane] = bits_of(totals[number]);
      }
    }
  };
}
