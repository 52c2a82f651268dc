// Gives each name in a kernel a register. Literals, parameters and special names like %tid.x get
// registers too, which are filled before the kernel starts. So every operand is read in one way.
#pragma once

#include <set>

#include "listing.h"

using RegisterNumber = int;

enum : RegisterNumber {
  kThreadNumber,
  kBlockX,
  kBlockY,
  kGridWidth,
  kGridHeight,
  kFirstParameter,
};

// Shared memory does not begin at zero, so that an address that was never set is noticed.
constexpr uint32_t kSharedStart = 1024;

class Names {
 public:
  explicit Names(const Listing& listing) {
    for (const char* name : {"%tid.x", "%ctaid.x", "%ctaid.y", "%nctaid.x", "%nctaid.y"}) add(name);
    for (const Parameter& parameter : listing.parameters) add(parameter.name);
    constants_[add("global_smem")] = kSharedStart;
    add("_");  // It takes a result that nobody wants.
    for (const std::string& declared : listing.declared_registers) {
      declared_stems_.insert(stem_of(before_any(declared, "<")));
    }
  }

  RegisterNumber register_of(const std::string& name) {
    if (const auto found = registers_.find(name); found != registers_.end()) return found->second;
    const RegisterNumber number = add(name);
    if (starts_with(name, "0f")) {  // These are the bits of a float32.
      constants_[number] = whole_number(name.substr(2), /*base=*/16);
    } else if (isdigit(name[0]) || name[0] == '-') {
      constants_[number] = whole_number(before_any(name, "U"), /*base=*/0);
    } else if (declared_stems_.count(stem_of(name)) == 0) {
      unknown("the name " + name);
    }
    return number;
  }

  int count() const { return registers_.size(); }
  const std::map<RegisterNumber, Bits>& constants() const { return constants_; }

 private:
  RegisterNumber add(const std::string& name) {
    const RegisterNumber number = count();
    registers_[name] = number;
    return number;
  }

  static std::string stem_of(const std::string& name) { return before_any(name, "0123456789"); }

  static Bits whole_number(const std::string& digits, int base) {
    size_t used = 0;
    const Bits value = std::stoull(digits, &used, base);
    if (used < digits.size()) unknown("the literal " + digits);
    return value;
  }

  std::map<std::string, RegisterNumber> registers_;
  std::map<RegisterNumber, Bits> constants_;
  std::set<std::string> declared_stems_;
};
