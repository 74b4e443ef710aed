#pragma once

#include "ir/wire.h"
#include "kernels/common/kernel.h"

namespace meshwright {

// How a rank's piece of a matrix is made from nothing, by draws and formulas. It can make any rows by themselves.
class Recipe {
 public:
  // The graph has no inputs, and its one output is the whole matrix. Throws for any other.
  Recipe(Graph graph, Region piece, const Target& target);
  Recipe(const Recipe&) = delete;
  Recipe& operator=(const Recipe&) = delete;

  // For one result of an op that streams, with these recipes for its inputs. Null if that would have too many steps.
  static std::shared_ptr<Recipe> extend(const KernelSpec& spec, size_t result, std::span<const Recipe* const> inputs,
                                        Scalars scalars);
  Bytes encode() const;
  static std::shared_ptr<Recipe> decode(std::span<const std::byte> bytes, const Target& target);
  std::shared_ptr<Recipe> for_piece(Region piece) const;

  const TensorType& whole() const { return graph_.values[graph_.outputs[0].value]; }
  TensorType type() const { return {whole().dtype, shape_of(piece_)}; }
  // So many rows at most fit the scratch memory that plans leave.
  int64_t rows_at_once() const;
  // On the device. They ascend, and are numbered within the piece.
  at::Tensor make(std::span<const int64_t> rows);

 private:
  Graph graph_;
  Region piece_;
  const Target& target_;
  std::vector<Buffer> buffers_;   // By value.
  std::vector<Kernel> formulas_;  // By op.
};

// What the given positions within the runs stand for. They ascend.
std::vector<Run> runs_at(const std::vector<Run>& runs, std::span<const int64_t> positions);

// Some rows of a random value, which are numbered as in the whole.
at::Tensor draw_rows(const Op& op, const Buffer& whole, const Region& rows, const Target& target, Scalars scalars);

}  // namespace meshwright
