// Cuts up text.
#pragma once

#include <string>
#include <vector>

#include "../basics.h"

constexpr char kBlanks[] = " \t\n";

inline bool starts_with(const std::string& text, const std::string& start) {
  return text.compare(0, start.size(), start) == 0;
}

inline std::string trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(kBlanks);
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(kBlanks) - first + 1);
}

// What comes before the first of these characters, or else the whole text.
inline std::string before_any(const std::string& text, const char* characters) {
  return text.substr(0, text.find_first_of(characters));
}

// With base 0, the digits may begin with 0x. A negative number gives its two's complement.
inline Bits whole_number(const std::string& digits, int base = 0) {
  char* end = nullptr;
  const Bits value = strtoull(digits.c_str(), &end, base);
  if (digits.empty() || *end != '\0') unknown("the number " + digits);
  return value;
}

// The trimmed parts that are not empty. A separator between braces does not count.
inline std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::string part;
  int open_braces = 0;
  for (const char character : text + separator) {
    if (character == '{') ++open_braces;
    if (character == '}') --open_braces;
    if (character != separator || open_braces > 0) {
      part += character;
      continue;
    }
    if (!trimmed(part).empty()) parts.push_back(trimmed(part));
    part.clear();
  }
  return parts;
}
