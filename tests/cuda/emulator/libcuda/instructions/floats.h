// Arithmetic on floats. Each instruction rounds once, to the nearest. ptxas may go on to fuse a
// `mul` with an `add`, which the emulator never does.
#pragma once

#include "lanewise.h"

// `abs` and `neg` change only the sign bits, so they serve every float type.
inline Action decode_sign_change(Statement& statement, Type type) {
  Bits signs = 0;
  for (int element = 1; element <= type.elements; ++element) {
    signs |= Bits{1} << (element * type.width - 1);
  }
  if (statement.name() == "neg") return unary(statement, [=](Bits bits) { return bits ^ signs; });
  return unary(statement, [=](Bits bits) { return bits & ~signs; });
}

// Makes a function of floats into one of registers that hold one float32 each, or two.
template <class Function>
auto on_float32(Function function, bool is_pair) {
  return [=](auto... operands) {
    const Bits low = bits_of(function(float_of(operands)...));
    if (!is_pair) return low;
    return low | bits_of(function(float_of(operands >> 32)...)) << 32;
  };
}

// sm_100 adds a half type to a float32 in one instruction, such as `add.f32.bf16`.
inline Action decode_mixed_sum(Statement& statement, Type half) {
  if (statement.name() != "add") unknown("mixed types in " + statement.name());
  return binary(statement, [=](Bits a, Bits b) { return bits_of(half.real(a) + float_of(b)); });
}

inline Action decode_float_arithmetic(Statement& statement, Type type) {
  const std::string& name = statement.name();
  if (name == "abs" || name == "neg") return decode_sign_change(statement, type);
  if (type.kind != Type::kFloat32) unknown(name + " in a half type");
  statement.ignore({"rn"});
  if (const auto half = statement.take_if_any(kTypes)) return decode_mixed_sum(statement, *half);

  const bool is_pair = type.elements == 2;
  const auto fused = [](float a, float b, float c) { return std::fma(a, b, c); };
  if (name == "add") return binary(statement, on_float32(std::plus<float>(), is_pair));
  if (name == "sub") return binary(statement, on_float32(std::minus<float>(), is_pair));
  if (name == "mul") return binary(statement, on_float32(std::multiplies<float>(), is_pair));
  if (name == "fma") return ternary(statement, on_float32(fused, is_pair));
  unknown("the instruction " + name);
}
