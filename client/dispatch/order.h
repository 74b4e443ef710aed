#pragma once

#include "client/dispatch/stored.h"
#include "comm/control/message.h"
#include "ir/math_mode.h"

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
};

struct KnownPlan {
  int id = 0;
  bool has_work = false;  // Matmuls or their like.
  std::vector<Placement> inputs;
  std::vector<Placement> outputs;
  std::vector<int64_t> spare_bytes;  // By rank: what the script may hold there besides the inputs.
  int64_t memory_limit = 0;
  std::vector<Message> loads;  // By stage.

  bool leaves_room_for(const std::vector<int64_t>& held_bytes) const;
  // On the fullest rank.
  int64_t peak_bytes(const std::vector<int64_t>& held_bytes) const;
};

}  // namespace meshwright
