#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace meshwright {

// A failure whose message is fit to show to the user as it is.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class Items>
std::string join(const Items& items, const char* separator = ", ") {
  std::ostringstream text;
  const char* pending = "";
  for (const auto& item : items) {
    text << pending << item;
    pending = separator;
  }
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(parts...);
}

}  // namespace meshwright
