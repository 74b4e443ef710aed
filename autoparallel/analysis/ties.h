#pragma once

#include <vector>

#include "autoparallel/analysis/factor_classes.h"
#include "autoparallel/analysis/tables.h"

namespace meshwright {

// A step as the search sees it. Ops that must or may as well choose alike are one node: the ports of a slot, and in a
// large graph the matching ops of repeated layers. The search then takes the same time for any number of layers.
struct Ties {
  struct Node {
    int op = 0;       // The first of them.
    double runs = 0;  // Of them all, in one step, not counting micro-batches.
    int members = 0;  // Ops, or slots.
  };
  struct End {
    int node = 0;
    int operand = 0;

    auto operator<=>(const End&) const = default;
  };
  // The values that pass between the same nodes.
  struct Flow {
    ValueId value = 0;  // The first of them.
    End source;
    std::vector<End> uses;
    double runs = 0;
    int saved = 0;          // How many of them own memory that the forward pass leaves to the backward pass.
    bool gradient = false;  // They leave the backward pass.
  };

  std::vector<int> node_of;  // By op.
  std::vector<Node> nodes;
  std::vector<Flow> flows;
};

Ties find_ties(const Step& step, const RefinedRules& refined, const std::vector<Provenance>& provenance,
               const FactorClasses& classes, const Tables& tables, bool repeated_layers);

// By op: its own module, or for an optimizer's op or a port the module of the values around it. -1 if there is none.
std::vector<int> owning_modules(const Step& step, const std::vector<Provenance>& provenance);

}  // namespace meshwright
