// Turns a cubin into instructions that are ready to run. All of them are decoded as it loads, so an
// unknown one is an error even where no thread would reach it.
#pragma once

#include "instructions/table.h"
#include "ptx/cubin.h"

// Where the lanes that run an instruction go next.
enum class Flow {
  kOnward,
  kPoll,  // onward, but only after the other warps have had a turn
  kBranch,
  kBarrier,
  kExit,
};

struct Instruction {
  std::string text;
  std::optional<Guard> guard;
  Flow flow = Flow::kOnward;
  int target = 0;  // of a branch
  Action action = do_nothing;

  [[noreturn]] void blame(const std::exception& error) const {
    constexpr int kMostQuoted = 200;
    fault(error.what() + (" in `" + text.substr(0, kMostQuoted) + "`"));
  }
};

struct Kernel {
  explicit Kernel(const Cubin& cubin)
      : listing(read_listing(cubin.ptx)),
        names(listing),
        registers_per_thread(cubin.registers_per_thread) {
    for (const Line& line : listing.lines) {
      Instruction& instruction = code.emplace_back();
      instruction.text = line.text;
      try {
        decode(line, instruction);
      } catch (const std::exception& error) {
        instruction.blame(error);
      }
    }
  }

  Listing listing;
  Names names;
  std::vector<Instruction> code;
  int registers_per_thread;
  size_t allowed_shared_bytes = 48 * 1024;  // The host must ask for more.

 private:
  void decode(const Line& line, Instruction& instruction) {
    Statement statement(line.text, names);
    instruction.guard = statement.guard();
    const std::string& name = statement.name();
    if (name == "bra") {
      statement.ignore({"uni"});
      instruction.flow = Flow::kBranch;
      const auto label = listing.labels.find({line.scope, statement.take_word()});
      if (label == listing.labels.end()) unknown("a branch out of its braces");
      instruction.target = label->second;
    } else if (name == "ret") {
      instruction.flow = Flow::kExit;
    } else if (name == "bar" && statement.take("warp")) {
      statement.expect({"sync"});
      take_mask_of_all_lanes(statement);
      instruction.action = &Warp::require_all_lanes;  // They run together here in any case.
    } else if (name == "bar" || name == "barrier") {
      statement.expect({"sync"});
      if (statement.take_literal() != 0) unknown("a second barrier");
      instruction.flow = Flow::kBarrier;
    } else {
      if (name == "mbarrier") instruction.flow = Flow::kPoll;
      instruction.action = decode_action(statement);
    }
    statement.require_all_taken();
  }
};
