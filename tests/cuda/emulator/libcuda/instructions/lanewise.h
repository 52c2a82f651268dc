// Makes the action of an instruction in which each lane computes a result from its own operands.
#pragma once

#include "../machine/warp.h"

template <class Function, class... Sources>
Action lanewise(Function function, RegisterNumber result, Sources... sources) {
  return [=](Warp& warp) {
    Register results;
    // It is quicker to compute for idle lanes too, since the compiler then uses vectors.
    for (int lane = 0; lane < kLanes; ++lane) results[lane] = function(warp[sources][lane]...);
    if (warp.active.is_all()) {
      warp[result] = results;
    } else {
      for (const int lane : warp.active) warp[result][lane] = results[lane];
    }
  };
}

// These three take the statement's operands: the result, and then one, two or three sources.

template <class Function>
Action unary(Statement& statement, Function function) {
  const RegisterNumber result = statement.take_register();
  const RegisterNumber source = statement.take_register();
  return lanewise(function, result, source);
}

template <class Function>
Action binary(Statement& statement, Function function) {
  const RegisterNumber result = statement.take_register();
  const RegisterNumber left = statement.take_register();
  const RegisterNumber right = statement.take_register();
  return lanewise(function, result, left, right);
}

template <class Function>
Action ternary(Statement& statement, Function function) {
  const RegisterNumber result = statement.take_register();
  const RegisterNumber first = statement.take_register();
  const RegisterNumber second = statement.take_register();
  const RegisterNumber third = statement.take_register();
  return lanewise(function, result, first, second, third);
}

inline void do_nothing(Warp&) {}
