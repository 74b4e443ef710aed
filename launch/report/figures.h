#pragma once

#include <iomanip>

#include "base/error.h"

// Figures as a person reads them.
namespace meshwright {

inline std::string three_digits(double number) {
  return concat(std::fixed, std::setprecision(number >= 99.95 ? 0 : (number >= 9.995 ? 1 : 2)), number);
}

inline std::string seconds_text(double seconds) {
  return seconds < 1 ? three_digits(seconds * 1e3) + " ms" : three_digits(seconds) + " s";
}

inline std::string bytes_text(double bytes) {
  for (const char* unit : {" KiB", " MiB"}) {
    if ((bytes /= 1024) < 1000) return three_digits(bytes) + unit;
  }
  return three_digits(bytes / 1024) + " GiB";
}

}  // namespace meshwright
