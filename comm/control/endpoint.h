#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace meshwright {

constexpr uint16_t kDefaultPort = 7300;

struct Endpoint {
  std::string host;
  uint16_t port = kDefaultPort;

  // HOST, HOST:PORT or [IPV6]:PORT. Throws on anything else.
  static Endpoint parse(std::string_view text);
  bool operator==(const Endpoint&) const = default;
};

std::ostream& operator<<(std::ostream& out, const Endpoint& endpoint);

}  // namespace meshwright
