#pragma once

#include <optional>
#include <string>
#include <vector>

#include "autoparallel/signature.h"
#include "ir/pins.h"

namespace meshwright {

// Where each of a graph's inputs lies now. An upload has no entry yet.
using Placements = std::vector<std::optional<Sbp>>;

// What a strategy may choose from.
struct Options {
  std::vector<std::vector<Signature>> signatures;  // By op.
  std::vector<std::vector<Sbp>> inputs;            // By graph input.
  std::vector<std::string> notices;                // The pins that this graph cannot honour.
};

// Every legal choice that `pins` allow.
Options list_options(const Graph& graph, const Analysis& analysis, const Placements& placements, const Pins& pins,
                     int ranks);

}  // namespace meshwright
