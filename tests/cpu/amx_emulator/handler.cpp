// The emulator's handler of SIGILL, and the functions that __init__.py calls.
//
// The signal comes from the faulting instruction itself, and never from within the C library.
// So the handler may print, and may allocate its thread's unit.
#include <signal.h>
#include <stdio.h>

#include "conversion.h"
#include "decoding.h"
#include "tile_unit.h"

namespace {

thread_local TileUnit unit;
struct sigaction earlier_handler;
// All threads share these two.
int64_t products;
Fault remembered_fault;

void restore_earlier_handler() { sigaction(SIGILL, &earlier_handler, nullptr); }

Fault convert(const Instruction& instruction, SavedRegisters& registers) {
  const Vector front = registers.vector(instruction.rm);
  const Vector back = registers.vector(instruction.vvvv);
  registers.set_vector(instruction.reg, converted(front, back, instruction.vector_bytes));
  return kNoFault;
}

Fault execute(const Instruction& instruction, SavedRegisters& registers) {
  uint8_t* const memory = reinterpret_cast<uint8_t*>(instruction.memory.start);
  const int64_t scaled_index = instruction.memory.scaled_index;
  switch (instruction.operation) {
    case Operation::kConfigure:
      return unit.configure(memory + scaled_index);
    case Operation::kRelease:
      return unit.release();
    case Operation::kZero:
      return unit.zero(instruction.reg);
    case Operation::kLoad:
      return unit.load(instruction.reg, memory, /*step=*/scaled_index);
    case Operation::kStore:
      return unit.store(instruction.reg, memory, /*step=*/scaled_index);
    case Operation::kMultiply:
      __atomic_fetch_add(&products, 1, __ATOMIC_RELAXED);
      return unit.multiply(instruction.reg, /*left=*/instruction.rm, /*right=*/instruction.vvvv);
    case Operation::kConvert:
      return convert(instruction, registers);
    default:
      return "an instruction is decoded but not emulated";
  }
}

// Later faults mostly follow from the first.
void remember_if_first(Fault fault) {
  __sync_bool_compare_and_swap(&remembered_fault, kNoFault, fault);
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  SavedRegisters registers(*static_cast<ucontext_t*>(context));
  const Instruction instruction = Decoder(registers).decode();
  if (instruction.operation == Operation::kUnknown) {
    fprintf(stderr, "The AMX emulator does not know the instruction at %p.\n",
            registers.instruction());
    remember_if_first("an instruction is unknown");
    // The thread then tries the instruction again, and ends as it would without the emulator.
    restore_earlier_handler();
    return;
  }
  if (Fault fault = execute(instruction, registers)) remember_if_first(fault);
  registers.go_on_at(instruction.end);
}

}  // namespace

extern "C" {

void install() {
  products = 0;
  remembered_fault = kNoFault;
  unit.release();
  struct sigaction handler = {};
  handler.sa_sigaction = on_illegal_instruction;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &handler, &earlier_handler);
}

void uninstall() { restore_earlier_handler(); }
int64_t count_products() { return products; }
Fault first_fault() { return remembered_fault; }
}
