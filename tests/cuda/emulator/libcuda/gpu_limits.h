// What NVIDIA's GPUs allow a launch, from the table of compute capabilities in their guide.
#pragma once

#include <algorithm>
#include <map>

#include "basics.h"

constexpr uint32_t kMostGridWidth = (1u << 31) - 1;
constexpr uint32_t kMostGridHeight = 65535;
constexpr int kRegistersInBlock = 65536;

inline int most_shared_bytes(int architecture) {
  const std::map<int, int> kibibytes = {{70, 96}, {75, 64},  {80, 163},  {86, 99},
                                        {89, 99}, {90, 227}, {100, 227}, {120, 99}};
  const auto row = kibibytes.find(architecture);
  if (row == kibibytes.end()) unknown("sm_" + std::to_string(architecture));
  return row->second * 1024;
}

// A thread gets its registers in eights, and warps get theirs four at a time.
inline int most_threads(int registers_per_thread) {
  const int granted = (registers_per_thread + 7) / 8 * 8;
  const int warps = kRegistersInBlock / (granted * kLanes) / 4 * 4;
  return std::min(warps * kLanes, 1024);
}
