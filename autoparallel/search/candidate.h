#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "ir/hardware.h"
#include "ir/layout.h"
#include "ir/pins.h"

namespace meshwright {

// What a mesh axis is for.
enum class Role : uint8_t {
  kData,     // It divides the batch.
  kTensor,   // It divides the weights and their matmuls.
  kMixed,    // Each op uses it as suits it best.
  kExpert,   // It divides the experts, and elsewhere the batch.
  kContext,  // It divides each row's positions.
};

// Whether its ranks have other tokens, and the same weights but for ZeRO.
constexpr bool divides_tokens(Role role) { return role != Role::kTensor && role != Role::kMixed; }

// One arrangement of the cluster, within which the search chooses signatures.
struct Candidate {
  std::vector<int> axes;  // Of each stage's mesh, but for the narrow ones.
  std::vector<Role> roles;
  int stages = 1;
  int micro_batches = 1;
  std::optional<int> zero;  // Otherwise each weight and state lies as suits it best.
  int laps = 1;             // With more than one, the forward pass goes through all the stages so many times.
  bool chunked = false;     // Only the ops around the largest activation run in micro-batches.
  bool alone = false;       // Each rank is a stage, and all but the first are empty.
  // So many of the last stages have a shorter first axis, of this size.
  int narrow_stages = 0;
  int narrow_axis = 0;

  Mesh mesh(int stage = 0) const;
  // The stage that has this very mesh.
  std::optional<int> stage_on(const Mesh& wanted) const;
  bool has_meshes_of(const Candidate& other) const;
  // The ranks that divide the batch, or may.
  int data_ranks() const;
  bool has_replicas() const { return std::ranges::any_of(roles, divides_tokens); }
  // pipeline 2 x data 4 x tensor 8, 16 micro-batches, ZeRO-3
  std::string name() const;
  bool operator==(const Candidate&) const = default;
};

struct MeshNeeds {
  int stages = 1;
  std::optional<int> data;
  std::optional<int> tensor;
  std::optional<size_t> axes;  // The count that mw.pin has named.
  std::optional<int> expert;
  std::optional<int> context;
  int64_t long_rows = 0;  // How many rows there are, if their positions could be divided too.
};

// The meshes for a pipeline of `needs.stages`, with one micro-batch. The tensor axis is innermost, where links are
// fastest, and a data axis that spans nodes is also offered as two, so that it can reduce within each node first. Ranks
// for which there are too few rows are also offered as a context axis.
std::vector<Candidate> list_meshes(const Hardware& hardware, const MeshNeeds& needs);

// The same for a count of stages that does not divide the nodes, or a single node's devices. The first stages get one
// more than the others, on their data axis.
std::vector<Candidate> list_unequal_meshes(const Hardware& hardware, const MeshNeeds& needs);

std::vector<int> divisors_of(int number);

}  // namespace meshwright
