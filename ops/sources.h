#pragma once

#include "ops/definition.h"

// Ops that make elements from nothing, and those that only find out something about another op.
namespace meshwright::ops {

// (number)
struct Full : View {
  static constexpr const char* kName = "meshwright::full";
  const Arg& number() const { return op.args.at(0); }
};

// (key): draws from [0, 1), or from the standard normal. An element depends only on the key and its global index.
struct Draw : View {
  static constexpr const char* kUniform = "meshwright::uniform";
  static constexpr const char* kNormal = "meshwright::normal";
  static bool matches(const Op& op) { return definition_of(op).work == Work::kDraws; }
  bool is_normal() const { return op.name == OpName(kNormal); }
  const Arg& key() const { return op.args.at(0); }
};

// (the arguments of another op, and then its name): runs that op, and gives the types of its results as ops/probe.h
// says.
struct Probe : View {
  static constexpr const char* kName = "meshwright::probe";
  static Op of(Op probed);
  Op probed() const;
};

// As the user knows it. A probe counts as the op that it runs.
OpName reported_name(const Op& op);

}  // namespace meshwright::ops
