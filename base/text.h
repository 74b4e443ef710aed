#pragma once

#include <string>
#include <string_view>

namespace meshwright {

// Valid UTF-8 that a terminal only shows: control characters and stray bytes are spelled as in \x1b.
std::string printable(std::string_view text);
// The same, but for its line ends.
std::string printable_lines(std::string_view text);

}  // namespace meshwright
