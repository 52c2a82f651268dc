// One statement, such as `@!%p1 ld.global.v2.b32 {%r1, %r2}, [%rd3 + 8]`. That one has a guard, the
// name `ld`, three modifiers and two operands.
//
// A decoder takes the modifiers and operands that it understands. If any is left, the instruction
// is unknown. So a rounding mode or a saturation cannot be overlooked.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>

#include "names.h"

using RegisterList = std::vector<RegisterNumber>;

// With it, an instruction runs only in the lanes where the predicate has the wanted value.
struct Guard {
  RegisterNumber predicate;
  bool wanted;
};

struct Address {
  RegisterNumber base;
  int64_t offset;
};

class Statement {
 public:
  Statement(std::string text, Names& names) : names_(names) {
    if (text[0] == '@') {
      const std::string word = cut_first_word(text);
      const bool is_negated = word[1] == '!';
      guard_ = Guard{names.register_of(word.substr(is_negated ? 2 : 1)), !is_negated};
    }
    modifiers_ = split(cut_first_word(text), '.');
    name_ = modifiers_.front();
    modifiers_.erase(modifiers_.begin());
    for (const std::string& operand : split(text, ',')) operands_.push_back(operand);
  }

  const std::string& name() const { return name_; }
  std::optional<Guard> guard() const { return guard_; }

  void require_all_taken() const {
    if (!modifiers_.empty()) unknown("the modifier ." + modifiers_.front());
    if (!operands_.empty()) unknown("the operand " + operands_.front());
  }

  // Modifiers

  bool take(const std::string& modifier) {
    const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
    if (found == modifiers_.end()) return false;
    modifiers_.erase(found);
    return true;
  }

  // These change nothing in an emulator that runs one instruction at a time.
  void ignore(std::initializer_list<const char*> modifiers) {
    for (const char* modifier : modifiers) take(modifier);
  }

  void expect(std::initializer_list<std::string> modifiers) {
    for (const std::string& modifier : modifiers) {
      if (!take(modifier)) unknown("this instruction without ." + modifier);
    }
  }

  // The meaning of the first modifier that is in the table, if there is one.
  template <class Meaning>
  std::optional<Meaning> take_if_any(const std::map<std::string, Meaning>& table) {
    for (const std::string& modifier : modifiers_) {
      if (const auto row = table.find(modifier); row != table.end()) {
        take(row->first);
        return row->second;
      }
    }
    return std::nullopt;
  }

  template <class Meaning>
  Meaning take_one_of(const std::map<std::string, Meaning>& table) {
    const std::optional<Meaning> meaning = take_if_any(table);
    if (!meaning) unknown("this form of " + name_);
    return *meaning;
  }

  Type take_type() { return take_one_of(kTypes); }

  // Operands, from left to right

  bool has_operand() const { return !operands_.empty(); }
  bool is_at_list() const { return has_operand() && operands_.front()[0] == '{'; }
  bool is_at_address() const { return has_operand() && operands_.front()[0] == '['; }
  bool is_at_literal() const { return has_operand() && is_literal(operands_.front()); }

  std::string take_word() {
    if (!has_operand()) unknown("this instruction with so few operands");
    const std::string word = operands_.front();
    operands_.pop_front();
    return word;
  }

  int take_literal() { return whole_number(take_word()); }
  RegisterNumber take_register() { return names_.register_of(take_word()); }

  // It takes `{a, b}`, `a|b` or a single register.
  RegisterList take_registers() {
    const bool is_list = is_at_list();
    const std::string word = take_word();
    RegisterList registers;
    for (const std::string& name : is_list ? split(inside(word), ',') : split(word, '|')) {
      registers.push_back(names_.register_of(name));
    }
    return registers;
  }

  // It takes `[base]` or `[base + offset]`.
  Address take_address() {
    const std::vector<std::string> terms = split(inside(take_word()), '+');
    int64_t offset = 0;
    for (size_t term = 1; term < terms.size(); ++term) offset += whole_number(terms[term]);
    return {names_.register_of(terms.at(0)), offset};
  }

 private:
  static std::string cut_first_word(std::string& text) {
    const std::string word = before_any(text, " \t\n{[");
    text = trimmed(text.substr(word.size()));
    return word;
  }

  static std::string inside(const std::string& bracketed) {
    return bracketed.substr(1, bracketed.size() - 2);
  }

  Names& names_;
  std::optional<Guard> guard_;
  std::string name_;
  std::vector<std::string> modifiers_;
  std::deque<std::string> operands_;
};
