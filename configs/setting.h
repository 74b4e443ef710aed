#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace meshwright {

constexpr int kLargestCount = 1 << 15;

// A setting's text, exactly as typed: YAML's guesses at types play no part.
using Setting = std::variant<std::string, std::vector<std::string>>;

// Reads a setting as one kind of value. Each throws an Error that names the key and says what it takes.
class Reading {
 public:
  Reading(const std::string& key, const Setting& value) : key_(key), value_(value) {}

  bool is_list() const { return value_.index() == 1; }
  const std::string& text() const;
  std::vector<std::string> list() const;
  int64_t integer(int64_t least, int64_t most) const;
  int count() const { return static_cast<int>(integer(1, kLargestCount)); }
  double number(double least, double most) const;
  int64_t bytes() const { return size(""); }
  // A number of seconds, or one with a unit, from ms to h.
  double duration(double least_seconds) const;
  bool flag() const;
  void one_of(const std::vector<std::string>& choices) const;

  std::optional<std::string> text_or_auto() const { return text() == "auto" ? std::nullopt : std::optional(text()); }
  std::optional<int> count_or_auto() const { return text_or_auto() ? std::optional(count()) : std::nullopt; }
  std::optional<int> index_or_auto(int most) const {
    return text_or_auto() ? std::optional(static_cast<int>(integer(0, most))) : std::nullopt;
  }
  std::optional<int64_t> bytes_or_auto() const {
    return text_or_auto() ? std::optional(size("auto or ")) : std::nullopt;
  }
  std::optional<double> duration_or_auto(double least_seconds) const {
    return text_or_auto() ? std::optional(duration(least_seconds)) : std::nullopt;
  }
  // The names are in the order of the kinds, from `first`.
  template <class Kind>
  std::optional<Kind> kind_or_auto(const std::vector<std::string>& names, Kind first = {}) const {
    const std::optional<std::string> name = name_or_auto(names);
    if (!name) return std::nullopt;
    return static_cast<Kind>(static_cast<int>(first) + (std::ranges::find(names, *name) - names.begin()));
  }
  std::optional<std::string> name_or_auto(std::vector<std::string> names) const {
    names.insert(names.begin(), "auto");
    one_of(names);
    return text_or_auto();
  }
  // A size that has a unit, and is not 0.
  std::optional<int64_t> capacity_or_auto() const;

 private:
  int64_t size(const char* alternative) const;

  const std::string& key_;
  const Setting& value_;
};

// Throws, naming the nearest of the `known` keys.
[[noreturn]] void refuse_key(const std::string& key, const std::vector<std::string>& known);

}  // namespace meshwright
