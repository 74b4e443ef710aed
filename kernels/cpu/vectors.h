#pragma once

// Vectors of floats, which the compiler maps to the instructions that a function may use.
namespace meshwright {

using Four [[gnu::vector_size(16)]] = float;
using Eight [[gnu::vector_size(32)]] = float;
using Sixteen [[gnu::vector_size(64)]] = float;

// At any address.
template <class Vector>
struct [[gnu::packed, gnu::may_alias]] Loose {
  Vector lanes;
};

}  // namespace meshwright
