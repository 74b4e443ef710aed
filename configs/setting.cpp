#include "configs/setting.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <numeric>
#include <regex>
#include <utility>

#include "base/error.h"

namespace meshwright {
namespace {

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

std::string_view last_part(std::string_view key) { return key.substr(key.rfind('.') + 1); }

template <class Number>
std::optional<Number> parse(const std::string& text) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && *end == '\0' ? std::optional(number) : std::nullopt;
}

}  // namespace

const std::string& Reading::text() const {
  require(!is_list(), key_, " takes one value, not a list");
  return std::get<std::string>(value_);
}

std::vector<std::string> Reading::list() const {
  require(is_list(), key_, " takes a list, such as [--epochs, 3]");
  return std::get<1>(value_);
}

int64_t Reading::integer(int64_t least, int64_t most) const {
  const std::optional<int64_t> whole = parse<int64_t>(text());
  require(whole >= least && whole <= most, key_, " is '", text(), "', but must be a whole number from ", least, " to ",
          most);
  return *whole;
}

double Reading::number(double least, double most) const {
  const std::optional<double> real = parse<double>(text());
  require(real >= least && real <= most, key_, " is '", text(), "', but must be a number from ", least, " to ", most);
  return *real;
}

void Reading::one_of(const std::vector<std::string>& choices) const {
  require(std::ranges::count(choices, text()) > 0, key_, " is '", text(), "', but must be ", join(choices, " or "));
}

double Reading::duration(double least_seconds) const {
  constexpr double kMostSeconds = 7 * 24 * 3600;
  static const std::map<std::string, double> units = {{"", 1},   {"ms", 1e-3}, {"s", 1},
                                                      {"m", 60}, {"min", 60},  {"h", 3600}};
  const size_t end = std::min(text().find_first_not_of("0123456789."), text().size());
  const std::optional<double> count = parse<double>(text().substr(0, end));
  const auto unit = units.find(text().substr(std::min(text().find_first_not_of(' ', end), text().size())));
  require(count && unit != units.end(), key_, " is '", text(), "', but must be a duration like 500ms, 15s, 2min or 1h");
  const double seconds = *count * unit->second;
  require(seconds >= least_seconds && seconds <= kMostSeconds, key_, " is '", text(), "', but must be from ",
          least_seconds, "s to a week");
  return seconds;
}

bool Reading::flag() const {
  static const std::regex yes("true|yes|on", std::regex::icase);
  static const std::regex no("false|no|off", std::regex::icase);
  if (std::regex_match(text(), yes)) return true;
  require(std::regex_match(text(), no), key_, " is '", text(), "', but must be true or false");
  return false;
}

int64_t Reading::size(const char* alternative) const {
  static const std::regex form(R"((\d{1,15}(?:\.\d+)?)\s*(?:([KMGT])(i?))?B?)", std::regex::icase);
  std::smatch parts;
  // The matcher recurses for each letter.
  require(text().size() < 100 && std::regex_match(text(), parts, form), key_, " is '", text(), "', but must be ",
          alternative, "a size like 512MiB");
  double bytes = std::stod(parts[1]);
  const size_t power =
      parts[2].matched ? std::string_view("KMGT").find(static_cast<char>(std::toupper(*parts[2].first))) + 1 : 0;
  for (size_t step = 0; step < power; ++step) bytes *= parts[3].length() > 0 ? 1024 : 1000;
  return static_cast<int64_t>(std::min(bytes, 1e18));
}

std::optional<int64_t> Reading::capacity_or_auto() const {
  const std::optional<int64_t> bytes = bytes_or_auto();
  require(bytes != 0, key_, " is '", text(), "', but must be more than 0, or auto");
  require(!bytes || std::isalpha(text().back()) != 0, key_, " is '", text(), "', which has no unit. Write a size like ",
          text(), "MiB or ", text(), "GB.");
  return bytes;
}

// A key may be misspelt, or spelt right in the wrong section.
void refuse_key(const std::string& key, const std::vector<std::string>& known) {
  const std::string nearest = std::ranges::min(known, {}, [&](const std::string& other) {
    return std::min(edit_distance(key, other), 1 + 2 * edit_distance(last_part(key), last_part(other)));
  });
  fail("unknown key '", key, "'. The nearest valid key is '", nearest, "'.");
}

}  // namespace meshwright
