#include "comm/control/endpoint.h"

#include <charconv>
#include <regex>

#include "base/error.h"

namespace meshwright {

Endpoint Endpoint::parse(std::string_view text) {
  static const std::regex form(R"((?:\[([0-9A-Za-z:.%]+)\]|([0-9A-Za-z._-]+))(?::(.*))?)");
  std::cmatch parts;
  require(std::regex_match(text.data(), text.data() + text.size(), parts, form), "'", text,
          "' is not HOST, HOST:PORT or [IPV6]:PORT");
  Endpoint endpoint{parts[1].matched ? parts[1] : parts[2]};
  if (parts[3].matched) {
    const auto [end, error] = std::from_chars(parts[3].first, parts[3].second, endpoint.port);
    require(error == std::errc() && end == parts[3].second, "the port in '", text, "' is not a number up to 65535");
  }
  return endpoint;
}

std::ostream& operator<<(std::ostream& out, const Endpoint& endpoint) {
  const bool ipv6 = endpoint.host.find(':') != std::string::npos;
  return out << (ipv6 ? concat('[', endpoint.host, ']') : endpoint.host) << ':' << endpoint.port;
}

}  // namespace meshwright
