// Takes one warp through a kernel.
#pragma once

#include "kernel.h"

class WarpRunner {
 public:
  enum State { kReady, kAtBarrier, kFinished };

  WarpRunner(const Kernel& kernel, Warp warp) : code_(kernel.code), warp_(std::move(warp)) {}

  Warp& warp() { return warp_; }
  State state() const { return state_; }

  void begin_block() {
    paths_ = {{0, Lanes::all()}};
    state_ = kReady;
  }

  void leave_barrier() {
    if (state_ == kAtBarrier) state_ = kReady;
  }

  // The warp runs as far ahead of the others as it may, so that a missing barrier shows.
  void take_turn() {
    while (state_ == kReady) {
      // The lanes that are furthest behind go first, so those that a branch has parted meet again.
      int position = paths_.begin()->first;
      const Lanes lanes = paths_.begin()->second;
      paths_.erase(paths_.begin());
      const int meeting = paths_.empty() ? code_.size() : paths_.begin()->first;
      while (position < meeting && code_[position].flow == Flow::kOnward) {
        execute(code_[position++], lanes);
      }
      if (position == meeting) {
        send(lanes, position);
        continue;
      }
      steer(position, lanes);
      if (code_[position].flow == Flow::kPoll) return;
    }
  }

 private:
  void execute(const Instruction& instruction, Lanes lanes) {
    warp_.active = instruction.guard ? lanes.among(passing(*instruction.guard)) : lanes;
    if (warp_.active.is_empty()) return;
    try {
      instruction.action(warp_);
    } catch (const std::exception& error) {
      instruction.blame(error);
    }
  }

  Lanes passing(Guard guard) {
    const Register& predicate = warp_[guard.predicate];
    Lanes holds;
    for (int lane = 0; lane < kLanes; ++lane) holds.mask |= (predicate[lane] & 1) << lane;
    return guard.wanted ? holds : Lanes::all().without(holds);
  }

  // Runs an instruction after which the lanes may not simply go on.
  void steer(int position, Lanes lanes) {
    const Instruction& instruction = code_[position];
    execute(instruction, lanes);
    const Lanes affected = warp_.active;
    send(lanes.without(affected), position + 1);
    if (instruction.flow == Flow::kBarrier && !affected.is_empty()) {
      require(paths_.empty(), "a barrier that only a part of a warp reaches");
      state_ = kAtBarrier;
    }
    if (instruction.flow == Flow::kBranch) {
      send(affected, instruction.target);
    } else if (instruction.flow != Flow::kExit) {
      send(affected, position + 1);
    }
    if (paths_.empty()) state_ = kFinished;
  }

  void send(Lanes lanes, int position) {
    if (lanes.is_empty()) return;
    require(position < static_cast<int>(code_.size()), "a thread ran past the end of the kernel");
    paths_[position].add(lanes);
  }

  const std::vector<Instruction>& code_;
  Warp warp_;
  std::map<int, Lanes> paths_;  // the lanes that have not finished, by their next instruction
  State state_ = kReady;
};
