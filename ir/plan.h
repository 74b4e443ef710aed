#pragma once

#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "ir/conversion.h"
#include "ir/graph.h"
#include "ir/region.h"

namespace meshwright {

// One rank in one micro-batch.
struct Seat {
  int rank = 0;
  int micro_batch = 0;
  int micro_batches = 1;
};

// A value in one layout. Each rank of the mesh holds its own piece, and one instruction writes it.
struct Buffer {
  TensorType type;  // Of the whole value.
  Layout layout;
  Mesh mesh;
  // Its state on the axis of time, if each micro-batch has its own: a slice of the batch, a term of a sum, or a copy.
  std::optional<Sbp> micro_batch;
  // For its largest shape. Empty for row-major.
  Ints strides;
  int block = -1;          // Among its stage's. Without one, it lies wherever its kernel puts it.
  bool offloaded = false;  // It lies in the next tier of memory, and has no block.

  Placement placement() const { return {mesh, layout}; }
  Region piece(Seat seat) const;
  Shape local_shape(Seat seat) const { return shape_of(piece(seat)); }
  // No seat's piece is longer in any dimension.
  Shape largest_shape(int micro_batches) const;
  int64_t largest_bytes(int micro_batches) const {
    return product(largest_shape(micro_batches)) * item_size(type.dtype);
  }
  // The one rank that holds any of it, or -1.
  int sole_rank() const { return !layout.empty() && layout[0].is_sole() ? mesh.first + layout[0].sole : -1; }
  // Among many buffers, of which those with sole ranks are dealt out evenly.
  int64_t mean_bytes(int micro_batches) const {
    return largest_bytes(micro_batches) / (sole_rank() < 0 ? 1 : mesh.ranks());
  }
  bool operator==(const Buffer&) const = default;
};
using BufferId = int32_t;

// Adds up what the fullest rank of a mesh holds.
class FullestRank {
 public:
  // With -1, every rank holds them.
  void add(int sole_rank, int64_t bytes);
  int64_t bytes() const { return shared_ + most_; }

 private:
  int64_t shared_ = 0;
  int64_t most_ = 0;
  std::map<int, int64_t> by_rank_;
};

// An integer argument that is a multiple of a factor's extent, and so shrinks when that factor is split.
struct SizeArg {
  int factor = 0;
  int arg = 0;
  int element = -1;  // Within a list.

  bool operator==(const SizeArg&) const = default;
};

// Runs an op whose inputs and outputs are buffers.
struct Compute {
  // What falls to one seat.
  struct Share {
    Op op;  // With the sizes of the seat's pieces.
    // Its part of some loop is empty. Its results are then empty, or neutral terms of partial values.
    bool idle = false;
    int64_t flops = 0;
  };

  Op op;
  Buffer loops;  // The op's factors, as the dimensions of a value that is divided as the work is.
  std::vector<SizeArg> size_args;
  int64_t flops = 0;
  bool view = false;   // Its result shares its input's memory.
  double seconds = 0;  // Predicted, for one micro-batch.

  Share share(Seat seat) const;
  bool operator==(const Compute&) const = default;
};

struct Conversion {
  BufferId from = 0;
  BufferId to = 0;

  bool operator==(const Conversion&) const = default;
};

// Converts a bucket of buffers. If that communicates it only joins a queue, its lane, which runs in order.
//
// Within a stage, the sources and results belong to the queue until a Wait. A send between stages stands in both, and
// has a lane to itself. If it is made in every micro-batch, the sender has no Wait, but a `window`.
struct Boxing {
  // Activations have a lane of their own, so that they do not queue behind weights and gradients.
  static constexpr int kActivationLane = 0;
  static constexpr int kWeightLane = 1;
  static constexpr int kFetchLane = 2;
  static constexpr int kOffloadLane = 3;
  static constexpr int kFirstSendLane = 4;
  // A smaller part is copied into one message with the peer's others, which costs less than a message of its own.
  static constexpr int64_t kPackedBelow = int64_t{64} << 10;
  static constexpr int64_t kPackingAlignment = 16;
  // Where a transport's collectives cannot reduce a value, each rank gathers all its terms, up to so many bytes.
  static constexpr int64_t kMostGatheredTerms = int64_t{64} << 20;

