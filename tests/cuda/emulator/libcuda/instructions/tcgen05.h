// `tcgen05` is the matrix product of sm_100, and what goes with it. One thread starts the product
// for the whole block. The sums lie in tensor memory, from where each warp loads its own rows.
//
// On a GPU all this runs in the background. Here it is done at once, so its waits do nothing.
#pragma once

#include "mbarrier.h"
#include "shared_factor.h"

// The operand that gives a product's shape and types.
struct ProductShape {
  int rows;
  int columns;
  Type type;
  bool is_left_transposed;
  bool is_right_transposed;

  explicit ProductShape(Bits descriptor)
      : rows(bit_field(descriptor, 24, 5) * 16),
        columns(bit_field(descriptor, 17, 6) * 8),
        is_left_transposed(bit_field(descriptor, 15, 1)),
        is_right_transposed(bit_field(descriptor, 16, 1)) {
    const std::vector<std::string> type_names = {"f16", "bf16", "tf32"};
    type = kTypes.at(type_names.at(bit_field(descriptor, 7, 3)));
    const bool is_dense = bit_field(descriptor, 0, 4) == 0;
    const bool sums_in_float32 = bit_field(descriptor, 4, 2) == 1;
    const bool has_one_type = bit_field(descriptor, 7, 3) == bit_field(descriptor, 10, 3);
    const bool negates = bit_field(descriptor, 13, 2) != 0;
    if (!is_dense || !sums_in_float32 || !has_one_type || negates) unknown("this kind of product");
  }

  // A product of 64 rows uses the first half of each warp's 32 rows of tensor memory.
  int stored_row(int row) const {
    return rows == TensorMemory::kRows ? row : row / kWarpRows * kLanes + row % kWarpRows;
  }

  SharedFactor factor_at(Bits descriptor, bool is_transposed) const {
    const std::map<Bits, int> swizzles = {{0, 0}, {2, 128}, {4, 64}, {6, 32}};
    const auto swizzle = swizzles.find(bit_field(descriptor, 61, 3));
    if (swizzle == swizzles.end()) unknown("this swizzle");
    return SharedFactor(descriptor, swizzle->second, is_transposed, type);
  }
};

inline Factor factor_in_tensor_memory(TensorMemory& memory, Bits address, ProductShape shape) {
  const int values_in_cell = 32 / shape.type.width;
  Factor factor(shape.rows);
  for (int row = 0; row < shape.rows; ++row) {
    for (int step = 0; step < depth_of(shape.type); ++step) {
      const uint32_t cell = memory.at(address, shape.stored_row(row), step / values_in_cell);
      factor[row][step] = shape.type.real(shape.type.element(cell, step % values_in_cell));
    }
  }
  return factor;
}

inline Action decode_block_product(Statement& statement) {
  statement.ignore({"kind::f16", "kind::tf32"});  // The shape's descriptor says the same.
  const Address sums = statement.take_address();
  const bool has_left_in_tensor_memory = statement.is_at_address();
  const Address left_operand =
      has_left_in_tensor_memory ? statement.take_address() : Address{statement.take_register(), 0};
  const RegisterNumber right_descriptor = statement.take_register();
  const RegisterNumber shape_descriptor = statement.take_register();
  const RegisterNumber keeps_sums = statement.take_register();
  return [=](Warp& warp) {
    SharedMemory& shared = warp.memories.shared;
    TensorMemory& memory = warp.memories.tensor;
    for (const int lane : warp.active) {
      const ProductShape shape(warp[shape_descriptor][lane]);
      const Bits left_place = warp.address(left_operand, lane);
      const Factor left =
          has_left_in_tensor_memory
              ? factor_in_tensor_memory(memory, left_place, shape)
              : shape.factor_at(left_place, shape.is_left_transposed).read(shared, 0, shape.rows);
      const Factor right = shape.factor_at(warp[right_descriptor][lane], shape.is_right_transposed)
                               .read(shared, 0, shape.columns);
      for (int column = 0; column < shape.columns; ++column) {
        for (int row = 0; row < shape.rows; ++row) {
          uint32_t& sum = memory.at(warp.address(sums, lane), shape.stored_row(row), column);
          const float before = warp[keeps_sums][lane] & 1 ? float_of(sum) : 0;
          sum = bits_of(add_products(before, left[row], right[column]));
        }
      }
    }
  };
}

// Each lane loads or stores a run of cells in one row. Either each has its own row, or the two
// halves of the warp take the same 16 rows, some columns apart.
inline Action decode_cell_transfer(Statement& statement, bool is_load) {
  const int rows = statement.take_one_of<int>({{"32x32b", 32}, {"16x32bx2", 16}});
  RegisterList registers;
  if (is_load) registers = statement.take_registers();
  const Address address = statement.take_address();
  const int columns_apart = rows < kLanes ? statement.take_literal() : 0;
  if (!is_load) registers = statement.take_registers();
  statement.expect({"x" + std::to_string(registers.size())});
  return [=](Warp& warp) {
    warp.require_all_lanes();
    for (int lane = 0; lane < kLanes; ++lane) {
      const Bits start = warp.address(address, lane);
      const int owner = (TensorMemory::row_of(start) + lane % rows) / kLanes;
      require(owner == warp.place_in_group(), "another warp's rows of tensor memory");
      for (size_t number = 0; number < registers.size(); ++number) {
        const int column = lane / rows * columns_apart + number;
        uint32_t& cell = warp.memories.tensor.at(start, lane % rows, column);
        Bits& value = warp[registers[number]][lane];
        if (is_load) {
          value = cell;
        } else {
          cell = value;
        }
      }
    }
  };
}

// The address of the new columns goes to shared memory.
inline Action decode_allocation(Statement& statement) {
  const Address result = statement.take_address();
  const int columns = statement.take_literal();
  return [=](Warp& warp) {
    warp.require_all_lanes();
    const uint32_t address = warp.memories.tensor.allocate(columns);
    memcpy(warp.memories.shared.at(warp.address(result, 0), sizeof address), &address,
           sizeof address);
  };
}

// It tells an mbarrier when the products that this thread has started are done.
inline Action decode_commit(Statement& statement) {
  statement.expect({"mbarrier::arrive::one"});
  const Address address = statement.take_address();
  return [=](Warp& warp) {
    for (const int lane : warp.active) Mbarrier::at(warp, address, lane).checked().arrive();
  };
}

inline Action decode_tcgen05(Statement& statement) {
  statement.ignore({"cta_group::1", "sync", "aligned", "shared::cta", "shared::cluster"});
  statement.ignore({"b32", "b64"});
  if (statement.take("mma")) return decode_block_product(statement);
  if (statement.take("ld")) return decode_cell_transfer(statement, /*is_load=*/true);
  if (statement.take("st")) return decode_cell_transfer(statement, /*is_load=*/false);
  if (statement.take("alloc")) return decode_allocation(statement);
  if (statement.take("commit")) return decode_commit(statement);
  if (statement.take("dealloc")) {  // The next block begins with an empty memory anyway.
    statement.take_register();
    statement.take_literal();
  }
  statement.ignore({"wait::ld", "wait::st", "relinquish_alloc_permit"});
  return do_nothing;
}
