#pragma once

#include <iosfwd>
#include <variant>
#include <vector>

#include "ir/graph.h"
#include "ir/layout.h"

namespace meshwright {

// A value in one layout. Each rank holds its own piece, and each buffer is written once.
struct Buffer {
  TensorType type;  // Of the whole value.
  Layout layout;

  bool operator==(const Buffer&) const = default;
};
using BufferId = int32_t;

// Runs an op whose inputs and outputs are buffers, and whose size arguments are those of this rank's piece.
struct Compute {
  Op op;
  // This rank's share of the split factor is empty. Its results are then empty, or neutral terms of partial values.
  bool idle = false;
  int64_t flops = 0;

  bool operator==(const Compute&) const = default;
};

enum class BoxingKind : uint8_t {
  kSlice,          // broadcast to split
  kMask,           // broadcast to partial: one rank keeps the value, the others a neutral term
  kPad,            // split to partial: neutral terms around the rank's own piece
  kAllGather,      // split to broadcast
  kAllToAll,       // split to another split
  kReduceScatter,  // partial to split
  kAllReduce,      // partial to broadcast
};

constexpr bool communicates(BoxingKind kind) { return kind >= BoxingKind::kAllGather; }

struct Conversion {
  BufferId from = 0;
  BufferId to = 0;

  bool operator==(const Conversion&) const = default;
};

// Converts a bucket of buffers along one mesh axis. If that communicates it only joins the communication queue, and
// its sources and results belong to the queue until a Wait.
struct Boxing {
  BoxingKind kind = BoxingKind::kSlice;
  int axis = 0;
  std::vector<Conversion> conversions;

  bool operator==(const Boxing&) const = default;
};

struct Wait {
  int instruction = 0;  // The position of a Boxing.

  bool operator==(const Wait&) const = default;
};

struct Instruction {
  std::variant<Compute, Boxing, Wait> action;
  std::vector<BufferId> dying;  // Not needed afterwards, so the instruction may overwrite them.

  // A Wait has neither of its own.
  std::vector<BufferId> reads() const;
  std::vector<BufferId> writes() const;
  bool operator==(const Instruction&) const = default;
};

// Ties a buffer to a value that outlives the run.
struct Binding {
  BufferId buffer = 0;
  bool weight = false;
  bool kept = true;  // An input that is not kept passes into the program's ownership.

  bool operator==(const Binding&) const = default;
};

// What one rank does in one segment.
struct Program {
  Mesh mesh;
  int rank = 0;
  std::vector<Buffer> buffers;
  std::vector<Binding> inputs;
  std::vector<Instruction> instructions;
  std::vector<Binding> outputs;

  Shape local_shape(BufferId buffer) const;
  bool operator==(const Program&) const = default;
};

// One program for each rank.
using Plan = std::vector<Program>;

const char* name_of(BoxingKind kind);
std::ostream& operator<<(std::ostream& out, const Program& program);

}  // namespace meshwright
