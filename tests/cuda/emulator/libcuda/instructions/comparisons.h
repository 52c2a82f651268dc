// `setp` compares two values, and `selp` chooses between two by the predicate that it made.
#pragma once

#include "lanewise.h"

// Two numbers stand in just one of these relations. A comparison is a set of them.
enum Relation { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

inline const std::map<std::string, int> kComparisons = {
    {"eq", kEqual},
    {"ne", kLess | kGreater},
    {"lt", kLess},
    {"le", kLess | kEqual},
    {"gt", kGreater},
    {"ge", kGreater | kEqual},
    {"equ", kUnordered | kEqual},
    {"neu", kUnordered | kLess | kGreater},
    {"ltu", kUnordered | kLess},
    {"leu", kUnordered | kLess | kEqual},
    {"gtu", kUnordered | kGreater},
    {"geu", kUnordered | kGreater | kEqual},
    {"num", kLess | kEqual | kGreater},
    {"nan", kUnordered},
};

template <class Number>
Relation relation_of(Number left, Number right) {
  if (left < right) return kLess;
  if (left > right) return kGreater;
  return left == right ? kEqual : kUnordered;
}

// A type like `f16x2` gives a predicate for each of its elements.
inline Action decode_comparison(Statement& statement) {
  const int accepted = statement.take_one_of(kComparisons);
  const Type type = statement.take_type();
  const RegisterList results = statement.take_registers();
  const RegisterNumber left = statement.take_register();
  const RegisterNumber right = statement.take_register();
  if (static_cast<int>(results.size()) != type.elements) unknown("a negated second result");

  const auto comparison_of = [=](int element) {
    const auto holds = [=](Bits left_bits, Bits right_bits) -> Bits {
      const Bits a = type.element(left_bits, element);
      const Bits b = type.element(right_bits, element);
      const Relation relation = type.is_float() ? relation_of(type.real(a), type.real(b))
                                                : relation_of(type.integer(a), type.integer(b));
      return (relation & accepted) != 0;
    };
    return lanewise(holds, results[element], left, right);
  };
  if (type.elements == 1) return comparison_of(0);
  return [low = comparison_of(0), high = comparison_of(1)](Warp& warp) {
    low(warp);
    high(warp);
  };
}

inline Action decode_selection(Statement& statement) {
  statement.take_type();
  return ternary(statement, [](Bits if_true, Bits if_false, Bits predicate) {
    return predicate & 1 ? if_true : if_false;
  });
}
