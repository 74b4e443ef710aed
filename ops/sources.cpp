#include "ops/sources.h"

#include <utility>

#include "ops/formula_args.h"
#include "ops/registry.h"

namespace meshwright::ops {

Op Probe::of(Op probed) {
  probed.args.emplace_back(std::exchange(probed.name, kName).text());
  return probed;
}

Op Probe::probed() const {
  Op plain = op;
  plain.name = op.arg<std::string>(op.args.size() - 1);
  plain.args.pop_back();
  return plain;
}

OpName reported_name(const Op& op) { return is<Probe>(op) ? Probe{{op}}.probed().name : op.name; }

void define_sources(Registry& op) {
  op(Full::kName).rule(pointwise).formula(PointwiseFormula::kAnyCount, [](S& s) { return s[0]; }).traits({kNoScratch});
  for (const char* name : {Draw::kUniform, Draw::kNormal})
    op(name).rule(pointwise).work(Work::kDraws).traits({kPositional});
  // They are cheaper to make on every rank than to move.
  op("arange.* linspace eye.*").rule([](B&) {});
  op("arange range").traits({kConstantNumbers});
  op(Probe::kName).traits({kFaultsOnZeros});
  op.containing("assert").traits({kFaultsOnZeros});
  for (const char* layout : {"compressed", "csr", "csc", "bsr", "bsc"})
    op(concat("sparse_", layout, "_tensor _sparse_", layout, "_tensor_unsafe")).traits({kMakesCompressedSparse});
  op("multinomial").traits({kFaultsOnZeros});
}

}  // namespace meshwright::ops
