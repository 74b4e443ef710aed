#pragma once

#include <compare>
#include <cstdint>
#include <vector>

namespace meshwright {

// The segments that a script repeats, and the values that pass between them.
struct StepTrace {
  struct Port {
    int64_t segment = -1;
    int index = 0;
    bool is_output = false;

    auto operator<=>(const Port&) const = default;
  };
  // An input, and the port at which its value was last seen.
  struct Link {
    Port from;
    Port to;

    auto operator<=>(const Link&) const = default;
  };
  struct Entry {
    int64_t segment = 0;
    int64_t runs = 0;
    int plan = 0;  // The one that ran it last.
  };

  std::vector<Entry> segments;  // Each once, in the order of their first runs.
  std::vector<Link> links;
  std::vector<int64_t> held_bytes;  // By rank: what the script holds there throughout, and the step does not use.
};

}  // namespace meshwright
