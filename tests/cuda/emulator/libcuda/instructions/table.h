// Finds the decoder for an instruction that computes. kernel.h has those that steer.
#pragma once

#include "comparisons.h"
#include "conversions.h"
#include "floats.h"
#include "integers.h"
#include "moves.h"
#include "tcgen05.h"
#include "wgmma.h"

using Decoder = Action (*)(Statement&);

inline const std::map<std::string, Decoder> kDecoders = {
    {"mov", decode_move},
    {"shfl", decode_shuffle},
    {"elect", decode_election},
    {"cvt", decode_conversion},
    {"setp", decode_comparison},
    {"selp", decode_selection},
    {"ld", decode_load},
    {"st", decode_store},
    {"atom", decode_atomic},
    {"red", decode_atomic},
    {"fence", decode_fence},
    {"ldmatrix", decode_patch_transfer},
    {"stmatrix", decode_patch_transfer},
    {"mma", decode_mma},
    {"wgmma", decode_wgmma},
    {"tcgen05", decode_tcgen05},
    {"mbarrier", decode_mbarrier},
};

inline Action decode_action(Statement& statement) {
  const auto row = kDecoders.find(statement.name());
  if (row != kDecoders.end()) return row->second(statement);
  const Type type = statement.take_type();
  if (type.is_float()) return decode_float_arithmetic(statement, type);
  return decode_integer_arithmetic(statement, type);
}
