#pragma once

#include "client/dispatch/stored.h"
#include "comm/control/message.h"
#include "ir/math_mode.h"
#include "ir/sizing.h"

namespace meshwright {

// A segment as the planner gets it, and what the client must know of its ends.
struct Program {
  struct Port {
    TensorType type;
    bool weight = false;
    bool kept = false;  // For an input.
  };

  int64_t segment = -1;  // None for one that only moves values.
  Blob graph;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  // For a family of segments: of the graph, and of the ports' shapes. Those are written for any one member.
  Sizing sizing;
  Sizing port_sizing;

  // It writes weights.
  bool ends_step() const;
};

// One run, in terms that hold on any nodes.
struct Order {
  int64_t run = 0;
  std::shared_ptr<const Program> program;
  std::vector<Handle> inputs;
  std::map<size_t, Upload> uploads;  // By input.
  std::vector<Handle> outputs;
  std::vector<Scalar> scalars;
  MathMode math;
  Ints sizes;  // If the program is a family's.
};

struct KnownPlan {
  int id = 0;
  bool has_work = false;  // Matmuls or their like.
  std::vector<Placement> inputs;
  std::vector<Placement> outputs;
  std::vector<int64_t> spare_bytes;  // By rank: what the script may hold there besides the inputs.
  int64_t memory_limit = 0;
  std::vector<Message> loads;  // By stage.
  Sizing sizing;               // Of the placements, and so the sizes for which it holds.
  bool has_range = false;      // It holds for more than the sizes that it was made for.
  double seconds = 0;          // As forecast.
  std::vector<wire::UnsplitT> unsplit;

  bool leaves_room_for(const std::vector<int64_t>& held_bytes) const;
  // On the fullest rank.
  int64_t peak_bytes(const std::vector<int64_t>& held_bytes) const;
};

// The ports of an order's program and their placements in its plan, at the order's sizes.
class SizedRun {
 public:
  SizedRun(const Order& order, const KnownPlan& known);
  SizedRun(const SizedRun&) = delete;
  SizedRun& operator=(const SizedRun&) = delete;

 private:
  Program own_program_;
  KnownPlan own_plan_;

 public:
  const Program& program;
  const KnownPlan& plan;
};

}  // namespace meshwright
