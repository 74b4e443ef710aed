#pragma once

#include <map>
#include <optional>
#include <vector>

#include "autoparallel/signature.h"

namespace meshwright {

// Groups the splits that ops carry from one value to the next. A class is one loop of the whole graph, such as the
// batch or one layer's heads. Splits with an extent of 1 belong to none.
class FactorClasses {
 public:
  FactorClasses(const Graph& graph, const Analysis& analysis);

  std::optional<int> of(const Op& op, const Signature& signature) const;
  bool indexes_weight(int id) const { return classes_[id].indexes_weight; }
  // Whether the graph has a matmul, convolution or attention at all.
  bool has_work() const { return has_work_; }
  // The class that indexes no weight and divides the most work; on a tie, the outermost that reaches every rank.
  std::optional<int> batch(int ranks) const;

 private:
  using Split = std::pair<ValueId, Sbp>;
  struct Class {
    int parent = 0;
    bool indexes_weight = false;
    int64_t flops = 0;
  };

  static std::vector<Split> splits_of(const Op& op, const Signature& signature);
  int root(int id) const;

  std::map<Split, int> ids_;
  std::vector<Class> classes_;
  bool has_work_ = false;
};

}  // namespace meshwright
