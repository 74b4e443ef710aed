#pragma once

#include <charconv>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "ir/layout.h"

// What the text forms of graphs, drafts and plans are made of. Both classes have `flag`, `attribute` and `choice`, so
// one template lists a type's attributes for both directions. An attribute that has its usual value is left out.
namespace meshwright {

class TextWriter {
 public:
  // Words and attributes are set off by spaces.
  void word(std::string_view text) { space(), text_ += text; }
  void raw(std::string_view text) { text_ += text; }
  void space();
  void end_line() { text_ += '\n'; }

  template <std::integral Whole>
  void value(Whole number) {
    text_ += std::to_string(number);
  }
  void value(double number);
  void value(const std::string& text);
  void value(const Sbp& state);
  void value(const Mesh& mesh);
  void value(const TensorType& type);
  template <class T>
  void value(const std::optional<T>& item) {
    value(item.value());
  }
  template <class T>
  void value(const std::vector<T>& items) {
    raw("[");
    for (const T& item : items) raw(&item == items.data() ? "" : ","), value(item);
    raw("]");
  }

  void flag(std::string_view name, bool holds) { holds ? word(name) : void(); }
  template <class T>
  void attribute(std::string_view name, const T& item, const T& usual = {}) {
    if (item != usual) word(name), raw("="), value(item);
  }
  // `names` are in the order of the enumerators.
  template <class Enum>
  void choice(std::string_view name, Enum item, std::span<const char* const> names, Enum usual = {}) {
    if (item != usual) word(name), raw("="), raw(names[static_cast<size_t>(item)]);
  }

  std::string finish() && { return std::move(text_); }

 private:
  std::string text_;
};

// Each call skips spaces first, and throws with the line's number if it does not find what it needs.
class TextReader {
 public:
  explicit TextReader(std::string_view text) : rest_(text) {}

  // Passes over empty lines and comments, which begin with #. False at the end of the text.
  bool next_line();
  void end_line();
  // A word must not go on beyond `text`.
  bool take(std::string_view text);
  void expect(std::string_view text) { take(text) ? void() : refuse(concat('\'', text, '\'')); }
  bool is_next(std::string_view text);
  // Of letters, digits and _:.+-
  std::string_view name();
  [[noreturn]] void refuse(std::string_view wanted) const;

  template <class Number>
  requires std::is_arithmetic_v<Number>
  void value(Number& number) {
    skip_spaces();
    const auto [end, problem] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    if (problem != std::errc()) refuse("a number");
    rest_.remove_prefix(end - rest_.data());
  }
  void value(std::string& text);
  void value(Sbp& state);
  void value(Mesh& mesh);
  void value(TensorType& type);
  template <class T>
  void value(std::optional<T>& item) {
    value(item.emplace());
  }
  template <class T>
  void value(std::vector<T>& items) {
    items.clear();
    list("[", "]", [&] { value(items.emplace_back()); });
  }
  template <class T>
  T read() {
    T item{};
    value(item);
    return item;
  }
  template <class ReadItem>
  void list(std::string_view open, std::string_view close, ReadItem read_item) {
    expect(open);
    if (take(close)) return;
    do read_item();
    while (take(","));
    expect(close);
  }

  void flag(std::string_view name, bool& holds) { holds = take(name); }
  template <class T>
  void attribute(std::string_view name, T& item, const T& usual = {}) {
    item = take(concat(name, '=')) ? read<T>() : usual;
  }
  template <class Enum>
  void choice(std::string_view name, Enum& item, std::span<const char* const> names, Enum usual = {}) {
    item = take(concat(name, '=')) ? static_cast<Enum>(one_of(names)) : usual;
  }
  size_t one_of(std::span<const char* const> names);

 private:
  void skip_spaces();

  std::string_view rest_;
  int line_ = 1;
};

}  // namespace meshwright