  BoxingKind kind = BoxingKind::kSlice;
  int axis = 0;  // A send has none.
  std::vector<Conversion> conversions;
  int lane = kActivationLane;
  int window = 0;          // Before it begins, the sender waits for its send of so many micro-batches earlier.
  int scratch_block = -1;  // For packing and for incoming terms.

  bool joins_stages() const { return lane >= kFirstSendLane; }
  bool operator==(const Boxing&) const = default;
};

// Does nothing if the Boxing is not running.
struct Wait {
  int instruction = 0;  // The position of a Boxing.

  bool operator==(const Wait&) const = default;
};

struct Instruction {
  std::variant<Compute, Boxing, Wait> action;
  // Not needed afterwards, so the instruction may overwrite them. A buffer that all micro-batches share dies in the
  // last.
  std::vector<BufferId> dying;
  // Set for what stands among a micro-batch's instructions but happens once, such as the reduction of a finished
  // accumulator.
  bool last_micro_batch_only = false;

  // A Wait has neither of its own.
  std::vector<BufferId> reads() const;
  std::vector<BufferId> writes() const;
  bool operator==(const Instruction&) const = default;
};

// Runs the instructions from `begin` up to `end` for one micro-batch. What precedes or follows all micro-batches counts
// as the last's.
struct Pass {
  int begin = 0;
  int end = 0;
  int micro_batch = 0;

  bool operator==(const Pass&) const = default;
};

// Memory that holds a buffer and its views, and then the buffers that overwrite it.
struct Block {
  int64_t bytes = 0;
  int64_t offset = 0;  // In the arena.
  int copies = 1;      // They lie side by side, and the micro-batches take them in rotation.
  int input = -1;      // It is this input's memory instead, and outside the arena.

  static constexpr int64_t kAlignment = 256;  // cuBLAS and cuDNN choose slower kernels for less.
  static int64_t aligned(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }
  int64_t offset_in(int micro_batch) const { return offset + micro_batch % copies * bytes; }
  bool operator==(const Block&) const = default;
};

// What every rank of one mesh does. It holds each instruction once, however many micro-batches run it.
struct Stage {
  Mesh mesh;
  std::vector<Instruction> instructions;
  std::vector<Pass> passes;
  std::vector<Block> blocks;
  int64_t arena_bytes = 0;
  int64_t scratch_bytes = 0;  // The most that one kernel takes for itself.
  // Its sends to and from other stages, by their lanes, in an order that all stages share. A transport with one queue
  // holds each back until those before it have begun.
  std::vector<int> send_order;

  bool operator==(const Stage&) const = default;
};

// Ties a buffer to a value that outlives the run.
struct Binding {
  BufferId buffer = 0;
  bool weight = false;
  bool kept = true;  // An input that is not kept passes into the plan's ownership.
  // It stands for no value of the script's, but for a cast of this other input or output. A worker keeps such a cast
  // from one run to the next while it has room, and makes it again if it has not.
  int cast_of = -1;

  bool operator==(const Binding&) const = default;
};

// How the cluster runs one segment. Each rank belongs to one stage.
struct Plan {
  int micro_batches = 1;  // Micro-batches.
  std::vector<Buffer> buffers;
  std::vector<Binding> inputs;
  std::vector<Stage> stages;
  std::vector<Binding> outputs;

  bool operator==(const Plan&) const = default;
};

// Steps through the instructions that a stage runs, in the order in which it runs them.
class Cursor {
 public:
  Cursor(const Stage& stage, int micro_batches);

  bool done() const { return pass_ == stage_->passes.size(); }
  int position() const { return position_; }
  int micro_batch() const { return stage_->passes[pass_].micro_batch; }
  const Instruction& instruction() const { return stage_->instructions[position_]; }
  void advance();

 private:
  const Stage* stage_;
  int last_micro_batch_;
  size_t pass_ = 0;
  int position_;
};

// A value that must lie otherwise before a plan can use it.
struct Move {
  TensorType type;
  Placement from;
  Placement to;
  bool weight = false;

  auto operator<=>(const Move&) const = default;
};

}  // namespace meshwright
