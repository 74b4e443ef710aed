#pragma once

#include <vector>

#include "autoparallel/refine.h"
#include "autoparallel/rule.h"

namespace meshwright {

// One way to run an op on a mesh axis: the state that it needs of each input, and leaves each output in.
struct Signature {
  std::vector<Sbp> inputs;
  std::vector<Sbp> outputs;
  int factor = -1;     // The rule's factor that is split, if any.
  int64_t extent = 1;  // Of the part of that factor that is dealt out.

  bool splits() const { return factor >= 0; }
  // The part of `amount`, which must scale with the split factor, that falls to one rank.
  int64_t share(int64_t amount, int ranks, int rank) const;
};

// A graph with everything that follows from its rules.
struct Analysis {
  std::vector<std::optional<Rule>> rules;          // By op.
  std::vector<std::vector<Signature>> signatures;  // By op. The first is all broadcast.
  std::vector<std::vector<Sbp>> splits;            // By value: those that refinement found.
};

Analysis analyse(const Graph& graph, int ranks);

// `op` with the size arguments that fit the piece on `rank`.
Op localise(Op op, const Rule& rule, const Signature& signature, int ranks, int rank);

}  // namespace meshwright
