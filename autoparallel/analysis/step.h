#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"
#include "ir/layout.h"
#include "ir/step_trace.h"

namespace meshwright {

// Segments that are planned together, as one graph. Each segment's inputs and outputs have become port ops, in their
// order, and the ports through which one value passes share a slot, which has one placement.
struct Step {
  struct Part {
    int64_t runs = 1;
    std::vector<GraphInput> inputs;
    std::vector<GraphOutput> outputs;
  };
  struct Slot {
    int first_port = -1;
    bool weight = false;
    bool upload = false;
    bool read = false;
    bool written = false;
    bool stays = false;     // It outlives the step, so that placing it is paid once.
    bool gradient = false;  // The step only writes it, in its backward pass.
    bool born = false;  // The step makes it, and later ones will find it there from their start: a weight or a state.
    Placement now;      // If the step finds it on the workers.
    bool keeps_stage = false;
    bool fixed = false;  // It also keeps its layout.
  };
  struct Place {
    int part = 0;
    int slot = -1;  // For a port.
    bool is_input = false;
    std::optional<Sbp> micro_batch;  // If it runs in every micro-batch: how the micro-batches divide its factors.
  };

  Graph graph;
  std::vector<Part> parts;
  std::vector<Slot> slots;
  std::vector<Place> places;                      // By op.
  std::vector<std::optional<Sbp>> micro_batches;  // By value, as in Buffer.
};

struct StepSegment {
  const Graph* graph = nullptr;
  int64_t runs = 1;
  std::vector<Placement> placements;  // Of its inputs.
};

// `links` number the segments by their position in `segments`.
Step join_segments(const std::vector<StepSegment>& segments, const std::vector<StepTrace::Link>& links = {});

}  // namespace meshwright
