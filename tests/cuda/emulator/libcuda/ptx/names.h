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

inline bool is_literal(const std::string& word) { return isdigit(word[0]) || word[0] == '-'; }

class Names {
 public:
  explicit Names(const Listing& listing) {
    for (const char* name : {"%tid.x", "%ctaid.x", "%ctaid.y", "%nctaid.x", "%nctaid.y"}) add(name);
    for (const Parameter& parameter : listing.parameters) add(parameter.name);
    constants_[add("global_smem")] = kSharedStart;
    add("_");  // It takes a result that nobody wants.
    for (const std::string& declared : listing.declared_registers) {
      const bool is_numbered = declared.back() == '>';
      (is_numbered ? declared_stems_ : declared_names_).insert(before_any(declared, "<"));
    }
  }

  RegisterNumber register_of(const std::string& name) {
    if (const auto found = registers_.find(name); found != registers_.end()) return found->second;
    const RegisterNumber number = add(name);
    if (starts_with(name, "0f")) {  // These are the bits of a float32.
      constants_[number] = whole_number(name.substr(2), /*base=*/16);
    } else if (is_literal(name)) {
      constants_[number] =
          whole_number(name.back() == 'U' ? name.substr(0, name.size() - 1) : name);
    } else if (!is_declared(name)) {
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

  // A declaration gives one name, or like "%r<12>" a stem for numbered ones.
  bool is_declared(const std::string& name) const {
    const std::string stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    return declared_names_.count(name) > 0 || declared_stems_.count(stem) > 0;
  }

  std::map<std::string, RegisterNumber> registers_;
  std::map<RegisterNumber, Bits> constants_;
  std::set<std::string> declared_names_;
  std::set<std::string> declared_stems_;
};
