#pragma once

#include "shim/recorder/tape/value.h"

namespace meshwright {

// A stretch of the tape, as plain numbers. Two with equal structure have the same graph, and share their plans.
struct Segment {
  // Names the `output`-th result of a step, or with step = kInput one of the inputs.
  struct Ref {
    static constexpr int kInput = -1;
    static constexpr int kNothing = -2;
    int step = kNothing;
    int output = 0;

    auto operator<=>(const Ref&) const = default;
  };
  struct Input {
    GeometryPtr geometry;
    GraphInput::Source source = GraphInput::Source::kUpload;
    bool weight = false;
    bool kept = false;
    int successor = -1;

    auto operator<=>(const Input&) const = default;
  };
  struct Output {
    Ref ref;
    bool weight = false;

    auto operator<=>(const Output&) const = default;
  };

  std::vector<CallPtr> steps;
  std::vector<Scope> scopes;  // By step.
  std::vector<Ref> operands;  // Of all steps, one after another.
  std::vector<Input> inputs;
  std::vector<Output> outputs;

  auto operator<=>(const Segment&) const = default;
};

// Spells out views and writes through them. An op's origin is the position of its step.
Graph build_graph(const Segment& segment, SliceLog* log = nullptr);

}  // namespace meshwright
