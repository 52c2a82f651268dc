// How a matrix is spread over the registers of a warp. A lane's share is called its fragment.
//
// The unit is a patch of 8 rows, in which four lanes share each row. A lane has one TF32 value of
// the row, or two neighbours of any other type:
//
//     row 0:  lane 0   lane 1   lane 2   lane 3
//     row 1:  lane 4   lane 5   lane 6   lane 7
//     ...
#pragma once

#include "transfers.h"

constexpr int kPatchRows = 8;
constexpr int kLanesInRow = 4;
constexpr int kWarpRows = 16;  // of the left factor and of the result, in one warp

// One instruction multiplies 32 bytes along the depth: 16 values of a half type, or 8 of TF32.
constexpr int kDepthBytes = 32;
inline int depth_of(Type type) { return kDepthBytes / type.bytes(); }

// A row of the left factor, or a column of the right one. TF32 leaves half of it at zero.
using Strip = std::array<float, 16>;
using Factor = std::vector<Strip>;

// This adds in float32, from first to last. The tensor cores have an order and a rounding of their
// own, which NVIDIA does not specify.
inline float add_products(float sum, const Strip& left, const Strip& right) {
  for (size_t step = 0; step < left.size(); ++step) sum += left[step] * right[step];
  return sum;
}

// Each register is one patch. The patches run down the strips first, and then along the depth.
inline Factor factor_in_registers(Warp& warp, const RegisterList& patches, int strips, Type type) {
  const int values_in_lane = 32 / type.width;
  const int patches_down = strips / kPatchRows;
  Factor factor(strips);
  for (size_t patch = 0; patch < patches.size(); ++patch) {
    const int first_strip = patch % patches_down * kPatchRows;
    const int first_step = patch / patches_down * kLanesInRow * values_in_lane;
    for (int lane = 0; lane < kLanes; ++lane) {
      Strip& strip = factor[first_strip + lane / kLanesInRow];
      const int step = first_step + lane % kLanesInRow * values_in_lane;
      for (int value = 0; value < values_in_lane; ++value) {
        strip[step + value] = type.real(type.element(warp[patches[patch]][lane], value));
      }
    }
  }
  return factor;
}

struct Place {
  int row;
  int column;
};

// Where a lane's nth float32 sum belongs. A patch takes two registers, and patches run down first.
inline Place place_of_sum(int lane, int number) {
  const int patch = number / 2;
  const int row = patch % 2 * kPatchRows + lane / kLanesInRow;
  const int column = patch / 2 * kPatchRows + lane % kLanesInRow * 2 + number % 2;
  return {row, column};
}

// `ldmatrix` and `stmatrix` move up to four patches of 16-bit values between registers and shared
// memory. Lanes 0 to 7 give the addresses of the first patch's rows, and so on.
inline Action decode_patch_transfer(Statement& statement) {
  constexpr int kRowBytes = 16;
  statement.expect({"sync", "aligned", "m8n8", "b16"});
  expect_shared_address(statement);
  const bool is_transposed = statement.take("trans");
  const bool is_load = statement.name() == "ldmatrix";
  RegisterList patches;
  if (is_load) patches = statement.take_registers();
  const Address address = statement.take_address();
  if (!is_load) patches = statement.take_registers();
  statement.expect({"x" + std::to_string(patches.size())});

  return [=](Warp& warp) {
    warp.require_all_lanes();
    SharedMemory& shared = warp.memories.shared;
    Request rows = request_of(warp, address, kRowBytes, Space::kShared);
    rows.lanes.mask >>= kLanes - patches.size() * kPatchRows;
    shared.admit(rows);
    const auto value_at = [&](int patch, Place place) {
      if (is_transposed) std::swap(place.row, place.column);
      uint8_t* row = shared.at(rows.addresses[patch * kPatchRows + place.row], kRowBytes);
      return reinterpret_cast<uint16_t*>(row) + place.column;
    };
    for (size_t patch = 0; patch < patches.size(); ++patch) {
      for (int lane = 0; lane < kLanes; ++lane) {
        uint16_t* low = value_at(patch, place_of_sum(lane, 0));
        uint16_t* high = value_at(patch, place_of_sum(lane, 1));
        Bits& pair = warp[patches[patch]][lane];
        if (is_load) {
          pair = Bits{*high} << 16 | *low;
        } else {
          *low = pair;
          *high = pair >> 16;
        }
      }
    }
  };
}
