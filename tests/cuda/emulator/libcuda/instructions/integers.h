// Arithmetic on integers, and logic on bits and predicates.
#pragma once

#include "lanewise.h"

// `mul`, and `mad`, which adds a third operand. They keep a part of the product, or all of it.
inline Action decode_integer_product(Statement& statement, Type type) {
  const int shift = statement.take_one_of<int>({{"lo", 0}, {"wide", 0}, {"hi", type.width}});
  const auto product = [=](Bits left, Bits right) -> Bits {
    using Unsigned = unsigned __int128;  // Two large 64-bit factors would overflow a signed one.
    return Unsigned(type.integer(left)) * Unsigned(type.integer(right)) >> shift;
  };
  if (statement.name() == "mul") return binary(statement, product);
  return ternary(statement, [=](Bits a, Bits b, Bits c) { return product(a, b) + c; });
}

// `div` and `rem`. On a GPU, a division by zero gives an unspecified value and no fault.
inline Action decode_division(Statement& statement, Type type) {
  const bool wants_remainder = statement.name() == "rem";
  return binary(statement, [=](Bits left, Bits right) -> Bits {
    const Integer dividend = type.integer(left);
    const Integer divisor = type.integer(right);
    if (divisor == 0) return ~Bits{0};
    return wants_remainder ? dividend % divisor : dividend / divisor;
  });
}

// `shl` and `shr`. Unlike in C++, a shift may be as long as the type, or longer.
inline Action decode_shift(Statement& statement, Type type) {
  const bool is_left = statement.name() == "shl";
  return binary(statement, [=](Bits value, uint32_t distance) -> Bits {
    const uint32_t limited = std::min<uint32_t>(distance, type.width);
    if (is_left) return limited == 64 ? 0 : value << limited;
    return type.integer(value) >> limited;
  });
}

// `bfe` extracts a field of bits. A signed type extends the field's sign.
inline Action decode_field(Statement& statement, Type type) {
  return ternary(statement, [=](Bits value, uint8_t first, uint8_t count) -> Bits {
    if (count == 0) return 0;
    const Type field = {type.kind, std::min<int>(count, type.width)};
    return field.integer(type.integer(value) >> std::min<int>(first, type.width));
  });
}

// `prmt` picks four of the eight bytes of two operands, by four hexadecimal digits.
inline Bits permuted(uint32_t low, uint32_t high, Bits digits) {
  const Bits bytes = Bits{high} << 32 | low;
  Bits result = 0;
  for (int place = 0; place < 4; ++place) {
    const int source = bit_field(digits, 4 * place, 3);
    const bool wants_only_sign = bit_field(digits, 4 * place + 3, 1);
    const Bits byte = bit_field(bytes, 8 * source, 8);
    const Bits repeated_sign = byte >= 0x80 ? 0xff : 0;
    result |= (wants_only_sign ? repeated_sign : byte) << 8 * place;
  }
  return result;
}

inline Action decode_integer_arithmetic(Statement& statement, Type type) {
  const auto least = [=](Bits a, Bits b) { return type.integer(a) < type.integer(b) ? a : b; };
  const auto most = [=](Bits a, Bits b) { return type.integer(a) > type.integer(b) ? a : b; };
  const auto magnitude = [=](Bits value) { return type.integer(value) < 0 ? -value : value; };

  const std::string& name = statement.name();
  if (name == "add") return binary(statement, std::plus<Bits>());
  if (name == "sub") return binary(statement, std::minus<Bits>());
  if (name == "neg") return unary(statement, std::negate<Bits>());
  if (name == "abs") return unary(statement, magnitude);
  if (name == "min") return binary(statement, least);
  if (name == "max") return binary(statement, most);
  if (name == "mul" || name == "mad") return decode_integer_product(statement, type);
  if (name == "div" || name == "rem") return decode_division(statement, type);
  if (name == "and") return binary(statement, std::bit_and<Bits>());
  if (name == "or") return binary(statement, std::bit_or<Bits>());
  if (name == "xor") return binary(statement, std::bit_xor<Bits>());
  if (name == "not") return unary(statement, std::bit_not<Bits>());
  if (name == "shl" || name == "shr") return decode_shift(statement, type);
  if (name == "bfe") return decode_field(statement, type);
  if (name == "prmt") return ternary(statement, permuted);
  unknown("the instruction " + name);
}
