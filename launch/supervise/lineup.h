#pragma once

#include <set>
#include <vector>

namespace meshwright {

// The ids of the nodes that are to have workers, at most `full_size`. Those of `present` keep their places, so that a
// spare takes over the very ranks of a node that is gone or slow. A slow node serves only where no other can.
std::vector<int> choose_lineup(std::vector<int> present, const std::vector<int>& alive, const std::set<int>& slow,
                               size_t full_size);

}  // namespace meshwright
