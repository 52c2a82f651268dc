// Counts what a request would cost on a GPU, by the rules in NVIDIA's programming guide.
#pragma once

#include <algorithm>
#include <vector>

#include "request.h"

// Global memory moves in aligned sectors, however little of one is wanted.
constexpr int kSectorBytes = 32;

// Shared memory has banks, which take turns word by word. In one pass, each bank gives one word.
constexpr int kBanks = 32;
constexpr int kWordBytes = 4;

// library.py has these two structures too.
struct Traffic {
  uint64_t loaded_sectors = 0;  // A sector counts once for each request that touches it.
  uint64_t stored_sectors = 0;
  uint64_t atomic_sectors = 0;
  uint64_t atomics = 0;  // One thread's addition counts as one, even if it takes a vector.
};

struct SharedCosts {
  uint64_t passes = 0;
  uint64_t bank_conflicts = 0;  // the passes that other addresses would have spared
};

inline void drop_repeats(std::vector<uint64_t>& values) {
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

// No lane's bytes lie in two sectors, since they are aligned.
inline int count_sectors(const Request& request) {
  std::vector<uint64_t> sectors;
  for (const int lane : request.lanes) sectors.push_back(request.addresses[lane] / kSectorBytes);
  drop_repeats(sectors);
  return sectors.size();
}

// Lanes that want the same word share it. Other words of one bank need a pass each.
inline int passes_for(const Request& request, Lanes lanes) {
  std::vector<uint64_t> words;
  for (const int lane : lanes) {
    for (int byte = 0; byte < request.bytes; byte += kWordBytes) {
      words.push_back((request.addresses[lane] + byte) / kWordBytes);
    }
  }
  drop_repeats(words);
  std::array<int, kBanks> words_in_bank = {};
  for (const uint64_t word : words) ++words_in_bank[word % kBanks];
  return *std::max_element(words_in_bank.begin(), words_in_bank.end());
}

// A request of 8 or 16 bytes a lane is served by halves or by quarters of the warp.
inline void count_passes(const Request& request, SharedCosts& costs) {
  const int lanes_at_once = kBanks * kWordBytes / std::max(request.bytes, kWordBytes);
  const uint32_t first_part = Lanes::all().mask >> (kLanes - lanes_at_once);
  for (int first = 0; first < kLanes; first += lanes_at_once) {
    const Lanes lanes = request.lanes.among({first_part << first});
    if (lanes.is_empty()) continue;
    const int passes = passes_for(request, lanes);
    costs.passes += passes;
    costs.bank_conflicts += passes - 1;
  }
}
