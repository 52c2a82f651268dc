// Runs a kernel's blocks one after another, and each block's warps in turns. A GPU promises no
// order for either, so both are shuffled.
#pragma once

#include <numeric>
#include <random>

#include "warp_runner.h"

// What the tests say about the next launch, beyond what a driver hears. library.py has this too.
struct LaunchNotes {
  Tensor* tensors;
  int32_t tensor_count;
  uint32_t seed;  // of the order of blocks and warps
  bool counts_costs;
  SharedCosts shared_costs;
};

struct Grid {
  uint32_t width;
  uint32_t height;
};

class Launch {
 public:
  Launch(const Kernel& kernel, Grid grid, size_t shared_bytes, void** arguments, LaunchNotes& notes)
      : grid_(grid),
        first_registers_(first_registers(kernel, arguments)),
        random_(notes.seed),
        memories_{GlobalMemory(notes.tensors, notes.tensor_count, notes.counts_costs),
                  SharedMemory(shared_bytes, notes.counts_costs ? &notes.shared_costs : nullptr),
                  TensorMemory()} {
    for (int number = 0; number < kernel.listing.threads / kLanes; ++number) {
      runners_.emplace_back(kernel, Warp{number, memories_, {}});
    }
  }

  void run() {
    for (const size_t block : shuffled(size_t{grid_.width} * grid_.height)) {
      begin_block(block % grid_.width, block / grid_.width);
      while (run_to_barrier()) {
        for (WarpRunner& runner : runners_) runner.leave_barrier();
      }
    }
  }

 private:
  std::vector<Register> first_registers(const Kernel& kernel, void** arguments) const {
    Register unwritten;
    unwritten.fill(~Bits{0} >> 1);  // This is NaN in every float type, and no valid address.
    std::vector<Register> registers(kernel.names.count(), unwritten);
    for (const auto& [number, value] : kernel.names.constants()) registers[number].fill(value);
    registers[kGridWidth].fill(grid_.width);
    registers[kGridHeight].fill(grid_.height);
    const std::vector<Parameter>& parameters = kernel.listing.parameters;
    for (size_t number = 0; number < parameters.size(); ++number) {
      Bits value = 0;
      memcpy(&value, arguments[number], parameters[number].bytes);
      registers[kFirstParameter + number].fill(value);
    }
    return registers;
  }

  void begin_block(uint32_t x, uint32_t y) {
    memories_.shared.begin_block();
    memories_.tensor.begin_block();
    for (WarpRunner& runner : runners_) {
      Warp& warp = runner.warp();
      warp.registers = first_registers_;
      std::iota(warp[kThreadNumber].begin(), warp[kThreadNumber].end(), warp.number * kLanes);
      warp[kBlockX].fill(x);
      warp[kBlockY].fill(y);
      runner.begin_block();
    }
  }

  // Gives false once the block has finished.
  bool run_to_barrier() {
    constexpr int kMostRounds = 100000;
    for (int round = 0; has_warp(WarpRunner::kReady); ++round) {
      require(round < kMostRounds, "a warp waits for something that never comes");
      for (const size_t number : shuffled(runners_.size())) runners_[number].take_turn();
    }
    return has_warp(WarpRunner::kAtBarrier);
  }

  bool has_warp(WarpRunner::State state) const {
    const auto is_in_state = [=](const WarpRunner& runner) { return runner.state() == state; };
    return std::any_of(runners_.begin(), runners_.end(), is_in_state);
  }

  std::vector<size_t> shuffled(size_t count) {
    std::vector<size_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_);
    return order;
  }

  Grid grid_;
  std::vector<Register> first_registers_;  // Each warp of each block begins with these.
  std::mt19937 random_;
  Memories memories_;
  std::vector<WarpRunner> runners_;
};
