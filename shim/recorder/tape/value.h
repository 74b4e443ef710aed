#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/session.h"
#include "map"
#include "shim/recorder/tape/views.h"

namespace meshwright {

// Interned, so that equal ones have one address.
using GeometryPtr = std::shared_ptr<const Geometry>;

// A place in the script. File names are interned, and never freed.
struct Site {
  struct Line {
    const std::string* file = nullptr;
    int number = 0;
  };
  Line script;   // The innermost outside any installed package.
  Line library;  // The innermost outside PyTorch, if that is another.
  bool backward = false;

  std::string describe() const;
};

// The part of the model and of the step that an op belongs to. Unlike a site, it is part of the graph.
struct Scope {
  const Module* module = nullptr;  // Interned. Null outside any module.
  bool backward = false;

  auto operator<=>(const Scope&) const = default;
};

// What all recordings of one op with the same metadata have in common, and share. Geometries are interned.
struct Call {
  struct Operand {
    GeometryPtr base;  // Of the storage's value. Null if that is not needed.
    GeometryPtr view;  // Null for an absent tensor.
    bool writes = false;
    bool replaces = false;  // The write covers the storage, whose value takes the view's geometry.
  };

  // Its scalar slots count from 0. Without a name, the call copies its second operand into its first.
  Op op;
  std::vector<Operand> operands;
  std::vector<GeometryPtr> results;  // The new tensors. Null for an undefined one.
  bool random = false;

  // As Value::Id::output numbers them.
  std::vector<GeometryPtr> outputs() const;
  int scalar_count() const;
};
using CallPtr = std::shared_ptr<const Call>;

struct Node;

// What any use of a failed run's results throws.
class FailedResult : public Error {
 public:
  explicit FailedResult(const RunFailure& cause)
      : Error(concat("this tensor has no value, as the run that was to compute it has failed: ", cause.what())),
        kind(cause.kind) {}
  wire::ErrorKind kind;
};

// One version of one storage's contents. It is an upload or pending, and then becomes resident, unless its run fails.
// Holding a pending value holds its recipe, and so every input version that the recipe needs.
struct Value {
  struct Resident {
    std::shared_ptr<Session> session;
    Handle handle = 0;
  };

  struct Id {
    int64_t sequence = 0;  // The producer's. An upload has a negative one of its own.
    int output = 0;        // Among the producer's: the written storages first, then the new tensors.
    auto operator<=>(const Id&) const = default;
  };
  // No larger value gets a guess, unless its elements are all the same.
  static constexpr int64_t kMostGuessed = 1 << 20;

  explicit Value(GeometryPtr shape);
  Value(const Value&) = delete;
  Value& operator=(const Value&) = delete;
  ~Value();

  int64_t bytes() const { return product(geometry->sizes) * item_size(geometry->dtype); }
  void come_from(const std::shared_ptr<Node>& node, int output);
  void check_sound() const {
    if (failure) throw FailedResult(*failure);
  }

  GeometryPtr geometry;  // For its type. Each storage that holds it has strides of its own.
  std::optional<Upload> upload;
  std::shared_ptr<Node> producer;
  Id id;
  std::optional<Resident> resident;
  std::shared_ptr<const FailedResult> failure;
  std::optional<Blob> guess;  // Under `meshwright plan`: its elements, row-major, or the one that they all equal.
  StepTrace::Port last_seen;
  int64_t runs = 0;  // Those that it was an input of.

  std::atomic<int> holders = 0;  // Storages, which the script or autograd keeps alive.
  int64_t written_to = -1;       // The storage that it was last assigned to.
  int64_t replaced_in = -1;      // The storage in which another value followed it.
  bool weight = false;
  bool tainted = false;   // It descends from a weight or a random draw.
  bool parked = false;    // It came straight from a file, and is planned for as an upload until its first run.
  bool on_tape = false;   // For an upload: an op that uses it has been recorded.
  bool deferred = false;  // It was computed once and not kept, for want of memory.
  bool shelved = false;   // It was pending when a run failed, and is computed only if something needs it.
};
using ValuePtr = std::shared_ptr<Value>;

// What is known of a recording besides its part in the graph.
struct StepNote {
  Site site;
  int64_t sequence = 0;
  bool under_autograd = false;  // Gradients were enabled.
  bool differentiable = false;  // And an operand needs one.
};

// One recording of a call.
struct Node {
  Node() = default;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  CallPtr call;
  std::vector<ValuePtr> inputs;  // By operand. Null where there is no base.
  std::vector<Scalar> scalars;
  Scope scope;
  MathMode math;
  StepNote note;
};

// What stands behind a storage on the mesh device.
class Cell : public std::enable_shared_from_this<Cell> {
 public:
  Cell();
  Cell(const Cell&) = delete;
  Cell& operator=(const Cell&) = delete;
  ~Cell() { assign(nullptr, nullptr); }

  // Null until something is written.
  const ValuePtr& value() const { return value_; }
  // How the value's elements lie in the storage.
  const GeometryPtr& base() const { return base_; }
  void assign(ValuePtr value, const GeometryPtr& base);
  int64_t assignments() const { return assignments_; }
  // Cells are numbered as they are made.
  int64_t id() const { return id_; }
  static int64_t next_id();
  void mark_weight();
  // Of every storage that is marked as one.
  static int64_t all_weight_bytes();

  int64_t first_written = -1;  // As a WriteLog counts time.
  // After a failure, by storage offset: what the tensors were that this storage's tensors have taken the place of.
  struct Forerunner {
    ValuePtr value;
    GeometryPtr base;
    Geometry view;
  };
  std::map<int64_t, Forerunner> forerunners;

 private:
  int64_t id_;
  int64_t assignments_ = 0;
  ValuePtr value_;
  GeometryPtr base_;
  bool weight_ = false;
  int64_t counted_bytes_ = 0;
};

GeometryPtr intern(const Geometry& geometry);
const Module* intern(const Module& module);
const std::string* intern(const std::string& file);

}  // namespace meshwright
