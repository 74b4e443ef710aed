#include "base/text.h"

#include <boost/locale/utf.hpp>

namespace meshwright {
namespace {

std::string spell_controls(std::string_view text, bool keeps_lines) {
  namespace utf = boost::locale::utf;
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string shown;
  for (const auto* at = text.begin(); at != text.end();) {
    const auto* end = at;
    const utf::code_point letter = utf::utf_traits<char>::decode(end, text.end());
    const bool is_control = (letter < 0x20 && !(keeps_lines && letter == '\n')) || (letter >= 0x7f && letter < 0xa0);
    if (is_control || letter == utf::illegal || letter == utf::incomplete) {
      const auto byte = static_cast<unsigned char>(*at++);
      shown += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    } else {
      shown.append(at, end);
      at = end;
    }
  }
  return shown;
}

}  // namespace

std::string printable(std::string_view text) { return spell_controls(text, false); }
std::string printable_lines(std::string_view text) { return spell_controls(text, true); }

}  // namespace meshwright
