// Takes a kernel's PTX apart into its header, its statements and its labels. ptxas has accepted the
// text, so nothing here looks for mistakes in it.
#pragma once

#include <set>
#include <sstream>

#include "text.h"
#include "types.h"

struct Parameter {
  std::string name;
  int bytes;
};

// Inline assembly comes between braces, and each copy of it has the same labels. So a label belongs
// to a scope. Scope 0 is the kernel's body.
using Label = std::pair<int, std::string>;

struct Line {
  std::string text;  // of one statement, without its semicolon
  int scope;
};

struct Listing {
  std::string name;
  int architecture = 0;  // such as 90 for sm_90
  int threads = 0;       // in a block
  std::vector<Parameter> parameters;
  std::vector<std::string> declared_registers;  // such as "%r<12>", for %r0 to %r11
  std::vector<Line> lines;
  std::map<Label, int> labels;  // Each gives the number of the line that follows it.
};

inline std::string without_remarks(const std::string& ptx) {
  std::istringstream lines(ptx);
  std::string kept;
  for (std::string line; std::getline(lines, line);) {
    const std::string code = trimmed(line.substr(0, line.find("//")));
    const bool is_place_in_source = before_any(code, kBlanks) == ".loc";
    if (!is_place_in_source) kept += code + "\n";
  }
  return kept;
}

inline int number_after(const std::string& words, const std::string& text) {
  const size_t found = text.find(words);
  if (found == std::string::npos) unknown("a kernel with no `" + words + "`");
  return std::stoi(text.substr(found + words.size()));
}

// The declaration is like ".param .u64 .ptr .global .align 1 name".
inline Parameter read_parameter(const std::string& declaration) {
  const std::vector<std::string> words = split(declaration, ' ');
  const auto type = kTypes.find(words.at(1).substr(1));
  if (type == kTypes.end()) unknown("the parameter `" + declaration + "`");
  return {words.back(), type->second.bytes()};
}

// A pair of braces that is still open.
struct Scope {
  int number;
  std::set<std::string> registers;
};

inline void add_statement(const std::string& text, std::vector<Scope>& scopes, Listing& listing) {
  if (starts_with(text, ".pragma")) return;  // It is only advice to ptxas.
  if (!starts_with(text, ".reg")) return listing.lines.push_back({text, scopes.back().number});
  const std::string declared = text.substr(text.find_last_of(kBlanks) + 1);
  const std::string name = before_any(declared, "<");
  for (const Scope& scope : scopes) {
    if (scope.registers.count(name) > 0)
      unknown("a register that hides another, as " + name + " does");
  }
  scopes.back().registers.insert(name);
  listing.declared_registers.push_back(declared);
}

// `position` is just after the brace that opens the body.
inline void read_body(const std::string& text, size_t position, Listing& listing) {
  std::vector<Scope> open_scopes = {{0, {}}};
  int scopes = 1;
  while (!open_scopes.empty()) {
    position = text.find_first_not_of(kBlanks, position);
    size_t end = position;
    if (text.at(position) == '{') {
      open_scopes.push_back({scopes++, {}});
    } else if (text.at(position) == '}') {
      open_scopes.pop_back();
    } else if (end = text.find_first_of(":;. \t\n", position); text.at(end) == ':') {
      const Label label = {open_scopes.back().number, text.substr(position, end - position)};
      listing.labels[label] = listing.lines.size();
    } else {
      end = text.find(';', position);
      add_statement(trimmed(text.substr(position, end - position)), open_scopes, listing);
    }
    position = end + 1;
  }
}

inline Listing read_listing(const std::string& ptx) {
  const std::string text = without_remarks(ptx);
  const std::string entry = ".entry";
  const size_t name_start = text.find(entry) + entry.size();
  const size_t parameters_start = text.find('(', name_start) + 1;
  const size_t parameters_end = text.find(')', parameters_start);

  Listing listing;
  listing.name = trimmed(before_any(text.substr(name_start), "("));
  listing.architecture = number_after(".target sm_", text);
  listing.threads = number_after(".reqntid", text);
  const std::string parameters = text.substr(parameters_start, parameters_end - parameters_start);
  for (const std::string& declaration : split(parameters, ',')) {
    listing.parameters.push_back(read_parameter(declaration));
  }
  read_body(text, text.find('{', parameters_end) + 1, listing);
  return listing;
}
