// `cvt` converts a value from one type to another.
#pragma once

#include "lanewise.h"

using WholeRounding = float (*)(float);

inline const std::map<std::string, WholeRounding> kWholeRoundings = {
    {"rmi", floorf},
    {"rpi", ceilf},
    {"rzi", truncf},
    {"rni", nearbyintf},
};

// A value beyond the type's range gives the nearest end of the range.
inline Bits saturated(float whole, Type to) {
  if (std::isnan(whole)) return to.width == 64 ? Bits{1} << 63 : 0;
  const bool is_signed = to.kind == Type::kSigned;
  const Integer beyond = Integer{1} << (to.width - is_signed);
  const Integer lowest = is_signed ? -beyond : 0;
  if (whole >= beyond) return beyond - 1;
  if (whole <= lowest) return lowest;
  return static_cast<Integer>(whole);
}

// The result is an integer, or a float that holds a whole number.
inline Action decode_to_whole(Statement& statement, Type to, Type from, WholeRounding round) {
  const bool flushes = statement.take("ftz");
  return unary(statement, [=](Bits bits) {
    const float value = from.real(bits);
    const float whole = round(flushes ? without_subnormals(value) : value);
    return to.is_float() ? to.rounded(whole) : saturated(whole, to);
  });
}

inline Action decode_conversion(Statement& statement) {
  const Type to = statement.take_type();
  const Type from = statement.take_type();
  if (to.kind == Type::kTf32) unknown("a conversion to TF32");
  if (from.elements > 1) unknown("a conversion from a pair");
  if (const auto round = statement.take_if_any(kWholeRoundings)) {
    return decode_to_whole(statement, to, from, *round);
  }
  if (!to.is_float()) {
    return unary(statement, [=](Bits bits) -> Bits { return to.integer(from.integer(bits)); });
  }
  statement.ignore({"rn"});
  if (!from.is_float()) {
    // By way of float32, a large integer would be rounded twice. For float16 it is infinite anyway.
    if (to.kind == Type::kBfloat16) unknown("a conversion from an integer to bfloat16");
    return unary(statement, [=](Bits bits) { return to.rounded(from.integer(bits)); });
  }
  const auto converted = [=](Bits bits) { return to.rounded(from.real(bits)); };
  if (to.elements == 1) return unary(statement, converted);
  return binary(statement,
                [=](Bits high, Bits low) { return converted(high) << to.width | converted(low); });
}
